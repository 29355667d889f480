"""Have Linux keep this process, and every program that it starts, from changing the user's files.

`overlay` diverts all writes, native code's too. Containers and some distributions forbid it, and
there `landlock` makes the writes fail that Python's stand-ins cannot divert. Both raise OSError
where they are not available. Neither can be undone, and both must come before any second thread.
`forbid_connections` does the same for the network.
"""

import ctypes
import errno
import os
import re
import shutil
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from drygpu.files.diversion import switched_off
from drygpu.files.view import OVERLAYS_COPIES, copy_under, is_within
from drygpu.patches import GUARDS

# From the kernel's headers. These system calls have the same numbers on x86-64 and on Arm.
_MOUNT_SETATTR = 442
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_READ_ONLY = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38

# Landlock's rights, and the versions of its interface that we need.
_WRITE_FILE = 1 << 1
_MOVE = 1 << 13
_TRUNCATE = 1 << 14
_ANY_CHANGE = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))  # remove, make, move, truncate
_CONNECT_TCP = 1 << 1
_LANDLOCK_WITH_TRUNCATE = 3  # from Linux 6.2
_LANDLOCK_WITH_TCP = 4  # from Linux 6.7

_SHARED_MEMORY = "/dev/shm"  # through which a data loader's workers send their batches
_LEFT_READ_ONLY = {"/proc", "/sys", "/dev", "/run"}  # a socket or a device still works there
_MOST_OVERLAYS = 200


def _call(function: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "This needs Linux")
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(_for_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def _for_c(argument: Any) -> Any:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str) else argument


def adopt_orphans() -> None:
    """Keep every program that this process starts among its descendants, even a daemon."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def overlay(folder: str) -> Callable[[str], bool] | None:
    """Send every change to a file into `folder`.

    The process gets its own table of mounts, in which each top-level folder has an overlay.
    Whatever cannot have one becomes read-only.

    An ordinary user's overlay cannot take a write below a folder of another owner. For such a user
    this returns a test for those paths, so that Python's stand-ins can divert them instead.
    """
    here = os.getcwd()
    needed = [path for path in (here, _SHARED_MEMORY) if os.access(path, os.W_OK)]
    lower = [*_folders_to_cover("/", _mount_points(), [here, os.path.expanduser("~")])]
    if len(lower) > _MOST_OVERLAYS:
        raise OSError(errno.E2BIG, "There are too many folders to cover")
    in_a_user_namespace = _unshare()
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)

    # Open everything first, since a path will lead into the overlays once they are mounted.
    layers = {path: _layers(folder, path) for path in [*lower, _SHARED_MEMORY]}
    real_folder = _handle(folder)
    extra_options = ",volatile,userxattr" if in_a_user_namespace else ",volatile"
    covered = set()
    for path, options in layers.items():
        with suppress(OSError):  # such as on a FAT disk
            _call("mount", "overlay", path, "overlay", 0, options + extra_options)
            covered.add(path)
    _call("mount", real_folder, folder, None, _MS_BIND | _MS_REC, None)

    _set_read_only("/", True, _AT_RECURSIVE)
    for path in [*covered, folder]:
        with suppress(PermissionError):  # it was read-only already
            _set_read_only(path, False)
    os.chdir(here)
    for path in needed:
        probe = os.path.join(path, os.path.basename(folder) + "-probe")
        os.mkdir(probe)
        os.rmdir(probe)
    GUARDS.replaces("os", "rename replace", when=lambda: True)(_rename_across_overlays)

    @cache
    def is_beyond_the_overlays(path: str) -> bool:
        if path in covered or path == folder:
            return False
        return path == "/" or _is_anothers(path) or is_beyond_the_overlays(os.path.dirname(path))

    return is_beyond_the_overlays if in_a_user_namespace else None


def _is_anothers(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return (status.st_uid, status.st_gid) != _user_and_group()


def _user_and_group() -> tuple[int, int]:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "This needs Linux")
    return os.geteuid(), os.getegid()


def _unshare() -> bool:
    """Take a private copy of the mounts, and return whether that needed a user namespace."""
    with suppress(PermissionError):
        _call("unshare", _CLONE_NEWNS)
        return False
    user, group = _user_and_group()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    maps = dict(uid_map=f"{user} {user} 1", gid_map=f"{group} {group} 1")
    for name, text in ({"setgroups": "deny"} | maps).items():
        with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
            file.write(text)
    return True


def _mount_points() -> list[str]:
    points = []
    with open("/proc/self/mountinfo", "rb") as table:
        for row in table:
            point = re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), row.split()[4])
            points.append(os.fsdecode(point))
            if b" - autofs " in row and not is_within(points[-1], "/proc"):
                raise OSError(errno.ENOTSUP, "Folders that are mounted on demand would be missing")
    return points


def _folders_to_cover(folder: str, mounts: list[str], used: list[str]) -> Iterator[str]:
    """The highest folders that an overlay can cover, on the way to those that are `used`.

    An overlay would hide a mount inside it. It also copies the folders above a changed file, which
    it cannot do for those of another user.
    """
    has_a_mount = any(mount != folder and is_within(mount, folder) for mount in mounts)
    if not (has_a_mount or any(_passes_anothers_folder(folder, path) for path in used)):
        yield folder
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.path not in _LEFT_READ_ONLY and entry.is_dir(follow_symlinks=False):
                yield from _folders_to_cover(entry.path, mounts, used)


def _passes_anothers_folder(top: str, path: str) -> bool:
    if path == top or not is_within(path, top) or not os.path.isdir(path):
        return False
    return _is_anothers(path) or _passes_anothers_folder(top, os.path.dirname(path))


def _layers(folder: str, lower: str) -> str:
    """The options of one overlay. They name descriptors, since a path could hold a comma."""
    upper = copy_under(os.path.join(folder, OVERLAYS_COPIES), lower)
    work = os.path.join(folder, "work", lower.lstrip("/"))
    os.makedirs(upper, exist_ok=True)
    os.makedirs(work, exist_ok=True)
    return f"lowerdir={_handle(lower)},upperdir={_handle(upper)},workdir={_handle(work)}"


def _handle(path: str) -> str:
    return f"/proc/self/fd/{os.open(path, getattr(os, 'O_PATH', 0))}"


def _set_read_only(path: str, is_read_only: bool, flags: int = 0) -> None:
    to_set = _READ_ONLY if is_read_only else 0
    to_clear = 0 if is_read_only else _READ_ONLY
    attributes = struct.pack("4Q", to_set, to_clear, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, len(attributes))


def _rename_across_overlays(_: object, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    """An overlay cannot rename a real folder, or rename into another overlay, so copy instead."""
    try:
        original(src, dst, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.lexists(dst):
            remove = os.rmdir if os.path.isdir(src) else os.remove
            remove(dst)
        if os.path.isdir(src) and not os.path.islink(src):
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.remove(src)


def landlock(folder: str) -> None:
    """Make every change to a file fail, except inside `folder`.

    torch's workers need to make files in shared memory, and Landlock cannot allow new files alone.
    So this process may write there, but the programs that it starts may not.
    """
    if _landlock_version() < _LANDLOCK_WITH_TRUNCATE:
        raise OSError(errno.ENOTSUP, "This Landlock would let a program empty a file")
    _restrict_changes(folder, _SHARED_MEMORY)

    @GUARDS.replaces("subprocess:Popen", "_execute_child", when=lambda: True)
    @GUARDS.replaces("os", "system", when=lambda: True)
    def start_a_program(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Start it from a thread of its own, since a program inherits its thread's rights."""
        result: Future[Any] = Future()

        def start() -> None:
            try:
                _restrict_changes(folder)
                result.set_result(original(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=start, daemon=True).start()
        return result.result()


def _restrict_changes(*writable: str) -> None:
    allowed = dict.fromkeys(writable, _ANY_CHANGE) | {"/dev/null": _WRITE_FILE | _TRUNCATE}
    devices = "/dev/tty", "/dev/pts", "/dev/ptmx", "/dev/zero"
    _restrict(_ANY_CHANGE, allowed | dict.fromkeys(devices, _WRITE_FILE | _TRUNCATE))


def can_forbid_connections() -> bool:
    try:
        return _landlock_version() >= _LANDLOCK_WITH_TCP
    except OSError:
        return False


def forbid_connections() -> None:
    """Make every TCP connection fail, in this thread and in all that it starts from now on."""
    # Some kernels forbid moving a file to another folder unless each set of rules allows it.
    _restrict(_MOVE, {"/": _MOVE}, network_rights=_CONNECT_TCP)


def _landlock_version() -> int:
    return _call("syscall", _CREATE_RULESET, None, 0, 1)


def _restrict(file_rights: int, allowed: dict[str, int], network_rights: int = 0) -> None:
    """Take these rights from this thread, except for those that are `allowed` below some paths."""
    handled = struct.pack("QQ", file_rights, network_rights)
    rules = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path, rights in allowed.items():
        with suppress(FileNotFoundError), switched_off():
            handle = os.open(path, getattr(os, "O_PATH", 0))
            _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
