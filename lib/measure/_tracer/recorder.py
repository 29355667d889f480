"""Write a trace into a Record, with each tensor's module, and make a Report from it."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lib._report import Report, TracedOperator, TracedTensor
from lib.kinds import GRADIENTS, KINDS, OPTIMIZER_STATE, PARAMETERS
from lib.measure._allocator import reserved_bytes
from lib.measure._memory import Memory, record_allocations
from lib.measure._operators import operator_flops
from lib.measure._record import Operator, Record
from lib.measure._tracer.bytes_moved import bytes_moved
from lib.measure._tracer.modules import ModuleNames


class Recorder:
    def __init__(self, model: nn.Module) -> None:
        self.record, self.modules, self._model = Record(), ModuleNames(model), model
        self.calls = 0  # how often each operator now running would run in a step. 0: not recorded
        self._operators: list[TracedOperator] = []

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.modules.now() if self.calls or not getattr(op, "is_view", False) else ""
        result = record_allocations(self.record, op, args, kwargs, module)
        if self.calls:
            flops = operator_flops(op, args, kwargs, result)
            moved = bytes_moved(op, args, kwargs, result)
            dtype = _narrowest_float(args) if flops else None
            self.record.add_operator(Operator(op.name(), flops, module, moved, dtype))
        return result

    def end_phase(self, phase: str, kind: str) -> None:
        """What the phase has left alive is of this `kind`."""
        self.record.label(kind, phase)
        for name, flops, module, moved, dtype in self.record.operators[len(self._operators) :]:
            counts = self.calls * (flops or 0), self.calls * moved
            self._operators.append(TracedOperator(name, module, *counts, dtype, phase, self.calls))

    def describe_state(self, optimizer: Optimizer) -> None:
        """Give each weight, gradient and moment to its parameter's module, whatever made it."""
        for name, module in self._model.named_modules():
            for tensor in vars(module).values():
                self._describe(tensor, name, None)
            for buffer in module.buffers(recurse=False):
                self._describe(buffer, name, PARAMETERS)
        for p in self._model.parameters():
            name = self.modules.of_parameter.get(id(p), "")
            self._describe(p, name, PARAMETERS)
            self._describe(p.grad, name, GRADIENTS)
            for tensor in tree_leaves(optimizer.state.get(p)):
                self._describe(tensor, name, OPTIMIZER_STATE)

    def _describe(self, tensor: object, module: str, kind: str | None) -> None:
        if isinstance(tensor, Tensor) and not tensor.is_sparse:
            self.record.describe(tensor, module, kind)

    def report(self, kernels: str, needs_flash_attention: bool) -> Report:
        memory, requests = Memory(self.record), tuple(self.record.requests())
        tensors = [
            TracedTensor(each.module, each.shape, each.dtype, each.kind, nbytes, each.operator)
            for each, nbytes in self.record.alive_at_peak().items()
        ]
        return Report(
            parameters=sum(p.numel() for p in self._model.parameters()),
            flops=sum(each.flops for each in self._operators),
            peak_bytes=memory.peak,
            at_peak=dict.fromkeys(KINDS, 0) | memory.at_peak,
            timeline=memory.timeline,
            phases=memory.phases,
            kernels=kernels,
            tensors=tuple(sorted(tensors, key=lambda each: -each.nbytes)),
            operators=tuple(self._operators),
            requests=requests,
            reserved_bytes=reserved_bytes(requests) if kernels == "cuda" else None,
            needs_flash_attention=needs_flash_attention,
            uncounted=self.record.uncounted,
        )


def _narrowest_float(args: tuple[Any, ...]) -> Any:
    """An operator's matrices are its narrowest floats. Scales and statistics may be wider."""
    floats = [x.dtype for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_floating_point()]
    return min(floats, key=lambda dtype: dtype.itemsize, default=None)
