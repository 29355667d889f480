"""Which module an operator belongs to. Backward work belongs to the module of its forward work."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lib.kinds import KV_CACHE, PARAMETERS
from lib.measure._card.caches import cached_tensors
from lib.measure._card.replacements import replaces

if TYPE_CHECKING:
    from lib.measure._card.repeats import Repeats
    from lib.measure._card.simulation import Simulation


def next_node() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


class Modules:
    """Autograd numbers its nodes in order, so we note the number at each change of module.

    torch's ModuleTracker would not serve: its hooks on tensors keep them alive, which moves the
    peak, and they break `autograd.grad` on a leaf.
    """

    def __init__(self, simulation: "Simulation") -> None:
        self._simulation, self._stack = simulation, list[str]()
        self._first_nodes, self._names = [0], [""]
        self.names = WeakIdKeyDictionary()  # of each module, within its model
        self.of_parameter = WeakIdKeyDictionary()  # the name of its module
        self._moved, self._called = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._stand_ins = WeakIdKeyDictionary()  # for parameters whose data cannot be replaced
        self.repeats: Repeats | None = None

    @property
    def in_forward(self) -> bool:
        return bool(self._stack)

    def adopt(self, model: nn.Module, again: bool = False) -> None:
        """Name the parts of a model that is not known to be part of another."""
        if model in self.names and not again:
            return
        prefix = self.names.get(model, "")
        with torch._C.DisableTorchFunction():
            for name, module in reversed(
                list(model.named_modules(prefix=prefix))
            ):  # so the first name wins
                self.names[module] = name
                self.of_parameter.update(dict.fromkeys(module.parameters(recurse=False), name))
                self._simulation.recorder.describe_module(module, name)

    def move_to_the_card(self, model: nn.Module) -> None:
        """As `model.to` would, but with the tensors in its other attributes too."""
        simulation = self._simulation

        def move(x: Tensor) -> Tensor:
            if simulation.owns(x):
                return x
            twin = simulation.host.twin(x, PARAMETERS, whole=True)
            if not isinstance(x, nn.Parameter):
                return twin
            with torch._C.DisableTorchFunction():
                if not torch._has_compatible_shallow_copy_type(x, twin):  # such as one on meta
                    return self._stand_ins.setdefault(x, nn.Parameter(twin, x.requires_grad))
                simulation.originals.set_aside(x)
                x.grad, x.data = None, twin
            return x

        for module in model.modules():
            simulation.originals.set_aside(module)
            self._moved[module] = True
            for name, value in vars(module).items():
                if isinstance(value, Tensor | dict | list | tuple) and len(tree_tensors(value)):
                    vars(module)[name] = tree_map_only(Tensor, move, value)
            simulation.recorder.describe_module(module, self.names.get(module, ""))
        simulation.host.forget_twins(PARAMETERS)  # or a weight that the step replaces would live on

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        simulation = self._simulation
        simulation.originals.set_aside(module)
        if simulation.one_device and module not in self._moved:  # such as a teacher
            self.move_to_the_card(module)
        if not self._stack and not simulation.recorder.in_backward and module not in self._called:
            self._called[module] = True
            self.adopt(module, again=True)  # sharding has replaced its parameters
        if self._stack or simulation.recorder.in_backward:
            name = self.names.get(module, self._stack[-1] if self._stack else "")
            return self._within(name, run, module, *args, **kwargs)
        simulation.recorder.begin("forward")

        def forward() -> Any:
            return self._within(self.names[module], run, module, *args, **kwargs)

        return self.repeats.call(module, args, kwargs, forward) if self.repeats else forward()

    def as_a_forward_pass(self, run: Callable[..., Any], *args: Any) -> Any:
        return self._within("", run, *args)

    def _within(self, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._stack.append(name)
        self._note_change()
        try:
            output = run(*args, **kwargs)
            if len(self._stack) <= 1 + self._simulation.for_account and not torch.is_grad_enabled():
                for x in cached_tensors({"": [args, output], **kwargs}):
                    self._simulation.recorder.describe(x, None, KV_CACHE)
            return output
        finally:
            self._stack.pop()
            self._note_change()

    def _note_change(self) -> None:
        if (node := next_node()) != self._first_nodes[-1]:
            self._first_nodes.append(node)
            self._names.append("")
        self._names[-1] = self._stack[-1] if self._stack else ""

    def now(self) -> str:
        if (node := torch._C._current_autograd_node()) and self.repeats:
            self.repeats.at_node(node._sequence_nr())
        if self._stack:  # a forward pass, or its recomputation
            return self._stack[-1]
        if node is None:
            return ""
        if hasattr(node, "variable"):  # it adds to a parameter's gradient
            return self.of_parameter.setdefault(node.variable, "")
        return self._names[bisect_right(self._first_nodes, node._sequence_nr()) - 1]


def tree_tensors(value: Any) -> list[Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(value) if isinstance(x, Tensor)]


@replaces(nn.Module, "__call__")
def _call(
    simulation: "Simulation", original: Any, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return original(module, *args, **kwargs)
    return simulation.modules.call(module, original, args, kwargs)


@replaces(nn.Module, "_apply")
def _apply(
    simulation: "Simulation", original: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """It is behind `to`, `cuda` and `half`."""
    simulation.originals.set_aside(module)
    simulation.modules.adopt(module)
    result = original(module, *args, **kwargs)
    simulation.recorder.describe_module(module, simulation.modules.names[module])
    return result


@replaces(torch.utils, "swap_tensors")
def _swap(simulation: "Simulation", original: Any, t1: Tensor, t2: Tensor) -> None:
    """It refuses a tensor that we hold a weak reference to."""
    name = simulation.modules.of_parameter.pop(t1, None)
    original(t1, t2)
    if name is not None:
        simulation.modules.of_parameter[t1] = name
