"""Whatever is done to --out, or asked of a run that is there, no finished work is lost."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from ci.tests.helpers.small_runs import TEXT, assert_same_weights, flags, posix_only, refused, saved
from lib.train import _folder, _run
from lib.train.__main__ import main

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_text")
BARE = ["--data", "my text.txt", "--out", "run"]
CHECKPOINT, HISTORY = Path("run/checkpoint.pt"), Path("run/loss.csv")


def files(folder="run"):
    return {p.name: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path(folder).iterdir()}


def steps_in(path=HISTORY):
    return np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")["step"].tolist()


def before_step(monkeypatch, when, action):
    def factor(step, steps, usual=_run.lr_factor):
        if step + 1 == when and actions:
            actions.pop()()
        return usual(step, steps)

    actions = [action]
    monkeypatch.setattr(_run, "lr_factor", factor)


def kill():
    raise KeyboardInterrupt


def test_every_setting_that_is_left_out_comes_from_the_checkpoint(monkeypatch):
    np.frombuffer(TEXT, np.uint8).astype(np.uint16).tofile("tokens.bin")
    unusual = "--lr 0.003 --seed 4 --untied --kv-heads 1 --mlp 20 --vocab 300 --accumulate 2"
    unusual = [*unusual.split(), "--layers", 2, "--data", "tokens.bin", "--dtype", "uint16"]
    main(flags(*unusual, out="unbroken"))
    before_step(monkeypatch, 13, kill)
    with pytest.raises(SystemExit, match="130"):
        main(flags(*unusual))
    main([*BARE, "--data", "tokens.bin"])
    assert_same_weights("run", "unbroken")
    assert saved()["extras"]["schedule"] == saved("unbroken")["extras"]["schedule"]


def test_sampling_from_a_finished_run_changes_no_file_and_takes_a_prompt(capsys):
    Path("my text.txt").write_bytes(b"whale " * 1000)
    main(flags("--steps", 100))
    Path("run/run.lock").unlink(missing_ok=True)  # which Windows has done already
    before = files()
    main([*BARE, "--sample"])
    main([*BARE, "--prompt", "é wha", "--sample", "8"])
    assert files() == before and capsys.readouterr().out.splitlines()[-2] == "é whale whale"
    refused([*BARE, "--prompt", ""], "--prompt needs text")


@pytest.mark.parametrize("more", [["--steps", 30, "--lr", 3], ["--steps", 30]])
def test_an_extended_run_keeps_its_checkpoint_and_replaces_no_earlier_copy(more):
    main(flags())
    finished = CHECKPOINT.read_bytes()
    Path("run/checkpoint-step-20.pt").write_bytes(b"mine")
    for _ in range(2):  # the second time, the copy is there already
        CHECKPOINT.write_bytes(finished)
        main(flags(*more))
    kept = {path.name: path.read_bytes() for path in Path("run").glob("checkpoint-*")}
    assert kept == {"checkpoint-step-20.pt": b"mine", "checkpoint-step-20-2.pt": finished}
    assert saved()["step"] == 30


def test_a_new_run_keeps_the_history_of_each_earlier_one():
    for steps in (7, 8, 9):
        main(flags("--steps", steps))
        CHECKPOINT.rename(f"run/final-{steps}.pt")
    assert sorted(len(steps_in(path)) for path in Path("run").glob("*.csv")) == [7, 8, 9]


@posix_only
def test_a_link_to_a_disk_that_is_not_there_is_not_a_new_run():
    for folder in ("run", "disk"):
        os.mkdir(folder)
    CHECKPOINT.symlink_to("../disk/run.pt")
    main(flags())
    os.rename("disk", "unmounted")
    os.mkdir("disk")
    refused(flags(), "links to ../disk/run.pt, which is not there")
    assert len(steps_in()) == 20 and os.listdir("disk") == []


@pytest.mark.parametrize("steps", [20, 23])
@pytest.mark.parametrize(
    "as_saved",
    [
        lambda rows: rows + b"21,9,9\n22,9,9\n2",  # by a run that was killed
        lambda rows: b"\xef\xbb\xbf" + rows.replace(b"\n", b"\r\n").rstrip(),  # by a spreadsheet
        lambda rows: rows.replace(b"\n", b",my note\n").replace(b"lr,my note", b"lr"),
    ],
)
def test_the_history_has_each_step_once(as_saved, steps):
    main(flags())
    HISTORY.write_bytes(as_saved(HISTORY.read_bytes().replace(b"\r\n", b"\n")))
    notes = HISTORY.read_bytes().count(b"my note")
    main(flags("--steps", steps))
    rows = [row.split(",") for row in HISTORY.read_text("utf-8-sig").splitlines()[1:]]
    assert [int(row[0]) for row in rows] == [*range(1, steps + 1)]
    assert 5 < float(rows[0][1]) < 6.1 and float(rows[-1][1]) < 4
    assert HISTORY.read_bytes().count(b"my note") == notes


def test_a_history_that_is_moved_away_starts_again(monkeypatch):
    before_step(monkeypatch, 8, lambda: HISTORY.rename("run/old.csv"))
    main(flags())
    assert steps_in() == [*range(8, 21)]


def test_another_file_called_loss_csv_is_left_alone(capsys):
    Path("loss.csv").write_text("my,own\n1,2\n")
    main(flags(out="."))
    assert capsys.readouterr().err.count("other columns") == 1
    assert Path("loss.csv").read_text() == "my,own\n1,2\n" and saved(".")["step"] == 20


@posix_only
@pytest.mark.parametrize("renamed", [True, False])
def test_a_run_never_writes_over_a_new_run_at_its_old_path(monkeypatch, renamed):
    def start_another():
        os.rename("run", "moved") if renamed else shutil.rmtree("run")
        main(flags("--steps", 3, "--seed", 1))
        theirs.update(files())

    theirs = {}
    before_step(monkeypatch, 8, start_another)
    if renamed:
        main(flags())
        assert saved("moved")["step"] == len(steps_in("moved/loss.csv")) == 20
    else:
        refused(flags(), "run.lock was removed")
    assert files() == theirs


def test_a_run_that_ends_while_we_start_is_not_overwritten(monkeypatch):
    def another_runs(*_):
        monkeypatch.setattr(_run, "require_room", lambda *_: None)
        main(flags("--steps", 3))

    monkeypatch.setattr(_run, "require_room", another_runs)
    refused(flags(), "another run is using")
    assert saved()["step"] == 3


def test_a_checkpoint_that_is_in_use_is_not_said_to_be_saved_and_its_spare_resumes(
    monkeypatch, capsys
):
    def as_on_windows(new, target, replace=Path.replace):
        if target.name == "checkpoint.pt" and torch.load(new)["step"] in (10, 12):
            raise PermissionError(13, "Access is denied")
        return replace(new, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    before_step(monkeypatch, 12, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="130"):
        main(flags())
    printed, spare = capsys.readouterr(), _folder.spare_for(CHECKPOINT)
    assert printed.err.count("is open in another program") == 2 and saved()["step"] == 5
    assert f"saved step 12 to {spare}." in printed.out
    main(flags())
    assert "resumed from step 12" in capsys.readouterr().out
    assert saved()["step"] == 20 and not spare.exists()
