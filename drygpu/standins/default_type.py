"""`torch.set_default_tensor_type("torch.cuda.FloatTensor")`, with which older scripts start."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drygpu.engine.simulation import Simulation, current, replaces


@dataclass
class _DefaultType:
    is_cudas: bool = False
    undo: ExitStack = field(default_factory=ExitStack)  # of our change to `Tensor.__new__`


@replaces("torch", "set_default_tensor_type")
def _set(simulation: Simulation, original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    default = simulation.state(_DefaultType)
    default.undo.close()
    default.is_cudas = ".cuda." in name
    torch.set_default_device("cuda" if default.is_cudas else None)
    original(name.replace(".cuda.", "."))
    if default.is_cudas:
        default.undo.enter_context(_constructing_on_the_card())


@contextmanager
def _constructing_on_the_card() -> Iterator[None]:
    """`torch.Tensor([1, 2])` follows the default type, but not the default device."""

    def new(kind: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        made = torch._C.TensorBase.__new__(kind, *args, **kwargs)
        return made.cuda() if kind is Tensor and current() else made

    Tensor.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del Tensor.__new__


@contextmanager
def in_the_block(simulation: Simulation) -> Iterator[None]:
    default = simulation.state(_DefaultType)
    with default.undo:
        if default.is_cudas:
            default.undo.enter_context(_constructing_on_the_card())
        yield
