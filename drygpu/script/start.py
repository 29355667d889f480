"""The child process: `python start.py FOLDER` runs the job in that folder.

It may be any Python, with nothing of ours installed. So this file loads the package by its path,
which leaves the rest of our environment out of the script's, and uses no recent syntax.
"""

import gc
import importlib.util
import os
import sys
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_OLDEST_PYTHON = (3, 11)
_OLDEST_TORCH = "2.10"


def _load_the_package() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit("drygpu needs Python 3.11 or newer, and this is " + sys.version.split()[0])
    spec = importlib.util.spec_from_file_location("drygpu", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault("drygpu", importlib.util.module_from_spec(spec)))


def main(folder: str) -> None:
    from drygpu.files import guard
    from drygpu.script import protect
    from drygpu.script.job import Job, Outcome, Protected, receive, send

    job = receive(folder, Job)
    try:
        diversion = protect.confine(job)
    except OSError:
        return send(folder, Outcome(is_unprotected=True))
    send(folder, Protected(job.protection, confines_connections=bool(diversion.limits.connector)))
    gc.disable()  # while torch loads, which makes many objects and next to no garbage
    try:
        import numpy  # noqa: F401
        import torch
    except ImportError as error:
        return send(folder, Outcome(failure=f"{sys.executable} cannot import {error.name}."))
    if torch.__version__ < _OLDEST_TORCH:
        failure = f"drygpu needs torch {_OLDEST_TORCH} or newer, and this is {torch.__version__}."
        return send(folder, Outcome(failure=failure))
    # CUDA reads CUDA_VISIBLE_DEVICES once. Have it do so now, before the script can set its own.
    torch.cuda.is_available()

    from drygpu.trace import TraceError
    from drygpu.versions import naming_the_version

    try:
        with naming_the_version():
            from drygpu.script.run import Run
            from drygpu.standins import features

            features.load()  # torch's compiler must see Python's own functions when it loads
            guard.protect_this_process(diversion)
            gc.freeze()  # or each collection would look through all of torch again
            gc.enable()
            Run(job).go()
    except TraceError as error:
        send(folder, Outcome(failure=str(error)))


def _in_a_worker(limits: "dict[str, Any]") -> None:
    from drygpu.files.diversion import Limits
    from drygpu.script import program, protect

    protect.protect_a_worker(Limits(**limits))
    sys.meta_path.insert(1, program.ProjectFirst())


if __name__ == "__main__":
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != own_folder]
    _load_the_package()
    main(sys.argv[1])
elif "WORKER_LIMITS" in globals():  # see files/workers.py
    _load_the_package()
    _in_a_worker(globals()["WORKER_LIMITS"])
