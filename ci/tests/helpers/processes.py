"""Run Python in a process of its own, and never wait for ever."""

import os
import subprocess
import sys
import time

from ci.venvs import ROOT

DEADLINE_SECONDS = 300


def python(*arguments, cwd=ROOT, interpreter=sys.executable, **environment):
    changes = {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        [interpreter, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **changes},
        capture_output=True,
        encoding="utf-8",
        timeout=1200,
    )


def finish(process):
    """What `process` printed, and its errors, once it has ended."""
    try:
        return process.communicate(timeout=DEADLINE_SECONDS)
    finally:
        process.kill()


def wait_until(condition, process):
    """`process` must stay alive meanwhile."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            process.kill()
        assert process.poll() is None, finish(process)
        time.sleep(0.01)
