"""Make Ctrl-C arrive as a KeyboardInterrupt, wherever it lands inside an instrument.

torch calls Python from C++ functions that cannot pass an exception on, and an interrupt there
aborts the process. So an interrupt in such a place, or anywhere in torch's own code, waits for the
next ordinary operator, or for the end of the block.

Python itself drops an exception in a finalizer, in a weak reference's callback, or in a generator
that is being closed. The garbage collector can run those at any moment, so we cannot list them. We
hear of the dropped interrupt instead, and have it wait in the same way.
"""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

_UNSAFE_FUNCTIONS = {
    *("__torch_dispatch__", "find_torch_dispatch_rule"),  # called from C++
    *("__enter__", "__exit__"),  # would leave a mode switched on
    *("__del__", "remove", "_remove"),  # would leave a weak dictionary with a dead entry
}
_waiting = False


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    global _waiting
    in_torch = frame is not None and frame.f_globals.get("__name__", "").startswith("torch.")
    stack = traceback.walk_stack(frame)
    _waiting = in_torch or any(frame.f_code.co_name in _UNSAFE_FUNCTIONS for frame, _ in stack)
    if not _waiting:
        raise KeyboardInterrupt


def _on_a_dropped_exception(report: Any, dropped: Any) -> None:
    global _waiting
    if isinstance(dropped.exc_value, KeyboardInterrupt):
        _waiting = True
    else:
        report(dropped)


def raise_waiting_interrupt() -> None:
    global _waiting
    if _waiting and threading.current_thread() is threading.main_thread():
        _waiting = False
        raise KeyboardInterrupt


@contextmanager
def safe_interrupts() -> Iterator[None]:
    """Delay Ctrl-C where it would be unsafe, unless an outer block or the program handles it."""
    if not _has_pythons_handler():
        yield
        return
    report = sys.unraisablehook
    sys.unraisablehook = partial(_on_a_dropped_exception, report)
    signal.signal(signal.SIGINT, _on_interrupt)
    try:
        yield
    finally:
        sys.unraisablehook = report
        if signal.getsignal(signal.SIGINT) is _on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_waiting_interrupt()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold any Ctrl-C until the end of the block, which imports parts of torch.

    A module that is interrupted halfway has already registered some of its operators, so it could
    never be imported again in this process.
    """
    if not _has_pythons_handler():
        yield
        return
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt


def _has_pythons_handler() -> bool:
    """Whether Ctrl-C would raise KeyboardInterrupt in this thread, as it does by default."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
