"""Which module an operator belongs to. Backward work belongs to the module of its forward work."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn


class ModuleNames:
    """Autograd numbers its nodes in order, so we note the number at each change of module.

    torch's ModuleTracker would not serve: its hooks on tensors keep them alive, which moves the
    peak, and they break `autograd.grad` on a leaf.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._stack = model, [""]
        self._first_nodes, self._names = [0], [""]
        self.of_parameter: dict[int, str] = {}  # by the parameter's id

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                for parameter in module.parameters(recurse=False):
                    self.of_parameter.setdefault(id(parameter), name)
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def now(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None or len(self._stack) > 1:  # a forward pass, or its recomputation
            return self._stack[-1]
        if hasattr(node, "variable"):  # it adds to a parameter's gradient
            return self.of_parameter.get(id(node.variable), "")
        return self._names[bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def _enter(self, name: str, *_: object) -> None:
        self._stack.append(name)
        self._note_change()

    def _leave(self, *_: object) -> None:
        self._stack.pop()
        self._note_change()

    def _note_change(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]
        self._names.append(self._stack[-1])
