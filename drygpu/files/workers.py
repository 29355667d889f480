"""Give a worker process the protection of the run that starts it.

A forked worker has it already. One that is spawned, as on Windows and macOS, starts afresh. Before
it imports anything of the user's, it unpickles its parent's data, to which we add an object.
"""

import runpy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from drygpu.files.diversion import Diversion, current
from drygpu.patches import GUARDS

# The worker may have nothing of ours on its path, and that file loads the package by its own path.
_START = str(Path(__file__).parents[1] / "script" / "start.py")


class _ProtectsWhenUnpickled:
    def __init__(self, diversion: Diversion) -> None:
        self._limits = asdict(diversion.limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (_START, {"WORKER_LIMITS": self._limits})


@GUARDS.replaces("multiprocessing.spawn", "get_preparation_data", when=current)
def _prepare_a_worker(diversion: Diversion, original: Any, name: str) -> dict[str, Any]:
    return original(name) | {"drygpu": _ProtectsWhenUnpickled(diversion)}
