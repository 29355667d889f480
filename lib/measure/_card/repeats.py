"""Skip a call of a model that only repeats the last ones, as in accumulation or an evaluation.

Such a call cannot raise the peak, if it starts from the same memory and the model is as it was.
Its operators are copied from the last real call, and its outputs are made anew, in blocks where a
real call put them, so that the allocator is no more fragmented than it would have been.
"""

import io
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_flatten

from lib._report import TracedOperator
from lib.measure._card import lines, values
from lib.measure._card.modules import next_node
from lib.measure._card.tensors import CARD, Layout, contents_of, is_on_card

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

# Bytes by which memory may have grown since the last call, and since the last real one.
_STEADY, _DRIFT = 2**12, 2**18
_PLAIN = int, float, str, type(None)
WORTH_SKIPPING = 5000  # operators. Until then, every call is run


@dataclass
class _Call:
    held: int  # bytes, at its start
    gradients: int  # how many there were then
    forward: list[TracedOperator]
    backward: list[TracedOperator] | None = None
    output: bytes = b""  # pickled without its tensors, which are these
    tensors: list[tuple[Layout, bool]] = field(default_factory=list)
    blocks: list[Any] = field(default_factory=list)  # theirs, and those of the call before
    is_typical: bool = False  # whether it ran the same operators as the one before
    is_steady: bool = False  # whether the next one started from the same memory
    next_node: int = 0  # the number of autograd's first node after it
    backward_start: int | None = None


class Repeats:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation
        self._calls: dict[Any, _Call] = {}
        self._run = 0  # operators, in the calls that were not skipped
        self._held: dict[Any, int] = {}
        self._awaiting_backward: list[tuple[_Call, nn.Module]] = []

    def forget(self) -> None:
        self._calls.clear()

    def optimizer_has_stepped(self) -> None:
        self._held.clear()

    def call(self, module: nn.Module, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        simulation, recorder = self._simulation, self._simulation.recorder
        if (key := _key(module, args, kwargs)) is None:
            return forward()
        held, last = recorder.record.held, self._calls.get(key)
        gradients = _gradients(module)
        if last and last.gradients == gradients and abs(held - last.held) <= _DRIFT:
            last.is_steady |= abs(held - self._held.get(key, math.inf)) <= _STEADY
            is_whole = last.backward is not None or not any(trained for _, trained in last.tensors)
            if last.is_typical and last.is_steady and is_whole and self._run >= WORTH_SKIPPING:
                self._held[key] = held
                return self._skip(last)
        start, effects = len(recorder.operators), simulation.effects + simulation.placeholders
        self._held[key], output = held, forward()
        call = self._calls[key] = _Call(held, gradients, recorder.operators[start:])
        self._run += len(call.forward)
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            self._note_the_output(call, module, output)
            call.blocks += last.blocks[: len(call.blocks)] if last else []
            is_alike = last is not None and last.forward == call.forward
            has_effects = effects != simulation.effects + simulation.placeholders
            call.is_typical = is_alike and not has_effects and key == _key(module, args, kwargs)
        return output

    def _note_the_output(self, call: _Call, module: nn.Module, output: Any) -> None:
        found, call.next_node = list[Tensor](), next_node()

        class Pickler(pickle.Pickler):
            def persistent_id(self, x: Any) -> int | None:
                if not is_on_card(x):
                    return None
                if not contents_of(x):
                    raise TypeError("a DTensor cannot be made anew from its layout")
                if not any(x is each for each in found):
                    found.append(x)
                return [id(each) for each in found].index(id(x))

        try:
            Pickler(file := io.BytesIO()).dump(output)
            call.output = file.getvalue()
            call.tensors = [(Layout.of(x), x.requires_grad) for x in found]
            if memory := self._simulation.memory:
                made = map(self._simulation.recorder.record.allocation_of, found)
                call.blocks = [memory.in_use[each] for each in made if each in memory.in_use]
            if any(x.grad_fn for x in found):
                self._awaiting_backward.append((call, module))
        finally:
            found.clear()  # the class holds it until the next garbage collection

    def at_node(self, number: int) -> None:
        """An operator of the backward pass is about to be noted, for this node of autograd's."""
        for call, _ in self._awaiting_backward[-1:]:
            if call.backward_start is None and number < call.next_node:
                call.backward_start = len(self._simulation.recorder.operators)

    def backward_has_ended(self) -> None:
        """A pass that makes new gradients must be run. So must one that two calls shared."""
        calls, self._awaiting_backward = self._awaiting_backward, []
        for call, module in calls if len(calls) == 1 else []:
            if call.backward_start and call.gradients == _gradients(module):
                call.backward = self._simulation.recorder.operators[call.backward_start :]

    def _skip(self, call: _Call) -> Any:
        recorder = self._simulation.recorder
        self._simulation.note("Calls of the model that repeat earlier ones were counted, not run.")
        start, trained = len(recorder.operators), torch.zeros((), device="cpu", requires_grad=True)
        memory: Any = self._simulation.memory
        memory.preferred = call.blocks
        tensors, memory.preferred = list(_Skipped.apply(trained, call, recorder)), []
        recorder.operators[start:] = call.forward

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                return tensors[number]

        try:
            return Unpickler(io.BytesIO(call.output)).load()
        finally:
            tensors.clear()


class _Skipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, call: _Call, recorder: Any) -> tuple[Tensor, ...]:
        ctx.call, ctx.recorder = call, recorder
        ctx.set_materialize_grads(False)
        made = [
            torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device=CARD)
            for x, _ in call.tensors
        ]
        ctx.mark_non_differentiable(
            *(x for x, (_, trained) in zip(made, call.tensors, strict=True) if not trained)
        )
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        ctx.recorder.operators += ctx.call.backward
        return None, None, None


def _gradients(module: nn.Module) -> int:
    with torch._C.DisableTorchFunction():
        return sum(p.grad is not None for p in module.parameters())


def _state_of(model: nn.Module) -> int | None:
    """A hash of its attributes, or None if it has a hook of the reader's, which must be called."""
    parts: list[Any] = []
    for module in model.modules():
        parts += _switches_of_fsdp(module)
        for name, value in vars(module).items():
            if isinstance(value, _PLAIN):
                parts.append(value)
            elif name.endswith(("ward_hooks", "ward_pre_hooks")):
                if value and any(map(lines.is_the_readers, value.values())):
                    return None
            elif name == "_buffers":
                parts += map(id, value.values())
            else:
                parts += id(value), isinstance(value, list | dict) and len(value)
    return hash(tuple(parts))


def _switches_of_fsdp(module: Any) -> list[bool]:
    """Such as the one that `set_requires_gradient_sync` sets."""
    if not isinstance(module, FSDPModule):
        return []
    state: Any = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [
        x for each in (state._state_ctx, *groups) for x in vars(each).values() if type(x) is bool
    ]


def _key(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What makes two calls alike, or None if they might differ in a way that we cannot see."""
    if (state := _state_of(module)) is None:
        return None
    leaves, structure = tree_flatten((args, kwargs))
    parts: list[Any] = [id(module), state, str(structure), torch.is_grad_enabled()]
    parts += [torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda")]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for x in leaves:
            if (
                contents_of(x) and is_on_card(x) and not x.requires_grad
            ):  # a full mask takes another path
                parts += [Layout.of(x), values.is_known(x) and bool(values.real(x).all())]
            elif isinstance(x, _PLAIN):
                parts.append(x)
            else:
                return None
    return tuple(parts)
