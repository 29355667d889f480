"""Which simulated run this thread's writes belong to, and how its threads inherit that."""

import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakSet

from drygpu.files.view import View
from drygpu.patches import GUARDS

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Limits:
    """What a run may do. It is plain data, so that a worker process can be given it."""

    folder: str  # which takes all that the run writes, and is itself written for real
    diverts_files: bool = True  # if not, the operating system does
    allows_programs: bool = False  # which is safe only where the operating system confines them
    allows_network: bool = False
    connector: str = ""  # its address, if Linux forbids all other connections. See connector.py


class Diversion:
    """One run's protection."""

    def __init__(self, limits: Limits, view: View | None = None) -> None:
        self.limits = limits
        self.view = view or View(limits.folder)
        self.opened_here: WeakSet[Any] = WeakSet()  # the writers that the run itself has made
        self.refused_requests: dict[str, None] = {}  # in order, and each once
        self._has_ended = mmap.mmap(-1, 1)  # one byte, which forked workers share
        self._has_warned = False

    def mark_ended(self, has_ended: bool) -> None:
        self._has_ended[0] = has_ended

    def note_a_write(self, path: Any) -> None:
        """Say, once, that a thread or worker which has outlived its block is still diverted."""
        if self._has_ended[0] and not self._has_warned:
            self._has_warned = True
            print(
                f"A thread or worker that a simulated block started has written {path}. "
                f"That is not real: its files go to {self.view.copies}.",
                file=sys.stderr,
            )


class _Thread(threading.local):
    is_off = False  # while a stand-in itself works on the real files


# A context variable follows a coroutine to whichever thread's event loop runs it.
_OF_THE_BLOCK: ContextVar[Diversion | None] = ContextVar("diversion", default=None)
_THREAD = _Thread()
_of_the_process: Diversion | None = None


def current() -> Diversion | None:
    if _THREAD.is_off:
        return None
    return _OF_THE_BLOCK.get() or _of_the_process


def of_files() -> Diversion | None:
    """The current diversion, unless the operating system diverts the files for us."""
    diversion = current()
    return diversion if diversion and diversion.limits.diverts_files else None


def of_the_block() -> Diversion | None:
    """The current diversion, if it is a block's. Only there can anything be older than the run."""
    return None if _THREAD.is_off else _OF_THE_BLOCK.get()


def of_the_process() -> Diversion | None:
    return _of_the_process


def set_for_the_process(diversion: Diversion) -> None:
    global _of_the_process
    _of_the_process = diversion


@contextmanager
def in_this_thread(diversion: Diversion | None) -> Iterator[None]:
    before = _OF_THE_BLOCK.get()
    try:
        _OF_THE_BLOCK.set(diversion)
        yield
    finally:
        _OF_THE_BLOCK.set(before)


@contextmanager
def switched_off(is_off: bool = True) -> Iterator[None]:
    before = _THREAD.is_off
    try:
        _THREAD.is_off = is_off
        yield
    finally:
        _THREAD.is_off = before


@GUARDS.replaces("threading:Thread", "start", when=of_the_block)
def _start_a_thread(diversion: Diversion, original: Any, thread: threading.Thread) -> None:
    """Divert a block's thread for all of its life, which may be longer than the block's."""
    if type(thread).__module__ == "tqdm._monitor":  # it only redraws bars, and never ends
        return original(thread)
    run = thread.run
    until_it_ends = ExitStack()
    until_it_ends.enter_context(GUARDS)

    def run_diverted() -> None:
        with until_it_ends, in_this_thread(diversion):
            run()

    thread.run = run_diverted  # type: ignore[method-assign]
    try:
        original(thread)
    except RuntimeError:  # it did not start
        until_it_ends.close()
        raise


@GUARDS.replaces("concurrent.futures.thread:ThreadPoolExecutor", "submit", when=of_the_block)
def _submit_a_task(
    diversion: Diversion, original: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Divert the task and not the pool's thread, which also does real work before and after."""

    def run_diverted() -> Any:
        with in_this_thread(diversion):
            return task(*args, **kwargs)

    with in_this_thread(None):
        future = original(pool, run_diverted)
    GUARDS.__enter__()
    future.add_done_callback(lambda _: GUARDS.__exit__())
    return future


def diverts(owner: str, names: str) -> Callable[[_Function], _Function]:
    """Decorate a stand-in for a file function. It gets the view, and sees the real files itself."""

    def register(function: _Function) -> _Function:
        @wraps(function)
        def stand_in(diversion: Diversion, *args: Any, **kwargs: Any) -> Any:
            with switched_off():
                return function(diversion.view, *args, **kwargs)

        GUARDS.replaces(owner, names, when=of_files)(stand_in)
        return function

    return register


def is_a_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def to_read(path: Any) -> Any:
    """The path to give to native code that reads `path`. A file object is returned as it is."""
    diversion = of_files()
    if not (diversion and is_a_path(path) and path):
        return path
    with switched_off():
        place = diversion.view.place(diversion.view.resolve(path))
        return path if place == os.path.realpath(os.fsdecode(path)) else place


def to_write(path: Any, keep_contents: bool = False) -> Any:
    """The path to give to native code that writes `path`. A file object is returned as it is."""
    diversion = of_files()
    if not (diversion and is_a_path(path)):
        return path
    diversion.note_a_write(path)
    with switched_off():
        return diversion.view.to_write(diversion.view.resolve(path), keep_contents)


def for_a_result(path: Any) -> Any:
    """The path at which to write a snapshot or a trace. In a block, that is the real one."""
    diversion = of_the_block()
    if diversion and is_a_path(path):
        has_a_folder = os.path.isdir(os.path.dirname(os.path.abspath(path)))
        with switched_off():
            real = diversion.view.resolve(path)
            diversion.view.let_through(real)
            if has_a_folder:  # so far, perhaps only in the view
                os.makedirs(os.path.dirname(real), exist_ok=True)
    return to_write(path)
