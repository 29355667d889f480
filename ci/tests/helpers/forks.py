"""The command's child process, as a fork of one that has imported torch."""

import contextlib
import multiprocessing.forkserver
import os
from pathlib import Path

from drygpu.script import start

ROOT = Path(__file__).parents[3]  # not from ci.venvs, which would import `lib` in every child


def _in_the_child(folder, environment, log):
    os.environ.clear(), os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)  # which is the test run's
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    start.main(folder)


class Forked:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "drygpu.script.run", __name__])
        with contextlib.chdir(ROOT):
            multiprocessing.forkserver.ensure_running()
        self._process = context.Process(target=_in_the_child, args=arguments)
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode
