"""The temporary folder that takes a run's files, and handing those over with --keep."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from drygpu.files import changes, downloads
from drygpu.units import counted

_PREFIX = "drygpu-run-"
_LOCK = "in-use.lock"
_WARNING = "These files are from a simulated run. Their weights, losses and times are not real."


@contextmanager
def folder_for_a_run() -> Iterator[str]:
    _remove_what_killed_runs_left()
    temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
    with temporary as folder, FileLock(Path(folder, _LOCK)):
        Path(folder, "started").touch()
        yield os.path.realpath(folder)


def _remove_what_killed_runs_left() -> None:
    for started in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/started"):
        with suppress(OSError, Timeout):
            with FileLock(started.with_name(_LOCK), timeout=0):
                pass  # nobody holds it, so its command is gone
            with tempfile.TemporaryDirectory() as bin_:  # which also removes unreadable folders
                started.parent.rename(Path(bin_, "run"))


def require_room_to_keep(destination: Path) -> None:
    """Raise ValueError unless --keep could put files in `destination`, and replace none."""
    nearest = next(path for path in (destination, *destination.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(f"--keep needs a folder that it can write in, and {nearest} is not one")
    if nearest == destination and any(destination.iterdir()):
        raise ValueError(f"--keep needs a new or empty folder, and {destination} is not one")


def settle(folder: str, keep: Path | None) -> str:
    """Deal with what the run in `folder` has written, and return a sentence about it."""
    downloads.add_to_the_caches(folder)
    written = changes.written_in(folder)
    if keep:
        try:
            _hand_over(written, keep)
        except (OSError, ValueError) as error:  # which must not cost the user their verdict
            return f"The script's files could not be kept: {error}."
        return f"The script wrote {counted(len(written), 'file')}, now in {keep}. {_WARNING}"
    if not written:
        return ""
    return f"The script wrote {changes.names_of(written)}, but not for real. --keep DIR saves them."


def _hand_over(written: list[changes.Written], destination: Path) -> None:
    """Move the files. One in the working folder keeps its path, and others go under `elsewhere`."""
    require_room_to_keep(destination)
    destination.mkdir(parents=True, exist_ok=True)
    (destination / "SIMULATED.txt").write_text(f"{_WARNING}\n", encoding="utf-8")
    here = Path.cwd().resolve()
    for file in written:
        if file.path.is_relative_to(here):
            target = destination / file.path.relative_to(here)
        else:
            target = Path(destination, "elsewhere", *file.path.parts[1:])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file.copy, target)
