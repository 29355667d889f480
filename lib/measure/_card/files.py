"""Keep a simulated run from harming real files.

Skipping a save is not enough, since a script may first empty the old checkpoint, and afterwards
rename an empty file over it or delete its predecessors. So:

- if a file that we did not make is opened to be overwritten with bytes, that waits until it closes;
- once the card is in use, a file that is older than the block is not removed or renamed;
- once a save has been skipped, no file that we did not make is overwritten;
- a skipped save leaves an empty file, for the script to copy or rename, until the block ends.
"""

import builtins
import io
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from lib.measure._card.replacements import replaces

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation


class Files:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation, self._started, self.frozen = simulation, 0.0, False
        self.made: set[Path] = set()
        self.open_for_bytes: WeakSet[Any] = WeakSet()  # of those
        self._spoiled: set[Path] = set()
        self._written_to: set[int] = set()  # the inodes of older files, which now look new

    @contextmanager
    def guarding(self) -> Iterator[None]:
        self._started, self.frozen, self.made, self._spoiled = time.time(), False, set(), set()
        self._written_to = set()
        try:
            yield
        finally:
            for path in list(self.made) if self.frozen else []:
                with suppress(OSError):
                    is_an_index = path.name.endswith(".index.json")
                    if path in self._spoiled or is_an_index or not path.stat().st_size:
                        path.unlink()
                        is_ours = path.parent in self.made
                        if is_ours and re.fullmatch(r"checkpoint-\d+", path.parent.name):
                            shutil.rmtree(path.parent)  # or transformers would resume from it

    @property
    def in_use(self) -> bool:
        return self.frozen or self._simulation.recorder.record.peak > 0

    def is_anothers(self, path: Any) -> bool:
        return os.path.isfile(path) and absolute(path) not in self.made

    def must_stay(self, path: Any, dir_fd: int | None = None) -> bool:
        return self.in_use and self._is_older(path, dir_fd)

    def _is_older(self, path: Any, dir_fd: int | None = None) -> bool:
        with suppress(OSError):
            about = os.lstat(path, dir_fd=dir_fd)
            is_recent = self._started <= about.st_mtime <= time.time()
            return about.st_ino in self._written_to or not is_recent
        return False

    def before_writing(self, path: Any) -> None:
        """It, and the folders above it, stay older than the block, whatever their dates become."""
        file = absolute(path)
        with suppress(OSError):
            for each in {*file.parents, file.resolve(), file}:
                if self._is_older(each):
                    self.stays(each)

    def stays(self, path: Any) -> None:
        self._written_to.add(os.lstat(path).st_ino)

    def keep(self, path: Any) -> None:
        self._simulation.note(f"{absolute(path).name} was left as it was.")

    def skip_a_save(self, path: Any = None) -> None:
        self.frozen = True
        self._simulation.note("Nothing was saved from the card, since it has no values.")
        unwritten = (x for x in self.open_for_bytes if not x.closed and not x.tell())
        self._spoiled.update(absolute(each.name) for each in unwritten)  # opened for this save
        if isinstance(path, str | os.PathLike) and not os.path.lexists(path):
            open(path, "wb").close()


def absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))


def _describes_weights(path: Path) -> bool:
    """`save_pretrained` writes its config.json and README.md before it comes to the weights."""
    weights = (each.suffix in (".safetensors", ".bin") for each in path.parent.iterdir())
    return path.name.endswith(("config.json", "README.md")) and any(weights)


class _Overwrite(io.BufferedRandom):
    """It collects the bytes, and replaces the file's only if no save was skipped meanwhile."""

    def __init__(self, files: Files, path: Any) -> None:
        super().__init__(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._files, self._path = files, absolute(path)

    @property
    def name(self) -> str:
        return str(self._path)

    def __exit__(self, kind: Any, *_: object) -> None:
        super().close() if kind else self.close()

    def close(self) -> None:
        if not self.closed and self._files.frozen:
            self._files.keep(self._path)
        elif not self.closed:
            self.seek(0)
            with io.BufferedWriter(io.FileIO(self._path, "w")) as file:
                shutil.copyfileobj(self, file)
        super().close()


@replaces(builtins, "open")
@replaces(io, "open")
def _open(
    simulation: "Simulation", original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    files, is_a_snapshot = simulation.files, sys._getframe(2).f_code.co_name == "_dump_snapshot"
    if {"w", "x", "a", "+"} & set(mode) and not isinstance(file, int):
        files.before_writing(file)
    if not {"w", "x"} & set(mode) or isinstance(file, int) or "opener" in kwargs or is_a_snapshot:
        return original(file, mode, *args, **kwargs)
    if "w" in mode and files.is_anothers(file) and os.path.getsize(file):
        if "b" in mode and os.access(file, os.W_OK):
            return _Overwrite(files, file)
        if files.frozen or (files.in_use and _describes_weights(absolute(file))):
            files.keep(file)
            return original(os.devnull, mode, *args, **kwargs)
    is_new = not os.path.lexists(file)
    opened = original(file, mode, *args, **kwargs)
    if is_new:
        files.made.add(absolute(file))
        files.open_for_bytes.update([opened] if "b" in mode else [])
    return opened


@replaces(os, "remove unlink")
def _remove(simulation: "Simulation", original: Any, path: Any, **kwargs: Any) -> None:
    if simulation.files.must_stay(path, **kwargs) and absolute(path) not in simulation.files.made:
        return simulation.files.keep(path)
    original(path, **kwargs)


@replaces(os, "mkdir")
def _make_a_folder(
    simulation: "Simulation", original: Any, path: Any, *args: Any, **kwargs: Any
) -> None:
    simulation.files.before_writing(path)
    original(path, *args, **kwargs)
    simulation.files.made.add(absolute(path))


@replaces(os, "rmdir")
def _remove_a_folder(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> None:
    with suppress(*[OSError] if simulation.files.in_use else []):  # its files may have been kept
        original(*args, **kwargs)


@replaces(os, "rename replace")
def _rename(simulation: "Simulation", original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    files = simulation.files
    if files.must_stay(src) and absolute(src) not in files.made:
        return files.keep(src)
    if files.frozen and (files.is_anothers(dst) or (os.path.isdir(dst) and os.listdir(dst))):
        return files.keep(dst)
    is_new, replaces_older = not os.path.lexists(dst), files.must_stay(dst)
    original(src, dst, **kwargs)
    if is_new:
        files.made.add(absolute(dst))
    elif replaces_older:
        files.stays(dst)
