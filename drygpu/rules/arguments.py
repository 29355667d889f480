"""Read the arguments of one call of an operator."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)


class Call(dict[str, Any]):
    """An operator's arguments by name; also its name, result, and tensor arguments in order."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any = None) -> None:
        super().__init__(
            zip((argument.name for argument in op._schema.arguments), args, strict=False)
        )
        self.update(kwargs)
        self.op = op
        self.args = args
        self.result = result
        self.name: str = op.name()
        self.is_backward = "backward" in self.name
        self.tensors = [argument for argument in args if isinstance(argument, Tensor)]

    def written(self) -> dict[str, Any]:
        """The arguments that it changes in place, by name."""
        return {x.name: self.get(x.name) for x in self.op._schema.arguments if x.is_write}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def with_each_tensor(change: Any, value: Any) -> Any:
    """An operator's arguments or result, changed. It is several times as fast as a pytree."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([with_each_tensor(change, item) for item in value])
    if type(value) is dict:
        return {name: with_each_tensor(change, item) for name, item in value.items()}
    return value


def distinct_bytes(values: Iterable[Any]) -> int:
    """A tensor that appears twice counts once, and so does an element that `expand` repeats."""
    total = 0
    for x in {id(x): x for x in tensors_in(values)}.values():
        if x.layout == torch.strided:
            sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
            total += math.prod(sizes) * x.itemsize
    return total


def gradients_wanted(inputs: int) -> list[bool]:
    """Whether autograd wants the gradient of each input of the operator now going backward.

    If a backward kernel is called by hand or by compiled code, all `inputs` gradients are wanted.
    """
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return [True] * inputs

    def wanted(parent: Any) -> bool:
        try:
            return parent is not None and torch._C._will_engine_execute_node(parent)
        except RuntimeError:  # raised for exactly the leaves that autograd.grad was asked about
            return True

    return [wanted(parent) for parent, _ in node.next_functions]
