"""An audit hook that refuses other programs, and any write that has got past the stand-ins."""

import errno
import os
import re
import sys
import tempfile
from functools import cache
from typing import Any

from drygpu.files import network
from drygpu.files.diversion import Diversion, current, switched_off
from drygpu.files.view import WRITES, View
from drygpu.patches import GUARDS

_NO_PROGRAMS = "A simulated run cannot start this program, since it could change your files"
_CANNOT_EXECUTE = 126 if os.name == "nt" else 126 << 8  # as `os.system` gives a shell's status
# The audit events that change files, each with the positions of those paths among its arguments.
_CHANGES = {
    **dict.fromkeys("open os.remove os.rmdir os.mkdir os.truncate".split(), [0]),
    **dict.fromkeys("os.chmod os.chown os.utime os.setxattr os.removexattr".split(), [0]),
    **dict.fromkeys("sqlite3.connect os.chflags".split(), [0]),
    **dict.fromkeys("os.rename os.link".split(), [0, 1]),
    "os.symlink": [1],
}
# Those that start a program, each with the position of its command line.
_PROGRAMS = {
    "subprocess.Popen": 1,
    "os.system": 0,
    "os.exec": 1,
    "os.posix_spawn": 1,
    "os.spawn": 2,
    "os.startfile": 0,
}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_EVENTS = _CHANGES.keys() | _PROGRAMS.keys() | _TEMPORARY
_USES_THE_NETWORK = re.compile(
    r"(?:^|[;&|(]| -c)\s*(?:\S*/)?"
    r"(curl|wget|aria2c|aws|gsutil|gcloud|rclone|scp|sftp|ssh|git (?:push|clone|fetch|pull))(?!\S)"
)


@cache
def listen() -> None:
    """Add the hook. Python cannot remove one, so it stays, and does nothing outside a diversion."""
    sys.addaudithook(_check)


def _check(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (diversion := current()):
        return
    with switched_off():
        if event in _PROGRAMS:
            _check_a_program(diversion, args[_PROGRAMS[event]])
        elif not diversion.limits.diverts_files:
            return
        elif event in _TEMPORARY:
            _let_a_temporary_file_through(diversion.view, args[0])
        elif event != "open" or args[2] & WRITES:
            for position in _CHANGES[event]:
                _check_a_change(diversion.view, event, args[position])


def _check_a_program(diversion: Diversion, command: Any) -> None:
    words = command if isinstance(command, list | tuple) else [command]
    line = " ".join(map(os.fsdecode, words))
    if not diversion.limits.allows_programs:
        raise PermissionError(errno.EPERM, _NO_PROGRAMS, os.fsdecode(words[0]))
    if not diversion.limits.allows_network and (match := _USES_THE_NETWORK.search(line)):
        raise network.refusal(diversion, f"starts {match[1]}")


def _let_a_temporary_file_through(view: View, name: Any) -> None:
    """A new name among the system's temporary files is nobody's work, so it can be real."""
    path = view.resolve(name, follow=False)
    is_temporary = os.path.dirname(path) == os.path.realpath(tempfile.gettempdir())
    if is_temporary and not os.path.lexists(path):
        view.let_through(path)


def _check_a_change(view: View, event: str, path: Any) -> None:
    """Refuse a change to a real file. A stand-in switches this hook off, so none has seen it.

    That happens when code has kept the original function, say as a default argument.
    """
    if isinstance(path, int) or path in ("", ":memory:"):
        return
    if not view.is_real(os.path.realpath(os.fsdecode(path))):
        message = f"A simulated run cannot divert this call of {event}"
        raise PermissionError(errno.EPERM, message, os.fsdecode(path))


@GUARDS.replaces("os", "system", when=current)
def _run_a_command(diversion: Diversion, original: Any, command: Any) -> int:
    """Refuse a command by its status, because callers do not expect `os.system` to raise."""
    if diversion.limits.allows_programs:
        return original(command)
    print(f"{_NO_PROGRAMS}: {command}", file=sys.stderr)
    return _CANNOT_EXECUTE
