"""The files as a simulated run sees them: the real ones, with its own changes laid over them.

A run's folder has a copy of each file that it has written, under that file's whole path, and a log
of the real files that it has renamed or removed. Those are not touched, and not copied. All of this
is on disk, so a data loader's workers see the same files.

The methods call `os` directly, so they must run with the diversion off.
"""

import errno
import json
import os
import shutil
import stat
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NoReturn

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # the flags of `os.open` that write
# Inside a run's folder: the copies that a view keeps, and those that an overlay keeps.
COPIES = "files"
OVERLAYS_COPIES = "overlay"
ROOTS = COPIES, OVERLAYS_COPIES
_DEVICES = ("/dev", "/proc", "/sys") if os.name != "nt" else ()
_MOST_LINKS = 40  # in one path, as on Linux


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def fail(number: int, path: Any) -> NoReturn:
    raise OSError(number, os.strerror(number), os.fspath(path))


def copy_under(root: str, path: str) -> str:
    """Where the folder `root` keeps its copy of the absolute `path`."""
    drive, rest = os.path.splitdrive(path)
    drive = drive.replace(":", "").strip("\\/")
    return os.path.normpath(os.path.join(root, drive, rest.lstrip("\\/")))


def copies_of(folder: str, path: str) -> list[str]:
    """Each place where the run in `folder` may have its copy of `path`."""
    return [copy_under(os.path.join(folder, root), path) for root in ROOTS]


def path_of(relative: str) -> str:
    """Undo `copy_under`. On Windows, a copy's first name is a drive's letter, or a server's."""
    if os.name != "nt":
        return os.sep + relative
    first, _, rest = relative.partition(os.sep)
    return f"{first}:{os.sep}{rest}" if len(first) == 1 else 2 * os.sep + relative


def size_and_date(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


@dataclass
class _Moves:
    """The renames and removals at one path and below it, as a tree of names."""

    has_moved: bool = False
    origin: str | None = None  # if so, the real path that now shows here. None if nothing does
    children: dict[str, "_Moves"] = field(default_factory=dict)

    def find(self, path: str) -> "_Moves | None":
        node = self
        for name in _names_in_path(path):
            if name not in node.children:
                return None
            node = node.children[name]
        return node

    def put(self, path: str, new: "_Moves") -> None:
        *parents, last = _names_in_path(path)
        node = self
        for name in parents:
            node = node.children.setdefault(name, _Moves())
        node.children[last] = new

    def origin_of(self, path: str) -> str | None:
        """The real path that shows at `path`, which need not exist. None if that was removed."""
        origin: str | None = path
        names = _names_in_path(path)
        node = self
        for depth, name in enumerate(names, start=1):
            if name not in node.children:
                break
            node = node.children[name]
            if node.has_moved:
                origin = node.origin and os.path.join(node.origin, *names[depth:])
        return origin

    def move(self, source: str, target: str | None) -> None:
        """Rename `source`, with all that has happened below it. With no `target`, remove it."""
        moved = self.find(source) or _Moves()
        moved.origin = self.origin_of(source)
        moved.has_moved = True
        self.put(source, _Moves(has_moved=True))
        if target:
            self.put(target, moved)


def _names_in_path(path: str) -> list[str]:
    return path.rstrip(os.sep).split(os.sep)


class View:
    def __init__(self, folder: str, diverts: Callable[[str], bool] = lambda _: True) -> None:
        """A view whose copies are in `folder`. It leaves alone any path that it never `diverts`."""
        self.folder = folder  # it is made at the first write
        self.copies = os.path.join(folder, COPIES)
        self.open_folders: dict[int, str] = {}  # by descriptor, for calls with a `dir_fd`
        self._diverts = diverts
        self._real = {folder}  # the paths at and below which a write is real
        self._has_changes = False
        self._moves = _Moves()
        self._move_count = 0
        self._log = os.path.join(folder, "moves.jsonl")
        self._log_bytes = 0  # that have been read
        self._log_lock = threading.Lock()
        self._entered_place = ""  # the real working folder, after the run's last `chdir`
        self._entered_folder = ""  # and that folder as the run sees it

    def copy_of(self, path: str) -> str:
        return copy_under(self.copies, path)

    def let_through(self, path: str) -> None:
        """From now on, write `path` and what is inside it for real."""
        self._real.add(path)

    def is_real(self, path: str) -> bool:
        """Whether a write to the resolved `path` goes to that path itself."""
        if _is_a_device(path) or not self._diverts(path):
            return True
        while path not in self._real:
            parent = os.path.dirname(path)
            if parent == path:
                return False
            path = parent
        return True

    @property
    def has_changes(self) -> bool:
        """Whether the run, or one of its workers, has changed anything yet."""
        self._has_changes = self._has_changes or os.path.isdir(self.copies)
        return self._has_changes

    def count_moves(self) -> int:
        """How many times the run has renamed or removed something real."""
        self._read_the_log()
        return self._move_count

    def resolve(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> str:
        """The absolute path with no links in it. The last name may be a link, unless `follow`."""
        self._read_the_log()
        if dir_fd is not None and dir_fd not in self.open_folders and not os.path.isabs(path):
            fail(errno.EBADF, path)
        if not os.fspath(path):
            fail(errno.ENOENT, path)
        start = self.working_folder() if dir_fd is None else self.open_folders.get(dir_fd, "")
        whole = os.path.join(start, os.fsdecode(path))
        done, *names = PurePath(os.path.abspath(whole) if os.name == "nt" else whole).parts
        links = 0
        while names:
            name = names.pop(0)
            done = os.path.dirname(done) if name == ".." else os.path.join(done, name)
            if _is_a_device(done) and done != "/dev":  # /dev/stdout must not lead to a log file
                return os.path.join(done, *names)
            if (names or follow) and os.path.islink(place := self.place(done)):
                links += 1
                if links > _MOST_LINKS:
                    fail(errno.ELOOP, path)
                target = os.path.join(os.path.dirname(done), os.readlink(place))
                done, *inner_names = PurePath(target).parts
                names = inner_names + names
        return done

    def place(self, path: str) -> str:
        """Where the resolved `path` is on disk. If there is no such file, neither is there."""
        if self.is_real(path):
            return path
        copy = self.copy_of(path)
        real = self._real_one(path)
        if not real:
            return copy
        is_both = _is_a_folder(copy) and _is_a_folder(real)
        return copy if os.path.lexists(copy) and not is_both else real

    def _real_one(self, path: str) -> str | None:
        return self._moves.origin_of(path) if self._move_count else path

    def names_in(self, folder: str) -> list[str]:
        names = dict.fromkeys(os.listdir(self.place(folder)))
        if _is_a_folder(copy := self.copy_of(folder)):
            names |= dict.fromkeys(os.listdir(copy))
        moves = self._moves.find(folder) or _Moves()
        for name in list(moves.children):
            if os.path.lexists(self.place(os.path.join(folder, name))):
                names[name] = None
            else:
                names.pop(name, None)
        return list(names)

    def is_untouched(self, folder: str) -> bool:
        """Whether the real `folder` has just what the run would see there."""
        if self.place(folder) != folder or os.path.lexists(self.copy_of(folder)):
            return False
        return self._moves.find(folder) is None

    def to_write(self, path: str, keep_contents: bool = True) -> str:
        """Where to write the resolved `path`. A real file is first copied there."""
        now = self.place(path)
        if self.is_real(path) or _is_special(now):
            return now
        parent = self.place(os.path.dirname(path))
        if not os.path.isdir(parent):
            fail(errno.ENOTDIR if os.path.lexists(parent) else errno.ENOENT, path)
        copy = self.copy_of(path)
        self._make_the_folders()
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if now == copy or not os.path.lexists(now):
            return copy
        if _is_a_folder(now):
            os.makedirs(copy, exist_ok=True)
        elif keep_contents or os.path.islink(now):
            shutil.copy2(now, copy, follow_symlinks=False)
        else:
            os.close(os.open(copy, os.O_CREAT | os.O_WRONLY, os.stat(now).st_mode))
        return copy

    def _make_the_folders(self) -> None:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)  # the copies may be of private files
        os.makedirs(self.copies, exist_ok=True)

    def to_create(self, path: str) -> str:
        if os.path.lexists(self.place(path)):
            fail(errno.EEXIST, path)
        return self.to_write(path)

    def remove(self, path: str, is_a_folder: bool) -> None:
        now = self.place(path)
        if self.is_real(path):
            return _remove(path, is_a_folder)
        if not os.path.lexists(now):
            fail(errno.ENOENT, path)
        if is_a_folder != _is_a_folder(now):
            fail(errno.ENOTDIR if is_a_folder else errno.EISDIR, path)
        if is_a_folder and self.names_in(path):
            fail(errno.ENOTEMPTY, path)
        if os.path.lexists(copy := self.copy_of(path)):
            _remove(copy, is_a_folder)
        self.hide(path)

    def hide(self, path: str) -> None:
        """Take the real file at `path` for removed. A copy of it stays."""
        if (real := self._real_one(path)) and os.path.lexists(real):
            self._add_to_the_log(path, None)

    def rename(self, source: str, target: str) -> None:
        now = self.place(source)
        is_a_folder = _is_a_folder(now)
        if not os.path.lexists(now):
            fail(errno.ENOENT, source)
        if source == target:
            return
        if is_within(target, source):
            fail(errno.EINVAL, source)
        if self.is_real(source) and self.is_real(target):
            return os.replace(source, target)
        if os.path.lexists(self.place(target)):
            self.remove(target, is_a_folder)
        destination = self.to_write(target)
        if self.is_real(target):  # so it leaves the view, with all that is in it
            self._carry_out(source, destination)
        elif self.is_real(source):
            shutil.move(source, destination)
        else:
            if os.path.lexists(copy := self.copy_of(source)):
                os.rename(copy, destination)
            real = self._real_one(source)
            if (real and os.path.lexists(real)) or self._moves.find(source):
                self._add_to_the_log(source, target)

    def _carry_out(self, source: str, destination: str) -> None:
        if is_a_folder := _is_a_folder(self.place(source)):
            os.mkdir(destination)
            for name in self.names_in(source):
                self._carry_out(os.path.join(source, name), os.path.join(destination, name))
        else:
            shutil.copy2(self.place(source), destination, follow_symlinks=False)
        self.remove(source, is_a_folder)

    def enter(self, folder: str) -> None:
        """Make the resolved `folder` the working one."""
        os.chdir(self.place(folder))
        self._entered_place = os.getcwd()
        self._entered_folder = folder

    def working_folder(self) -> str:
        really = os.getcwd()
        return self._entered_folder if really == self._entered_place else really

    def leave_the_copies(self) -> None:
        """If the run works in a folder that only it has, go to the nearest real one above that."""
        if self._entered_place and is_within(os.getcwd(), self.folder):
            folder = self.working_folder()
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            os.chdir(folder)

    def _add_to_the_log(self, source: str, target: str | None) -> None:
        self._make_the_folders()
        with open(self._log, "a", encoding="utf-8") as log:
            log.write(json.dumps([source, target]) + "\n")
        self._read_the_log()

    def _read_the_log(self) -> None:
        """Apply the lines that are new, whichever process or thread wrote them."""
        if not os.path.exists(self._log) or os.path.getsize(self._log) == self._log_bytes:
            return
        with self._log_lock, open(self._log, "rb") as log:
            log.seek(self._log_bytes)
            for line in log:
                if line.endswith(b"\n"):  # if not, it is still being written
                    self._moves.move(*json.loads(line))
                    self._move_count += 1
                    self._log_bytes += len(line)


def _remove(path: str, is_a_folder: bool) -> None:
    if is_a_folder:
        os.rmdir(path)
    else:
        os.remove(path)


def _is_a_device(path: str) -> bool:
    is_in_one = any(is_within(path, folder) for folder in _DEVICES) or path.startswith("\\\\.\\")
    return is_in_one and not is_within(path, "/dev/shm")


def _is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_special(path: str) -> bool:
    """Whether it is something like a named pipe, which holds nothing that could be lost."""
    mode = os.lstat(path).st_mode if os.path.lexists(path) else stat.S_IFREG
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))
