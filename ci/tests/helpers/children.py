"""Run the command's child process quickly, as a fork of one that has imported torch already."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ci.tests.helpers.forks import Forked
from drygpu.cli.child import Child

LOOP = """
import torch
model = torch.nn.Linear(512, 512).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1)
batch = lambda rows=64: torch.ones(rows, 512, device="cuda")
def step(rows=64): model(batch(rows)).sum().backward(), optimizer.step(), optimizer.zero_grad()
"""


@dataclass(frozen=True)
class QuickChild(Child):
    timeout_seconds: float = 60
    log: Path = Path(os.devnull)

    def _start(self, folder, output):
        if sys.platform == "linux":
            return Forked(folder, dict(os.environ), self.log)
        with open(self.log, "ab") as log:
            return super()._start(folder, log)


def everything_in(folder):
    """Each path's kind, date and contents."""

    def about(path):
        if path.is_symlink():
            return os.readlink(path)
        return "folder" if path.is_dir() else (path.read_bytes(), path.stat().st_mtime_ns)

    return {str(path.relative_to(folder)): about(path) for path in Path(folder).rglob("*")}
