"""Small runs of `lib.train`, in the folder that the fixture `in_a_folder_with_a_text` makes."""

import os
import subprocess
import sys

import pytest
import torch

from ci.tests.helpers.processes import wait_until
from ci.venvs import ROOT
from lib.train.__main__ import main

posix_only = pytest.mark.skipif(
    os.name == "nt", reason="uses POSIX signals, limits or sparse files"
)
TEXT = (ROOT / "data/moby_dick.txt").read_bytes()[:20_000]
RUN_FILES = {"checkpoint.pt", "loss.csv", "run.lock"}


def flags(*more, out="run"):
    small = "--width 16 --heads 2 --context 16 --batch-size 4 --steps 20 --checkpoint-every 5"
    return ["--data", "my text.txt", "--out", out, *small.split(), *map(str, more)]


def saved(out="run"):
    return torch.load(f"{out}/checkpoint.pt", map_location="cpu", weights_only=True)


def assert_same_weights(a, b, tolerance=0):
    torch.testing.assert_close(saved(a)["model"], saved(b)["model"], rtol=0, atol=tolerance)


def refused(arguments, message):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        main(arguments)


def after_step(step, process):
    """Wait until `process` has saved a step later than `step`."""
    wait_until(lambda: os.path.exists("run/checkpoint.pt") and saved()["step"] > step, process)
    return process


def torchrun(*arguments, ranks=2):
    launcher = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks} -m lib.train"
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *arguments]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen([*command, "--peak", "1e12"], **pipes, text=True)
