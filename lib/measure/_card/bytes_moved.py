"""The fewest bytes that an operator must read and write: each input once, and each output once."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MOVE_NOTHING = {
    *"empty empty_like empty_strided new_empty new_empty_strided".split(),
    *"_unsafe_view set_ resize_".split(),
}
_IGNORE_THE_FIRST_INPUT = {  # they overwrite it, use only its shape, or read one value in a row
    *"copy_ fill_ zero_ normal_ uniform_ bernoulli_ _foreach_zero_ _foreach_copy_".split(),
    *"zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full".split(),
    "nll_loss_forward",
}
_READ_WHAT_THEY_RETURN = {"embedding", "index", "index_select", "gather"}
_WRITE_WHAT_THEY_ARE_GIVEN = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}


def bytes_moved(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if not isinstance(op, torch._ops.OpOverload):
        return _nbytes([args, result])
    name, inputs = op._opname, [*args, *kwargs.values()]
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _MOVE_NOTHING:
        return 0
    if name in _WRITE_WHAT_THEY_ARE_GIVEN:
        return _nbytes(inputs[1:])
    written = _nbytes([result, *_changed_in_place(op, args)])
    if not written and name in ("mm", "addmm", "bmm"):  # such as of an expert that got no token
        return 0
    if name in _READ_WHAT_THEY_RETURN:
        return min(_nbytes(inputs[:1]), written) + _nbytes(inputs[1:]) + written
    if name == "nll_loss_backward":  # it uses only the shape of the log-probabilities
        return written
    return _nbytes(inputs[1:] if name in _IGNORE_THE_FIRST_INPUT else inputs) + written


def _changed_in_place(op: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    for argument, value in zip(op._schema.arguments, args, strict=False):
        # A fused optimizer may write its gradients, but does so only to undo loss scaling.
        if argument.is_write and argument.name != "grads":
            yield value


def _nbytes(values: Iterable[Any]) -> int:
    """A tensor that appears twice counts once, and so does an element that `expand` repeats."""
    total = 0
    for x in {id(x): x for x in _tensors(values)}.values():
        if x.layout == torch.strided:
            sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
            total += math.prod(sizes) * x.itemsize
    return total


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
