"""Protect the files and databases that were open before a block. No stand-in saw them open.

A plain file gets a twin, which takes the block's writes. Any other writer has state of its own that
would no longer match the real file, so it is refused.
"""

import errno
import gc
import io
import os
import sqlite3
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from drygpu.files.diversion import Diversion, of_the_block, switched_off
from drygpu.files.view import View
from drygpu.patches import GUARDS, attribute

ADVICE = "It was opened before the simulated block, which may not write to it. Open it inside."
_BUFFERED = io.BufferedWriter, io.BufferedRandom
_FILES = *_BUFFERED, io.FileIO, io.TextIOWrapper
_STARTS_A_TWIN = "write", "truncate", "fileno"  # native code writes through the descriptor
_FOLLOWS_A_TWIN = "seek", "tell", "read", "readinto", "readline"
_replaces = partial(GUARDS.replaces, when=of_the_block)


@contextmanager
def protected(view: View) -> Iterator[None]:
    """Protect all that is open now, for the length of the block."""
    kinds = {*_FILES, sqlite3.Connection, *sqlite3.Connection.__subclasses__()}
    found = [thing for thing in gc.get_objects() if type(thing) in kinds]
    with ExitStack() as undo:
        files = _real_files(found, view)
        for file in files:
            undo.enter_context(_Twin(file, view).taking_writes())
        for thing in found:
            if isinstance(thing, sqlite3.Connection):
                _make_read_only(thing, view, undo)
            elif isinstance(thing, io.TextIOWrapper) and thing.buffer in files:
                _stop_buffering(thing, undo)
        del found, files
        yield


def _real_files(found: list[Any], view: View) -> set[Any]:
    """The binary files that are open for writing under a name. A buffer stands for its raw file."""
    files = {file for file in found if isinstance(file, (*_BUFFERED, io.FileIO))}
    files -= {file.raw for file in files if isinstance(file, _BUFFERED)}
    return {file for file in files if _writes_a_real_file(file, view)}


def _writes_a_real_file(file: Any, view: View) -> bool:
    """Whether it is a regular file of the user's: not a standard stream, and not the run's copy."""
    try:
        if not file.writable() or isinstance(file.name, int) or file.fileno() <= 2:
            return False
        if os.name == "nt":  # there a temporary file has a name, but cannot be opened by it
            os.close(os.open(file.name, os.O_RDONLY))
        opened = os.fstat(file.fileno())
        path = view.resolve(file.name)
        copy = view.copy_of(path)
        is_the_copy = os.path.exists(copy) and os.path.samestat(opened, os.stat(copy))
    except (ValueError, AttributeError, OSError):  # it is closed, detached, or not on a disk
        return False
    return stat.S_ISREG(opened.st_mode) and not (is_the_copy or view.is_real(path))


class _Twin:
    """Sends a block's calls of an older file to the run's copy, and other threads' to the file."""

    def __init__(self, file: Any, view: View) -> None:
        self._file = file
        self._view = view
        self._copy: Any = None

    @contextmanager
    def taking_writes(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name in (*_STARTS_A_TWIN, *_FOLLOWS_A_TWIN):
                method = partial(self._call, name, getattr(self._file, name))
                undo.enter_context(attribute(self._file, name, method))
            undo.callback(lambda: self._copy and self._copy.close())
            yield

    def _call(self, name: str, original: Any, *args: Any) -> Any:
        if not of_the_block() or not (self._copy or name in _STARTS_A_TWIN):
            return original(*args)
        with switched_off():
            self._copy = self._copy or self._open_the_copy()
        return getattr(self._copy, name)(*args)

    def _open_the_copy(self) -> Any:
        self._file.flush()
        place = self._view.to_write(self._view.resolve(self._file.name))
        copy = os.fdopen(os.open(place, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        position = self._file.tell()
        if "a" in self._file.mode or position >= os.fstat(self._file.fileno()).st_size:
            copy.seek(0, os.SEEK_END)  # an earlier block may have added to the copy
        else:
            copy.seek(position)
        return copy


def _stop_buffering(text: io.TextIOWrapper, undo: ExitStack) -> None:
    """Have each write go straight to the binary file, while we still know whose thread made it."""

    def restore() -> None:
        with suppress(ValueError):  # the block has closed it
            text.reconfigure(write_through=False)

    if not text.write_through:
        text.reconfigure(write_through=True)
        undo.callback(restore)


def _make_read_only(database: sqlite3.Connection, view: View, undo: ExitStack) -> None:
    def ask(statement: str) -> Any:
        return sqlite3.Cursor(database).execute(statement).fetchone()

    def restore() -> None:
        with suppress(sqlite3.Error):
            ask("PRAGMA query_only = OFF")

    with suppress(sqlite3.Error):  # it is closed, or only another thread may use it
        path = os.fsdecode(ask("PRAGMA database_list")[2])
        is_ipythons = os.path.basename(path) == "history.sqlite"  # which its own thread writes
        if path and not (is_ipythons or view.is_real(path) or ask("PRAGMA query_only")[0]):
            ask("PRAGMA query_only = ON")
            undo.callback(restore)


def _refusal(what: object) -> PermissionError:
    return PermissionError(errno.EPERM, ADVICE, str(what))


def _only_its_own(owner: str, writing_methods: str) -> None:
    """Let a block call these methods only on the objects of this class that it has made itself."""

    @_replaces(owner, "__init__")
    def make(diversion: Diversion, original: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
        diversion.opened_here.add(writer)
        original(writer, *args, **kwargs)

    @_replaces(owner, writing_methods)
    def write(diversion: Diversion, original: Any, writer: Any, *args: Any, **kwargs: Any) -> Any:
        if writer not in diversion.opened_here:
            raise _refusal(type(writer).__name__)
        return original(writer, *args, **kwargs)


_only_its_own("gzip:GzipFile", "write")
_only_its_own("bz2:BZ2File", "write")
_only_its_own("lzma:LZMAFile", "write")
_only_its_own("zipfile:ZipFile", "_open_to_write")
_only_its_own("tarfile:TarFile", "addfile")
_only_its_own("pyarrow.parquet.core:ParquetWriter", "write_table")
_only_its_own("tensorboard.summary.writer.event_file_writer:EventFileWriter", "add_event")


@_replaces("numpy:memmap", "__new__")
def _map_a_file(diversion: Diversion, original: Any, *args: Any, **kwargs: Any) -> Any:
    array = original(*args, **kwargs)
    diversion.opened_here.add(array._mmap)  # which its slices share
    return array


@_replaces("numpy", "copyto putmask")
@_replaces("numpy:memmap", "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ fill put")
def _write_to_a_map(diversion: Diversion, original: Any, *args: Any, **kwargs: Any) -> Any:
    array: Any = args[0] if args else kwargs.get("dst")
    writes_a_file = getattr(array, "mode", None) in ("r+", "w+")
    if writes_a_file and array._mmap not in diversion.opened_here:
        raise _refusal(array.filename)
    return original(*args, **kwargs)


@_replaces("h5py:AttributeManager", "create modify __delitem__")
@_replaces("h5py:Group", "__setitem__ __delitem__ create_dataset create_group")
@_replaces("h5py:Dataset", "__setitem__ write_direct resize")
def _write_hdf5(diversion: Diversion, original: Any, part: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(sys.modules["h5py"].h5f.get_name(getattr(part, "_id", None) or part.id))
    with switched_off():
        if os.path.exists(name) and not diversion.view.is_real(os.path.realpath(name)):
            raise _refusal(name)
    return original(part, *args, **kwargs)
