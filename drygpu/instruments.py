"""The parts of the engine on which instruments for real tensors are built.

An instrument that counts FLOPs, memory or communication uses the simulator's own hook and rules, so
that a simulated figure and a measured one are counted in the same way.
"""

from drygpu.bypass import real_seconds
from drygpu.engine.context import THREAD
from drygpu.engine.watch import watch
from drygpu.lines import count_as_ours
from drygpu.memory.allocator import reserved_bytes
from drygpu.memory.record import Allocation, Record, resized
from drygpu.patches import SharedSetting
from drygpu.rules.collectives import Exchange, kind_of
from drygpu.rules.rule import operator_flops

__all__ = [
    "Allocation",
    "Exchange",
    "Record",
    "SharedSetting",
    "count_as_ours",
    "is_simulating",
    "kind_of",
    "operator_flops",
    "real_seconds",
    "reserved_bytes",
    "resized",
    "watch",
]


def is_simulating() -> bool:
    """Whether this thread is inside the block of a simulated GPU."""
    return THREAD.simulation is not None
