"""The few values that the card does know, and what reading a tensor gives.

Integers, booleans and single numbers keep their values, if they come from the host or from
constants alone. So a padding mask, or a count of tokens, decides what it would on a real card.
Two rules add assumed values: every float is finite, and a model's choices are balanced.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lib.measure._card import placeholder
from lib.measure._card.placeholder import Placeholder
from lib.measure._card.tensors import (
    contents_of,
    fills_its_storage,
    tensors_in,
    view_of,
    with_each_tensor,
)

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

aten = torch.ops.aten
_MOST_ELEMENTS, _MOST_BYTES = 2**24, 2**28  # in one tensor, and in all of them
_COMPARISONS = {getattr(aten, x).Scalar: getattr(operator, x) for x in "lt le gt ge ne".split()}
_DECIDED_BY = {  # the value of one side that settles the result. So generation ends at its limit
    **dict.fromkeys([aten.bitwise_or.Tensor, aten.logical_or.default], True),
    **dict.fromkeys([aten.bitwise_and.Tensor, aten.logical_and.default], False),
}
_CHOICES = {aten.topk.default, aten.argmax.default, aten.max.dim}


def can_keep(shape: torch.Size, dtype: torch.dtype) -> bool:
    return shape.numel() <= (1 if dtype.is_floating_point or dtype.is_complex else _MOST_ELEMENTS)


def is_known(x: Tensor) -> bool:
    contents = contents_of(x)
    return x.is_cpu if contents is None else contents.values is not None


def is_assumed(x: Tensor) -> bool:
    contents = contents_of(x)
    return contents is not None and contents.assumed


def real(x: Tensor) -> Tensor:
    """A real tensor that shares the values of the known tensor `x`."""
    contents = contents_of(x)
    if contents is None or contents.values is None:
        return x
    with torch._C._DisableTorchDispatch():
        return view_of(contents.values, like=x)


class Values:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation
        self._kept: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._bytes = 0  # at least their sum
        self._generator = torch.Generator().manual_seed(0)

    def keep(self, x: Tensor, values: Tensor, assumed: bool = False) -> None:
        """Give `values` to the new tensor `x`, if there is room for them."""
        contents, nbytes = contents_of(x), x.untyped_storage().nbytes()
        if self._bytes + nbytes > _MOST_BYTES:
            self._bytes = sum(self._kept.values())
        if contents and can_keep(x.shape, x.dtype) and self._bytes + nbytes <= _MOST_BYTES:
            contents.values, contents.assumed = torch.UntypedStorage(nbytes, device="cpu"), assumed
            with torch._C._DisableTorchDispatch():
                real(x).copy_(values)
            if nbytes > 512:
                self._kept[contents.values] = nbytes
                self._bytes += nbytes

    def follow(
        self, op: Any, args: Any, kwargs: dict[str, Any], new: list[Tensor], written: list[Tensor]
    ) -> None:
        """Work out the values of what `op` has made or changed, or else forget them."""
        name, inputs = op._opname, tensors_in([args, *kwargs.values()])
        reads = [] if name.endswith("_like") or name.startswith("new_") else inputs
        worth_it = (new or written) and all(can_keep(x.shape, x.dtype) for x in new)
        if worth_it and all(map(is_known, reads)) and "empty" not in name:
            with suppress(NotImplementedError):  # a CPU lacks a few of CUDA's kernels
                results = tensors_in([self.run_for_real(op, args, kwargs)])
                assumed = any(map(is_assumed, reads))
                for x, values in zip(new, results[len(results) - len(new) :], strict=True):
                    self.keep(x, values, assumed)
                for contents in filter(None, map(contents_of, written)):
                    contents.assumed = assumed
                return
        for contents in filter(None, map(contents_of, written)):
            contents.values = None
        if op is aten.copy_.default and is_known(args[1]) and fills_its_storage(args[0]):
            self.keep(args[0], real(args[1]), is_assumed(args[1]))
        elif op is aten._is_all_true.default:  # torch.distributions checks its arguments so
            self.assume(new[0], True)
        elif op in _DECIDED_BY and (decided := self._decided(_DECIDED_BY[op], inputs)) is not None:
            self.keep(new[0], decided)
        elif op in _COMPARISONS and new[0].numel() == 1 and (result := contents_of(new[0])):
            result.guess = _COMPARISONS[op](placeholder.TESTS_AS, args[1])
        elif op in _CHOICES and self._simulation.modules.in_forward:
            self._balance(new[-1], args[0], _dim_of(op, args))

    def _decided(self, value: bool, sides: list[Tensor]) -> Tensor | None:
        with torch._C._DisableTorchDispatch():
            known = (real(x) for x in sides if is_known(x) and x.dtype == torch.bool)
            return next((x for x in known if x.eq(value).all()), None)

    def run_for_real(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def real_or_zeros(x: Tensor) -> Tensor:
            return real(x) if is_known(x) else torch.zeros((), dtype=x.dtype).expand(x.shape)

        with torch._C._DisableTorchDispatch():
            args, kwargs = with_each_tensor(real_or_zeros, (args, kwargs))
            kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
            if torch.Tag.nondeterministic_seeded not in op.tags:
                return op(*args, **kwargs)
            hosts = torch.get_rng_state()  # the card has random numbers of its own
            torch.set_rng_state(self._generator.get_state())
            try:
                return op(*args, **kwargs)
            finally:
                self._generator.set_state(torch.get_rng_state())
                torch.set_rng_state(hosts)

    def assume(self, x: Tensor, value: bool) -> None:
        with torch._C._DisableTorchDispatch():
            self.keep(x, torch.full((), value, device="cpu"), assumed=True)

    def _balance(self, indices: Tensor, scores: Tensor, dim: int | None) -> None:
        """Each row takes the next choices in turn, as a router that balances its experts does."""
        if dim is not None and indices.numel() and can_keep(indices.shape, indices.dtype):
            with torch._C._DisableTorchDispatch():
                turns = torch.arange(indices.numel()) % scores.shape[dim]
                if indices.ndim < scores.ndim:
                    return self.keep(indices, turns.view(indices.shape), assumed=True)
                shape = list(indices.shape)
                shape.append(shape.pop(dim))
                self.keep(indices, turns.view(shape).movedim(-1, dim), assumed=True)

    def rely_on(self, tensors: Sequence[Tensor]) -> None:
        """Their values are about to decide a shape."""
        if not all(map(is_known, tensors)):
            raise placeholder.needs_values()
        self._simulation.effects += 1
        if any(is_assumed(x) for x in tensors):
            self._simulation.note(
                "Routing is taken to be balanced: each expert gets as many tokens."
            )

    def readable(self, x: Tensor) -> Tensor | None:
        """Its values, or None. Assumed numbers may steer a model, but are never shown."""
        if is_known(x) and (x.dtype == torch.bool or not is_assumed(x)):
            return real(x)
        if is_known(x) and self._simulation.modules.in_forward:
            self.rely_on([x])
            return real(x)
        self._simulation.placeholders += 1
        return None

    def item(self, x: Tensor) -> Any:
        if x.numel() != 1:
            raise RuntimeError(f"a Tensor with {x.numel()} elements cannot be converted to Scalar")
        return self.tolist(x, shape=())

    def tolist(self, x: Tensor, shape: Sequence[int] | None = None) -> Any:
        shape = x.shape if shape is None else shape
        if (values := self.readable(x)) is not None:
            with torch._C._DisableTorchDispatch():
                return values.reshape(shape).tolist()
        if shape and not x.is_floating_point() and self._simulation.modules.in_forward:
            raise placeholder.needs_values()
        unknown = Placeholder(x.dtype != torch.bool or getattr(contents_of(x), "guess", False))
        return np.array(unknown, dtype=object).repeat(x.numel()).reshape(shape).tolist()

    def numpy(self, x: Tensor) -> Any:
        """Unknown integers become floats, since only a float can be NaN. An image is black."""
        if (values := self.readable(x)) is not None:
            with torch._C._DisableTorchDispatch():
                return values.numpy().copy()
        if self._simulation.modules.in_forward:
            raise placeholder.needs_values()
        self._simulation.files.frozen = True  # since NumPy could save it
        if x.dtype == torch.uint8:
            return np.zeros(x.shape, np.uint8)
        return placeholder.array(x.shape)


def _dim_of(op: Any, args: Any) -> int | None:
    position, default = (2, -1) if op is aten.topk.default else (1, None)
    return args[position] if len(args) > position else default
