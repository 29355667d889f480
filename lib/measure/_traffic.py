"""Bytes between processes, counted as the collectives run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from drygpu.instruments import Exchange, kind_of, watch


class Traffic:
    """What `count_traffic` saw on this rank."""

    def __init__(self) -> None:
        self.tensor_bytes: dict[str, int] = {}  # of the whole tensors, for each kind of collective
        self.sent_bytes = 0  # what a ring would have this rank send for them
        self.written_bytes: int | None = None  # by this process, as Linux counts it; else None

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kind_of(op):
            kind, whole, sent, *_ = Exchange(op, args, kwargs).count()
            self.tensor_bytes[kind] = self.tensor_bytes.get(kind, 0) + whole
            self.sent_bytes += sent
        return op(*args, **kwargs)


def _written() -> int | None:
    """What this process has written, to files and sockets alike, or None if nobody counts that.

    Only Linux does, and not under WSL 1 or an older gVisor, where the count is missing or stays 0.
    """
    try:
        written = psutil.Process().io_counters().write_chars
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):
        return None
    return written or None


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Count this rank's collectives in the block, with those that DDP, FSDP2 and DTensor call."""
    traffic = Traffic()
    before = _written()
    with watch(traffic._run):
        yield traffic
    after = _written()
    if after is not None:
        traffic.written_bytes = after - (before or 0)
