"""What the command asks of its child process, and what it gets back. Both go through a folder."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drygpu.cards import Card
from drygpu.trace import Trace

# The ways to protect the user's files, from the best. See drygpu.files.
OVERLAY = "overlay"
LANDLOCK = "landlock"
PYTHON_ALONE = "python"
PROTECTIONS = OVERLAY, LANDLOCK, PYTHON_ALONE
SNAPSHOT_MARK = "simulated_by_drygpu"  # the first key of a snapshot that we wrote
FEWEST_STEPS = 3  # that a verdict needs: the first makes the optimizer's state
# How far a run goes on after those: about 10 seconds' worth of operators, on two cores.
OPERATORS_AFTERWARDS = 120_000
SLOW_HOST_SECONDS = 60  # or this long, if the script's own work on the host takes the time
WORTH_SKIPPING = 5000  # operators. Until the model has run so many, no call of it is skipped


@dataclass(frozen=True)
class Job:
    card: Card
    cards: int | None  # under torchrun
    program: list[str]  # as after `python`
    steps: int | None  # None: go on while that is cheap
    folder: str = ""  # for the run's files
    protection: str = OVERLAY
    keeps_files: bool = False
    takes_a_snapshot: bool = False
    allows_network: bool = False
    operators_afterwards: int = OPERATORS_AFTERWARDS
    worth_skipping: float = WORTH_SKIPPING


@dataclass(frozen=True)
class Protected:
    """The child writes this once its protection is in force, before it runs anything."""

    protection: str
    confines_connections: bool  # whether Linux stops those of native code and of other programs


@dataclass(frozen=True)
class Progress:
    """The child writes one each second."""

    steps: int = 0
    line: str = ""  # where the script is
    waiting_for: str = ""  # such as "downloading"
    has_enough: bool = False  # for a verdict


@dataclass(frozen=True)
class Outcome:
    trace: Trace | None = None  # None if the run failed before it showed anything
    steps: int = 0
    reached_the_end: bool = False  # of the script
    failure: str = ""  # why there is no verdict
    out_of_memory: str = ""  # where a real card would stop
    unseen: tuple[str, ...] = ()  # sentences about what never ran
    snapshot: bytes = b""  # of the memory, pickled for torch's viewer
    files: str = ""  # a sentence on what the script wrote, which the command adds
    is_unprotected: bool = False  # the job's protection is not available, so nothing ran


def send(folder: str, message: Job | Protected | Progress | Outcome) -> None:
    """Write a message, in such a way that the other process sees all of it or none."""
    path = Path(folder, f"{type(message).__name__}.pickle")
    path.with_suffix(".partial").write_bytes(pickle.dumps(message, protocol=5))
    os.replace(path.with_suffix(".partial"), path)


def receive(folder: str, kind: type) -> Any:
    """The last message of that class, or None."""
    path = Path(folder, f"{kind.__name__}.pickle")
    return pickle.loads(path.read_bytes()) if path.exists() else None
