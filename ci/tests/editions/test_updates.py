"""A second export brings our pages up to date, and never loses what a reader typed."""

import os
import subprocess
import tarfile
from contextlib import contextmanager
from io import BytesIO

import nbformat
import pytest
from nbformat.v4 import new_output

from ci.tests.helpers.notebooks import NOTEBOOKS, index_of
from ci.tests.helpers.processes import python
from ci.venvs import ROOT

FIRST, SECOND = (f"notebooks/{path.name}" for path in NOTEBOOKS[:2])


@pytest.fixture(autouse=True)
def only_two_pages(export, tmp_path):
    for path in NOTEBOOKS[2:]:
        (tmp_path / "notebooks" / path.name).unlink()


@contextmanager
def editing(path):
    notebook = nbformat.read(path, 4)
    yield notebook.cells
    nbformat.write(notebook, path)


def append(path, text):
    with editing(path) as cells:
        cells[0].source += text


def has(path, text):
    return text in path.read_text("utf-8")


def test_a_page_that_was_only_run_is_replaced_and_one_with_work_is_kept(export, tmp_path, capsys):
    folder = export("--workbook")
    with editing(folder / FIRST) as cells:
        cells[1].update(execution_count=1, outputs=[new_output("stream", text="it ran")])
    append(folder / SECOND, "MINE")
    mine, beside = (folder / SECOND).read_bytes(), (folder / SECOND).with_suffix(".new.ipynb")
    assert has(export("--workbook") / FIRST, "it ran") and not beside.exists()

    for name in (FIRST, SECOND):
        append(tmp_path / name, "FIX ONE")
    export("--workbook")
    assert has(folder / FIRST, "FIX ONE") and has(beside, "FIX ONE")
    assert f"kept yours, and put the new version beside it, as {beside.name}" in (
        capsys.readouterr().out
    )

    append(beside, "MINE TOO")
    append(tmp_path / SECOND, "FIX TWO")
    assert has((export("--workbook") / SECOND).with_suffix(".new2.ipynb"), "FIX TWO")
    assert (folder / SECOND).read_bytes() == mine and has(beside, "MINE TOO")


def test_a_workbook_replaces_a_worked_export_or_says_that_answers_remain(export):
    append((folder := export()) / SECOND, "MINE")
    with pytest.raises(SystemExit, match=f"with answers: {NOTEBOOKS[1].name}\\."):
        export("--workbook")
    assert has(folder / FIRST, "first_guess_days = ...") and has(folder / SECOND, "MINE")


def test_a_save_from_jupyterlab_in_the_middle_of_an_update_wins(export, tmp_path, monkeypatch):
    folder, fsync = export("--workbook"), os.fsync
    append(tmp_path / FIRST, "FIX")
    monkeypatch.setattr(os, "fsync", lambda file: (append(folder / FIRST, "MINE"), fsync(file)))
    export("--workbook")
    assert has(folder / FIRST, "MINE") and has((folder / FIRST).with_suffix(".new.ipynb"), "FIX")


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_update_that_is_killed_is_finished_by_the_next(export, tmp_path, monkeypatch, step):
    def killed(*_):
        raise KeyboardInterrupt

    append((folder := export("--workbook")) / FIRST, "MINE")
    before = {name: (folder / name).read_bytes() for name in (FIRST, SECOND)}
    for name in before:
        append(tmp_path / name, "FIX")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, step, killed)
        export("--workbook")
    assert before == {name: (folder / name).read_bytes() for name in before}
    export("--workbook")
    assert has((folder / FIRST).with_suffix(".new.ipynb"), "FIX") and has(folder / SECOND, "FIX")


@pytest.mark.parametrize("remark", ["", "MINE"])
def test_each_class_starts_clean_and_keeps_the_teachers_edits(export, remark):
    clean = nbformat.read(path := export("--class") / "lecture.ipynb", 4).cells
    with editing(path) as cells:
        cells[0].source += remark
        cells[wrong := index_of(cells, "predicted_days = ")].source = "predicted_days = 1"
        for cell in (cell for cell in cells[wrong:] if cell.cell_type == "code"):
            cell.update(outputs=[], execution_count=None)
    export("--class")
    first, *rest = nbformat.read(path, 4).cells
    assert first.source == clean[0].source + remark and rest == clean[1:]


@pytest.mark.slow
def test_a_workbook_of_the_last_release_is_updated(export, tmp_path):
    files = subprocess.run(["git", "archive", "5cd89b6"], cwd=ROOT, capture_output=True)
    if files.returncode:
        pytest.skip("this copy has no git history back to 5cd89b6")
    with tarfile.open(fileobj=BytesIO(files.stdout)) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    made = python("-m", "lib", tmp_path / "out", "--workbook", cwd=tmp_path / "released")
    assert made.returncode == 0 and not (tmp_path / "out/.lecture").exists(), made.stderr
    append(tmp_path / "out" / SECOND, "MINE")
    mine = (tmp_path / "out" / SECOND).read_bytes()
    folder = export("--workbook")
    assert has(folder / FIRST, "my_gpus") and (folder / SECOND).read_bytes() == mine
    assert [path.name for path in folder.glob("*/*.new.*")] == [f"{NOTEBOOKS[1].stem}.new.ipynb"]
