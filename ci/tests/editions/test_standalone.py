"""`--install-from`: pages that work alone. test_installed.py runs one, in a new environment."""

import ast
import re
import zipfile
from importlib import metadata

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from ci.tests.helpers.notebooks import NOTEBOOKS
from drygpu import __version__
from lib import host, machine
from lib.editions._edition import Edition
from lib.editions._standalone import source_from

URL = "https://example.org/course-1-py3-none-any.whl"


def source_in(page):
    return ast.literal_eval(re.search(r"(?m)^package_source = (.*)", page.cells[0].source)[1])


@pytest.mark.parametrize("flags", ["", "--workbook --without-solutions --class", "--nbgrader"])
def test_each_page_installs_once_and_needs_no_other_file(export, flags):
    folder = export("--install-from", URL, *flags.split())
    paths = [path for path in folder.rglob("*.ipynb") if ".lecture" not in path.parts]
    assert len(paths) == len(NOTEBOOKS) + ("--class" in flags) and not list(folder.rglob("data"))
    for path in paths:
        nbformat.validate(page := nbformat.read(path, 4))
        text = "\n".join(cell.source for cell in page.cells)
        assert source_in(page) == URL and text.count("install_what_is_missing()") == 1
        assert not re.search(r"\]\((?!https)\S+ipynb|[\"'](\.\./)?data/", text), path.name
        assert ('data_file("moby_dick.txt")' in text) == path.name.startswith("07")


def wheel_in(folder, version=__version__, page="{}"):
    folder.mkdir(exist_ok=True)
    wheel = folder / f"resource_accounting_lecture-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("lib/_course/notebooks/01.ipynb", page)
    return wheel


def test_an_old_wheel_or_one_with_hidden_cases_is_not_handed_out(tmp_path):
    with pytest.raises(ValueError, match="0.1.0-py3-none-any.whl is not that"):
        source_from(str(wheel_in(tmp_path, version="0.1.0")))
    with pytest.raises(ValueError, match="hidden cases of 01.ipynb"):
        source_from(str(wheel_in(tmp_path, page='{"hidden_cases": []}')))


def test_a_folded_cell_magic_stays_on_the_first_line():
    page = new_notebook(cells=[new_code_cell("%%time\nx = 1", metadata={"tags": ["hide-input"]})])
    Edition(workbook=True).edit(page)
    assert page.cells[0].source == "%%time\nx = 1" and page.cells[0].metadata.cellView == "form"


def test_a_wheel_is_copied_beside_the_pages_which_do_not_show_where_it_was(export, tmp_path):
    wheel = wheel_in(tmp_path / "it's mine")
    folder = export("--workbook", "--install-from", str(wheel))
    page = nbformat.read(folder / "notebooks" / NOTEBOOKS[0].name, 4)
    assert source_in(page) == wheel.name and "it's mine" not in page.cells[0].source
    assert (folder / "notebooks" / wheel.name).read_bytes() == wheel.read_bytes()
    assert "drag in the `.whl` file" in (folder / "README.md").read_text("utf-8")


def test_a_url_stays_text_in_the_cell(export):
    odd = 'https://example.org/{a}"\'\\n$(b).whl?x=1&y="'
    folder = export("--install-from", odd)
    assert source_in(nbformat.read(folder / "notebooks" / NOTEBOOKS[0].name, 4)) == odd


@pytest.mark.parametrize(
    ("text", "for_pip"),
    [
        ("https://example.org/a.whl?dl=1", "https://example.org/a.whl?dl=1"),
        ("https://example.org/a/archive/1.zip", "https://example.org/a/archive/1.zip"),
        ("https://example.org/a.git@v1", "git+https://example.org/a.git@v1"),
        ("git+ssh://git@example.org/a", "git+ssh://git@example.org/a"),
    ],
)
def test_what_pip_is_given(text, for_pip):
    assert source_from(text).requirement == for_pip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("https://example.org/a", r"write git\+https"),
        ("git+https://token@example.org/a.git", "every student would see"),
        ("no such.whl", "pip wheel"),
    ],
)
def test_a_source_that_would_fail_or_leak_is_refused(export, tmp_path, capsys, text, cause):
    with pytest.raises(SystemExit):
        export("--install-from", text)
    assert re.search(cause, capsys.readouterr().err) and not (tmp_path / "out").exists()


@pytest.fixture
def kernel(monkeypatch):
    """It takes the versions that a kernel has, and returns what pip is asked to install there."""

    def install(**versions):
        def version(name):
            if name not in versions:
                raise metadata.PackageNotFoundError(name)
            return versions[name]

        def run(command, **_):
            asked.extend(command[4:])
            return host.subprocess.CompletedProcess(command, 0)

        asked = []
        requirements = ["einops>=0.8", "torch<2.17,>=2.10", 'jupyterlab; extra == "lab"']
        monkeypatch.setattr(metadata, "requires", lambda _: requirements)
        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(host.subprocess, "run", run)
        monkeypatch.setattr(machine, "choose_torch_for", lambda _: machine.Choice("", ("--cpu",)))
        host.install_what_is_missing()
        return asked

    return install


@pytest.mark.parametrize("torch", ["2.10.0a0+nv", "2.11.0+cu128", "3.0.0"])
def test_the_hosts_torch_is_kept_even_if_it_is_newer(kernel, torch):
    assert kernel(torch=torch, einops="0.8.2") == []
    assert kernel(torch=torch) == kernel(torch=torch, einops="0.7") == ["einops>=0.8"]


def test_a_missing_torch_is_installed_and_an_old_one_stops_the_page(kernel):
    assert kernel(einops="0.8.2") == ["--cpu", "torch<2.17,>=2.10"]
    with pytest.raises(host.HostError, match=r"torch 2\.10 or newer, and this kernel has 2\.9\.1,"):
        kernel(torch="2.9.1+cpu")


def test_a_machine_that_torch_cannot_run_on_is_told_why(kernel, monkeypatch):
    monkeypatch.setattr(machine.sysconfig, "get_platform", lambda: "win-arm64")
    with pytest.raises(host.HostError, match="Windows on Arm"):
        kernel()
