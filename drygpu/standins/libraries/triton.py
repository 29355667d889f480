"""A Triton kernel's launch is recorded and does nothing. Its wrapper allocates through torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from drygpu.bypass import undisguised
from drygpu.engine.simulation import Simulation, replaces
from drygpu.engine.tensors import CUDA, contents_of
from drygpu.patches import attribute
from drygpu.rules.arguments import distinct_bytes, tensors_in
from drygpu.trace import Work

_DRIVER = "triton.runtime.driver"


@replaces("triton.runtime.jit:JITFunction", "run")
def _launch(simulation: Simulation, _: object, kernel: Any, *args: Any, **kwargs: Any) -> None:
    """We cannot tell which tensors it writes, so none of them keeps its values."""
    tensors = tensors_in([args, *kwargs.values()])
    name = f"triton::{kernel.__name__}"
    if kwargs["warmup"]:
        return
    with undisguised(), simulation.recorder.record.lock:
        for contents in filter(None, map(contents_of, tensors)):
            contents.values = None
        work = Work("compiled", (max((x.numel() for x in tensors), default=0),))
        simulation.recorder.add_kernel(name, distinct_bytes(tensors), work)
    if "dot" in kernel.fn.__code__.co_names:
        simulation.recorder.uncounted.add(name)


@replaces("triton.runtime.autotuner:Autotuner", "run")
def _untuned(_: object, original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with attribute(tuner, "configs", tuner.configs[:1]):
        return original(tuner, *args, **kwargs)


@replaces(_DRIVER, "_create_driver")
def _driver(simulation: Simulation, original: Any) -> Any:
    """Kernels' wrappers ask it about the card."""
    if not (card := simulation.card):
        return original()
    target = SimpleNamespace(
        backend="cuda", arch=10 * card.generation[0] + card.generation[1], warp_size=32
    )
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=int,
        get_active_torch_device=lambda: CUDA,
    )


@contextmanager
def in_the_block(_: object) -> Iterator[None]:
    """Triton keeps its driver, and must look for a real one afterwards."""
    try:
        yield
    finally:
        kept = getattr(getattr(sys.modules.get(_DRIVER), "driver", None), "__dict__", {})
        kept |= {name: None for name, driver in kept.items() if type(driver) is SimpleNamespace}
