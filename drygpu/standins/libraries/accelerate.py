"""accelerate keeps the device that it first found, so it gets another state inside the block."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from drygpu.engine.simulation import Simulation


@dataclass
class _Inside:
    states: dict[str, dict[str, Any]] = field(default_factory=dict)


def _swap(states: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Give accelerate these `states`, and return those that it had."""
    before = {}
    for name in ("PartialState", "AcceleratorState"):
        holder = getattr(sys.modules.get("accelerate.state"), name, None)
        shared = getattr(holder, "_shared_state", {})
        before[name] = dict(shared)
        shared.clear()
        shared.update(states.get(name, {}))
    return before


@contextmanager
def in_the_block(simulation: Simulation) -> Iterator[None]:
    inside = simulation.state(_Inside)
    outside = _swap(inside.states)
    try:
        yield
    finally:
        inside.states = _swap(outside)
