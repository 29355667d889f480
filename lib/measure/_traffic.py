"""Bytes between processes, counted as the collectives run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lib._warnings import warn_every_time
from lib.measure._watch import watch

# Each operator's collective, which argument holds the whole tensor, and its trips round a ring.
_COLLECTIVES = {
    "c10d::allreduce_": ("all-reduce", 0, 2),
    "c10d::broadcast_": ("broadcast", 0, 1),  # on average: the last rank sends nothing
    "c10d::allgather_": ("all-gather", 0, 1),
    "c10d::_allgather_base_": ("all-gather", 0, 1),
    "c10d::reduce_scatter_": ("reduce-scatter", 1, 1),
    "c10d::_reduce_scatter_base_": ("reduce-scatter", 1, 1),
}
_NO_BYTES = ("barrier", "wait_tensor", "_wrap_tensor_autograd")


class Traffic:
    """What `count_traffic` saw on this rank."""

    def __init__(self) -> None:
        self.tensor_bytes: dict[str, int] = {}  # of the whole tensors, for each kind of collective
        self.sent_bytes = 0  # what a ring would have this rank send for them
        self.written_bytes: int | None = None  # by this process, as Linux counts it; else None
        self._missed: set[str] = set()

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name() in _COLLECTIVES:
            kind, position, trips = _COLLECTIVES[op.name()]
            whole = sum(t.nbytes for t in tree_leaves(args[position]) if isinstance(t, Tensor))
            names = [argument.name for argument in op._schema.arguments]
            ranks = dist.ProcessGroup.unbox(args[names.index("process_group")]).size()
            self.tensor_bytes[kind] = self.tensor_bytes.get(kind, 0) + whole
            self.sent_bytes += trips * whole * (ranks - 1) // ranks
        elif "c10d" in op.name() and not op.name().endswith(_NO_BYTES):
            self._missed.add(op.name())
        return op(*args, **kwargs)


def _written() -> int:
    """To files and sockets alike."""
    return psutil.Process().io_counters().write_chars if sys.platform == "linux" else 0


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Count this rank's all-reduces, all-gathers, reduce-scatters and broadcasts in the block."""
    traffic, before = Traffic(), _written()
    with watch(traffic._run):
        yield traffic
    if sys.platform == "linux":
        traffic.written_bytes = _written() - before
    if traffic._missed:
        missed = ", ".join(sorted(traffic._missed))
        warn_every_time(f"The count may be too low: it leaves out {missed}", stacklevel=3)
