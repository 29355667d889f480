"""Run the reader's `make_model` or `make_batch` without allocating anything large."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")
_ASSIGN_DATA = vars(torch._C.TensorBase)["data"].__set__


@contextmanager
def large_tensors_on_meta(limit: int) -> Iterator[Collection[torch.UntypedStorage]]:
    """Yields the storages that are made in the block, for as long as each is alive."""
    with _LargeTensorsOnMeta(limit) as mode, _AssignDataAcrossDevices(mode.storages):
        yield mode.storages


class _AssignDataAcrossDevices(TorchFunctionMode):
    """torch refuses `p.data = x` if only one of them is on meta, as when a lazy layer grows."""

    def __init__(self, made_here: Collection[torch.UntypedStorage]) -> None:
        self._made_here = made_here

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _ASSIGN_DATA and args[0].is_meta != args[1].is_meta:
            with torch._C.DisableTorchFunction():
                if args[0].untyped_storage() in self._made_here:
                    new = args[1].detach().requires_grad_(args[0].requires_grad)
                    return torch._C._swap_tensor_impl(args[0], new)
        return func(*args, **(kwargs or {}))


class _LargeTensorsOnMeta(TorchDispatchMode):
    """A new tensor of more than `limit` elements goes to the meta device, where it has no values.

    Smaller ones are real, so that code can read a constant or shuffle its data. They are on the
    CPU, whichever device was asked for. Work on large tensors that are real already, such as
    weights read from a file, goes on as usual.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self.storages: WeakSet[torch.UntypedStorage] = WeakSet()  # made here, and still alive

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, and slow every call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        result = self._run(func, args, kwargs, inputs)
        # torch.tensor([...]) announces its storage. So does from_numpy, whose storage is borrowed.
        announced = func is torch.ops.aten.lift_fresh.default
        old = [each for each in _storages(inputs) if not (announced and each.resizable())]
        self.storages.update(each for each in _storages(_tensors(result)) if each not in old)
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        devices = {x.device for x in inputs if x.ndim or not x.is_cpu}
        if _META in devices or len(devices) > 1 or kwargs.get("device") == _META:
            return _run_on_meta(op, args, kwargs)
        if devices - {_CPU}:  # the reader's own tensors, which are on a GPU already
            return op(*args, **kwargs)
        shuffles = op.overloadpacket is torch.ops.aten.randperm  # a DataLoader reads all of it
        if not (shuffles or op._schema.is_mutable or op.is_view or self._any_is_large(inputs)):
            with suppress(RuntimeError):  # raised if the operator needs the values
                if self._any_is_large(_tensors(result := _run_on_meta(op, args, kwargs))):
                    return result
        return op(*args, **with_device(_CPU, kwargs))

    def _any_is_large(self, tensors: list[Tensor]) -> bool:
        return any(x.numel() > self._limit for x in tensors)


def with_device(device: torch.device, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's keyword arguments, with `device` in place of any device that they name."""
    changes: dict[str, Any] = {"device": device, "pin_memory": False}
    if (generator := kwargs.get("generator")) and generator.device != device:
        changes["generator"] = None
    return {name: changes.get(name, value) for name, value in kwargs.items()}


def _run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(_META), (args, kwargs))
    return op(*args, **with_device(_META, kwargs))


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]
