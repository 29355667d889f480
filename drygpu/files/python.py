"""Stand-ins for the file functions of Python and NumPy, which go through the run's view."""

import errno
import io
import os
import shutil
import stat
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from drygpu.files import diversion
from drygpu.files.diversion import Diversion, diverts, of_files, switched_off
from drygpu.files.view import WRITES, View, fail
from drygpu.patches import GUARDS, attribute

_REAL_FILE_IO = io.FileIO


@contextmanager
def _naming(path: Any) -> Iterator[None]:
    """An error names the path that the caller gave, and not our copy."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        raise


def _existing(view: View, path: Any, follow: bool = True, dir_fd: int | None = None) -> str:
    resolved = view.resolve(path, follow, dir_fd)
    if not os.path.lexists(view.place(resolved)):
        fail(errno.ENOENT, path)
    return resolved


@diverts("os", "open")
def _open_a_descriptor(
    view: View, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
) -> int:
    with _naming(path):
        resolved = view.resolve(path, not flags & getattr(os, "O_NOFOLLOW", 0), dir_fd)
        place = view.place(resolved)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            place = view.to_create(resolved)
        elif flags & WRITES and (flags & os.O_CREAT or os.path.lexists(place)):
            place = view.to_write(resolved, keep_contents=not flags & os.O_TRUNC)
        descriptor = original(place, flags, mode)
    view.open_folders.pop(descriptor, None)
    if os.path.isdir(place):
        view.open_folders[descriptor] = resolved
    return descriptor


def _diverted_opener(opener: Callable[[Any, int], int] | None) -> Callable[[Any, int], int]:
    def open_it(path: Any, flags: int) -> int:
        with switched_off(False):
            return opener(path, flags) if opener else os.open(path, flags, 0o666)

    return open_it


@GUARDS.replaces("builtins", "open", when=of_files)
@GUARDS.replaces("io", "open", when=of_files)
def _open(
    active: Diversion,
    original: Any,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """Open the file through an opener, so that it keeps the name that the caller gave."""
    with switched_off():
        opener = _diverted_opener(opener)
        opened = original(file, mode, buffering, encoding, errors, newline, closefd, opener)
    if opened.writable() and not isinstance(file, int):
        active.note_a_write(file)
    return opened


class _LikeFileIO(ABCMeta):
    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), _REAL_FILE_IO if cls is FileIO else cls)


class FileIO(io.FileIO, metaclass=_LikeFileIO):
    """The stand-in for `io.FileIO`, which must stay a class."""

    def __init__(
        self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
    ) -> None:
        opener = _diverted_opener(opener) if of_files() else opener
        with switched_off():
            super().__init__(file, mode, closefd, opener)


GUARDS.settings.append(partial(attribute, io, "FileIO", FileIO))


def _reads(follows: bool, view: View, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    is_anothers_descriptor = kwargs.get("dir_fd") not in (None, *view.open_folders)
    if isinstance(path, int) or is_anothers_descriptor or not view.has_changes:
        return original(path, *args, **kwargs)
    with _naming(path):
        follow = kwargs.get("follow_symlinks", follows)
        dir_fd = kwargs.pop("dir_fd", None)
        return original(view.place(view.resolve(path, follow, dir_fd)), *args, **kwargs)


def _tests(follows: bool, view: View, original: Any, path: Any, *args: Any, **kwargs: Any) -> bool:
    try:
        return _reads(follows, view, original, path, *args, **kwargs)
    except (OSError, ValueError):
        return False


def _changes(view: View, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(path, int):  # one that was opened only to read is a real file's
        return original(path, *args, **kwargs) if _is_writable(path) else None
    with _naming(path):
        follow = kwargs.get("follow_symlinks", True)
        dir_fd = kwargs.pop("dir_fd", None)
        return original(view.to_write(_existing(view, path, follow, dir_fd)), *args, **kwargs)


def _is_writable(descriptor: int) -> bool:
    try:
        return os.write(descriptor, b"") == 0
    except OSError:
        return False


def _creates(view: View, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    with _naming(path):
        resolved = view.resolve(path, False, kwargs.pop("dir_fd", None))
        return original(view.to_create(resolved), *args, **kwargs)


def _those_in_os(names: str) -> str:
    return " ".join(name for name in names.split() if hasattr(os, name))


diverts("os", _those_in_os("stat statvfs getxattr listxattr"))(partial(_reads, True))
diverts("os", "lstat readlink")(partial(_reads, False))
diverts("os", "access")(partial(_tests, True))
diverts("os", _those_in_os("chmod chown chflags utime truncate setxattr removexattr"))(_changes)
diverts("os", _those_in_os("fchmod fchown"))(_changes)
diverts("os", _those_in_os("mkdir mkfifo"))(_creates)
if os.name == "nt":  # elsewhere these call `os.stat`
    diverts("os.path", "exists isdir isfile")(partial(_tests, True))
    diverts("os.path", "lexists islink")(partial(_tests, False))


@diverts("os", "remove unlink rmdir")
def _remove(view: View, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
    with _naming(path):
        view.remove(view.resolve(path, False, dir_fd), is_a_folder=original.__name__ == "rmdir")


@diverts("os", "rename replace")
def _rename(
    view: View, _: object, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> None:
    view.rename(view.resolve(src, False, src_dir_fd), view.resolve(dst, False, dst_dir_fd))


@diverts("os", "symlink")
def _symlink(view: View, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    _creates(view, partial(original, src), dst, *args, **kwargs)


@diverts("os", "link")
def _link(view: View, original: Any, src: Any, dst: Any, **_: Any) -> None:
    """A link to the real file would let a later write reach it, so this links to our copy."""
    _creates(view, partial(original, view.to_write(_existing(view, src))), dst)


@GUARDS.replaces("shutil", "copy2", when=of_files)
def _copy_with_metadata(_: object, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
    """Copy as `copy2` does on Linux. On Windows it would call the system's own copy."""
    copied = shutil.copy(src, dst, **kwargs)
    shutil.copystat(src, copied, **kwargs)
    return copied


@diverts("os", "chdir")
def _change_folder(view: View, original: Any, path: Any) -> None:
    with _naming(path):
        if isinstance(path, int):
            original(path)
        else:
            view.enter(view.resolve(path))


diverts("os", "getcwd")(lambda view, _: view.working_folder())


def _changed_folder(view: View, path: Any) -> str | None:
    """The resolved folder, or None if the real one will do."""
    if isinstance(path, int):
        folder = view.open_folders.get(path)
        return None if folder is None or view.is_untouched(view.resolve(folder)) else folder
    folder = view.resolve(path)
    return None if view.is_untouched(folder) and folder == os.path.realpath(path) else folder


@diverts("os", "listdir")
def _list(view: View, original: Any, path: Any = None) -> list[Any]:
    path = "." if path is None else path
    with _naming(path):
        if (folder := _changed_folder(view, path)) is None:
            return original(path)
        return [os.fsencode(x) if isinstance(path, bytes) else x for x in view.names_in(folder)]


@diverts("os", "scandir")
def _scan(view: View, original: Any, path: Any = None) -> Any:
    path = "." if path is None else path
    with _naming(path):
        if (folder := _changed_folder(view, path)) is None:
            return original(path)
        shown = "" if isinstance(path, int) else os.fsdecode(path)
        return _Entries([_Entry(shown, folder, name) for name in view.names_in(folder)])


class _Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    def __init__(self, shown: str, folder: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(shown, name)
        self._resolved = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._resolved, follow_symlinks=follow_symlinks)

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        exists = os.path.exists if follow_symlinks else os.path.lexists
        return exists(self._resolved) and kind(self.stat(follow_symlinks=follow_symlinks).st_mode)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter([])

    __enter__ = __iter__
    __exit__ = close


@GUARDS.replaces("tempfile", "NamedTemporaryFile", when=of_files)
def _temporary_file(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Give a temporary file our copy's path, since it deletes itself with the real `os.unlink`."""
    file = original(*args, **kwargs)
    file._closer.name = diversion.to_read(file.name)
    return file


@diverts("sqlite3", "connect")
def _connect(view: View, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    """sqlite opens its files in native code, so it is given our copy, with that of any journal."""
    name = os.fsdecode(database)
    address = urlsplit(name) if kwargs.get("uri") and name.startswith("file:") else None
    path = unquote(address.path) if address else name
    options = parse_qs(address.query) if address else {}
    if path in ("", ":memory:") or options.get("mode") == ["memory"]:
        return original(database, *args, **kwargs)
    path = view.resolve(path.lstrip("/") if address and os.name == "nt" else path)
    place = view.place(path)
    if os.path.isdir(view.place(os.path.dirname(path))) and options.get("immutable") != ["1"]:
        place = view.to_write(path)
        if not view.is_real(path):
            for journal in (f"{path}-journal", f"{path}-wal"):
                view.to_write(journal)
                view.hide(journal)  # so that it is gone once sqlite deletes the copy
    return original(f"file:{quote(place)}?{address.query}" if address else place, *args, **kwargs)


@GUARDS.replaces("numpy.lib._datasource:_FileOpeners", "__getitem__", when=of_files)
def _numpys_opener(_: object, original: Any, openers: Any, extension: str | None) -> Any:
    """`np.savetxt` and `np.loadtxt` have kept Python's own `open` in a table."""
    return original(openers, extension) if extension else open
