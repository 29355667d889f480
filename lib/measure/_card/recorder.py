"""Note each allocation and operator on the card, tell the phases and steps apart, and report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lib._report import Collective, Report, TracedOperator, TracedTensor, dtype_name
from lib.kinds import (
    ACTIVATIONS,
    GATHERED,
    GRADIENTS,
    KINDS,
    KV_CACHE,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
)
from lib.measure._allocator import reserved_bytes
from lib.measure._card import lines
from lib.measure._card.caches import names_a_cache
from lib.measure._card.modules import tree_tensors
from lib.measure._card.replacements import THREAD
from lib.measure._card.scratch import add_scratch
from lib.measure._card.tensors import (
    Contents,
    Layout,
    is_on_card,
    local,
    tensors_in,
    without_values,
)
from lib.measure._memory import Memory
from lib.measure._operators import operator_flops
from lib.measure._record import Allocation, Record, resized

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

_USES_CUBLAS = {
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
    "_addmm_activation",
}


class Recorder:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation, memory = simulation, simulation.memory
        self.record = Record(memory.request if memory else None)
        self.phase, self.in_backward = "build", 0
        self.calls = 1  # how often each operator now running would run in a step
        self.operators: list[TracedOperator] = []  # of the step so far
        self._last_step: list[TracedOperator] = []
        self._uncounted: set[str] = set()
        self._parameters = 0
        self.backward_passes = 0
        # A step ends at the first forward pass after the first optimizer has stepped.
        self.steps: Counter[int] = Counter()  # by the optimizer's id
        self._step_is_over, self.held_after_steps = False, list[int]()
        self.optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self.has_an_optimizer = False  # or ever had
        self.after_an_update: Callable[[], None] = lambda: None
        self._before_training: int | None = None  # the number of operators, such as an evaluation's

    def add_view(self, op: Any) -> None:
        module = self._simulation.modules.now()
        self.operators.append(_operator(op.name(), module, 0, 0, None, self.phase, self.calls))

    def add(
        self, op: Any, args: Any, kwargs: Any, result: Any, new: list[Tensor], moved: int
    ) -> Any:
        """Note an operator that has made the `new` tensors. It returns the operator's result."""
        simulation, name, calls = self._simulation, op.name(), self.calls
        if self.phase != "forward" or self._before_training is None:
            self._look_for_a_forward_pass(args)
        module = simulation.modules.now()
        for x in new:
            self.allocate(x, name, module)
        if (flops := operator_flops(op, args, kwargs, result)) is None:
            self._uncounted.add(name)
        dtype = self._dtype_of(op, args) if flops else None
        counts = calls * (flops or 0), calls * moved
        when = self.phase, calls, None, bool(flops) and _is_causal(op, args, kwargs)
        self.operators.append(_operator(name, module, *counts, dtype, *when))
        if flops and simulation.memory:
            if op._opname in _USES_CUBLAS:
                simulation.memory.use_cublas(self.in_backward > 0)
            if op._opname == "convolution":
                simulation.note("cuDNN's workspace for convolutions is not counted.")
        return add_scratch(self.empty, simulation.card is not None, op, args, result)

    def add_kernel(self, name: str, moved: int) -> None:
        """Note a fused kernel, whose arithmetic is elementwise."""
        module, calls = self._simulation.modules.now(), self.calls
        self.operators.append(_operator(name, module, 0, calls * moved, None, self.phase, calls))

    def add_collective(self, name: str, collective: Collective) -> None:
        module = self._simulation.modules.now()
        self.operators.append(_operator(name, module, 0, 0, None, self.phase, 1, collective))

    def resize(self, storage: Any) -> None:
        if hasattr(storage, "contents") and storage.contents.on_card:
            self.record.add_storage(storage, resized(storage.size()), storage.size())

    def allocate(self, x: Tensor, operator: str, module: str = "", kind: str | None = None) -> None:
        if (storage := x.untyped_storage()).nbytes():
            line = "" if self._simulation.for_account else lines.short_line()
            allocation = Allocation(tuple(x.shape), x.dtype, operator, module, line)
            self.record.add_storage(storage, allocation, storage.nbytes())
            if kind:
                self.record.describe(x, module, kind)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch._C._DisableTorchDispatch():
            layout = Layout.of(torch.empty(shape, dtype=dtype, device="meta"))
        x = without_values(layout, Contents(self._simulation.token, on_card=True))
        self.allocate(x, "aten::empty.memory_format", self._simulation.modules.now())
        return x

    def _dtype_of(self, op: Any, args: Any) -> torch.dtype | str | None:
        """An operator's matrices are its narrowest floats. Scales and statistics may be wider."""
        floats = [x.dtype for x in tensors_in(args) if x.is_floating_point()]
        dtype, card = (
            min(floats, key=lambda each: each.itemsize, default=None),
            self._simulation.card,
        )
        if card is None or self._simulation.for_account:
            return dtype
        if dtype in (torch.float16, torch.bfloat16) and not getattr(card, dtype_name(dtype)):
            return torch.float32  # it is emulated
        kernels = torch.backends.cudnn.conv if "conv" in op._opname else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        in_tf32 = dtype == torch.float32 and card.tf32 and kernels.fp32_precision == "tf32"
        return "tf32" if in_tf32 else dtype

    def _look_for_a_forward_pass(self, args: Any) -> None:
        if self.in_backward or not torch.is_grad_enabled():
            return
        if any(x.requires_grad for x in tensors_in(args)):
            self.begin("forward")
            if self._before_training is None:
                self._before_training = len(self.operators)

    def begin(self, phase: str) -> None:
        if phase == self.phase or self.in_backward:
            return
        if self.phase == "build":
            self._describe_parameters()
        self.record.label(ACTIVATIONS if phase == "backward" else TEMPORARIES, self.phase)
        if phase == "forward" and self._step_is_over:
            self._last_step, self.operators, self._step_is_over = self.operators, [], False
        self.phase = phase

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.begin("backward")
        self.in_backward += 1
        try:
            yield
        finally:
            self.in_backward -= 1
        if not self.in_backward:
            self.backward_passes += 1
            if repeats := self._simulation.modules.repeats:
                repeats.backward_has_ended()
            self._describe_parameters()
            self.after_an_update()  # an optimizer may have stepped in a hook

    def before_step(self, optimizer: Optimizer) -> None:
        self.begin("update")
        with torch._C.DisableTorchFunction():
            if any(is_on_card(p) for group in optimizer.param_groups for p in group["params"]):
                self._simulation.originals.set_aside(optimizer)
        self._describe_state(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._describe_state(optimizer)
        if not self.steps:
            del self.operators[: self._before_training or 0]
        self.steps[id(optimizer)] += 1
        if repeats := self._simulation.modules.repeats:
            repeats.optimizer_has_stepped()
        if id(optimizer) == next(iter(self.steps)):
            self._step_is_over = True
            self.held_after_steps.append(self.record.held)
        if not self.in_backward:
            self.after_an_update()

    def describe_module(self, module: torch.nn.Module, name: str) -> None:
        """Give its own tensors to `module`, whatever made them."""
        for key, x in (module._parameters | module._buffers).items():
            if self._kind_of(x) != GATHERED:
                self.describe(x, name, KV_CACHE if names_a_cache(key) else PARAMETERS)
        for key, value in vars(module).items():
            for x in tensors_in([value]):
                self.describe(x, name, KV_CACHE if names_a_cache(key) else None)

    def _kind_of(self, x: Tensor | None) -> str | None:
        with torch._C.DisableTorchFunction():
            made = self.record.allocation_of(local(x)) if is_on_card(x) else None
        return made.kind if made else None

    def _describe_parameters(self) -> None:
        parameters = 0
        with torch._C.DisableTorchFunction():
            for p, name in list(self._simulation.modules.of_parameter.items()):
                made = is_on_card(p) and self.record.allocation_of(local(p))
                if made and made.kind != GATHERED:
                    parameters += p.numel()
                    self.describe(p, name, PARAMETERS)
                    self.describe(p.grad if p.is_leaf else None, name, GRADIENTS)
                elif local(p) is not p and not (is_on_card(p) or local(p).is_meta):
                    parameters += p.numel()  # FSDP2 has offloaded its shard to the host
        self._parameters = max(self._parameters, parameters)

    def _describe_state(self, optimizer: Optimizer) -> None:
        of_parameter = self._simulation.modules.of_parameter
        with torch._C.DisableTorchFunction():
            for p in (p for group in optimizer.param_groups for p in group["params"]):
                self.describe(p, name := of_parameter.setdefault(p, ""), PARAMETERS)
                for x in tree_tensors(optimizer.state.get(p)):
                    self.describe(x, name, OPTIMIZER_STATE)

    def describe(self, x: Tensor | None, module: str | None, kind: str | None) -> None:
        if x is not None and is_on_card(x):
            with torch._C.DisableTorchFunction():
                self.record.describe(local(x), module, kind)

    def report(self) -> Report:
        self._describe_parameters()
        simulation, memory = self._simulation, Memory(self.record)
        requests = tuple(self.record.requests())
        operators = self._last_step if self.steps and not self._step_is_over else self.operators
        tensors = [
            TracedTensor(x.module, x.shape, x.dtype, x.kind, nbytes, x.operator, x.line)
            for x, nbytes in self.record.alive_at_peak().items()
        ]
        reserved: int | None
        if simulation.memory:
            reserved = simulation.memory.reserved_with_room()
        else:
            reserved = reserved_bytes(requests) if simulation.card else None
        return Report(
            parameters=self._parameters,
            flops=sum(each.flops for each in operators),
            peak_bytes=memory.peak,
            at_peak=dict.fromkeys(KINDS, 0) | memory.at_peak,
            timeline=memory.timeline,
            phases=[*memory.phases, (self.phase, len(requests))],
            kernels="cuda" if simulation.card else "cpu",
            tensors=tuple(sorted(tensors, key=lambda each: -each.nbytes)),
            operators=tuple(operators),
            requests=requests,
            reserved_bytes=reserved,
            needs_flash_attention=False,
            uncounted=tuple(sorted(self._uncounted)),
            steps=next(iter(self.steps.values()), 0),
        )


_operator = cache(TracedOperator)  # a loop repeats a few, so keep each once


def _is_causal(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    named = zip((each.name for each in op._schema.arguments), args, strict=False)
    return bool((dict(named) | kwargs).get("is_causal"))


def _tell_the_recorder(method: Any, optimizer: Optimizer, *_: object) -> None:
    if THREAD.simulation and not torch.compiler.is_dynamo_compiling():
        method(THREAD.simulation.recorder, optimizer)


@contextmanager
def registered() -> Iterator[None]:
    with (
        register_optimizer_step_pre_hook(partial(_tell_the_recorder, Recorder.before_step)),
        register_optimizer_step_post_hook(partial(_tell_the_recorder, Recorder.after_step)),
    ):
        yield
