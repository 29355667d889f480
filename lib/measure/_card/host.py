"""The host is real, except for tensors that would fill a laptop's memory. Those have no values."""

import mmap
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lib.kinds import ACTIVATIONS, PARAMETERS
from lib.measure._card import lines, placeholder, values
from lib.measure._card.replacements import replaces
from lib.measure._card.shapes import outcome_of
from lib.measure._card.tensors import (
    Contents,
    Layout,
    contents_of,
    fills_its_storage,
    local,
    storage_of,
    tensors_in,
    without_values,
)

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

aten = torch.ops.aten
SMALL = 2**14  # elements. A tensor up to this size is always real
_LARGEST = 2**28
_WEIGHT_BYTES = 10**8  # of the larger weights, in all
_BUILDERS = {"_apply", "from_pretrained", "load_state_dict", "deepcopy"}
_MAP_NORESERVE = 0x4000  # Linux's, which Python names only from 3.13


class Host:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation
        self.largest, self.weight_bytes_left = _LARGEST, _WEIGHT_BYTES
        self._twins: dict[tuple[Any, ...], tuple[Tensor, Tensor, str]] = {}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs)
        if not op._schema.is_mutable:
            for x in tensors_in([result]):
                # torch.tensor([...]) announces its storage. So does from_numpy, which borrows one.
                if x.layout == torch.strided and x.untyped_storage().resizable():
                    x.untyped_storage().made_in = self._simulation.token  # type: ignore[attr-defined]
        return result

    def has_made(self, x: Tensor) -> bool:
        """Whether `x` is no older than the simulation."""
        if contents := contents_of(x := local(x)):
            return contents.owner is self._simulation.token
        return getattr(storage_of(x), "made_in", None) is self._simulation.token

    def is_too_large(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
        """Whether to leave out the values of what `op` would make from real tensors."""
        device = kwargs.get("device")
        reads = [] if device and op._opname == "empty_like" else tensors  # as in to_empty
        has_large_inputs = any(x.numel() > SMALL for x in reads)
        if op._schema.is_mutable or op.overloadpacket in (aten.randperm, aten.lift_fresh):
            return False  # a DataLoader reads all of its permutation
        if reads and not has_large_inputs and self.largest == _LARGEST:
            return False
        if (device and device.type == "meta") or not all(x.is_cpu for x in reads):
            return False
        with suppress(RuntimeError):  # such as from an operator that needs the values
            new = outcome_of(op, args, kwargs, tensors).new
            elements = max((each.shape.numel() for each in new), default=0)
            if elements > self.largest and not has_large_inputs:
                return True
            if elements > SMALL and new[0].dtype.is_floating_point and _is_building_a_model():
                self.weight_bytes_left -= elements * new[0].dtype.itemsize
                return self.weight_bytes_left < 0
        return False

    def overwrite(self, targets: list[Tensor]) -> None:
        """Code copies unknown values into real tensors, as it does to collect its losses."""
        self._simulation.placeholders += 1
        for x in targets:
            if not self.has_made(x):
                advice = "It would lose its real values. Make it inside the block."
                raise self._simulation.refusal("writes from the card into an older tensor", advice)
            if not x.is_floating_point():
                raise placeholder.needs_values()
            x.fill_(placeholder.NAN)
            x.untyped_storage().has_placeholders = True  # type: ignore[attr-defined]

    def twin(self, x: Tensor, kind: str = ACTIVATIONS, whole: bool = False) -> Tensor:
        """For `account`: a copy of `x` on the card, made once. Tied tensors stay tied.

        A slice counts without the rest of its storage, unless that is new, or `whole` is asked.
        """
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if self._simulation.owns(x):
                return x
            if x.layout != torch.strided:
                raise self._simulation.refusal("uses a sparse tensor, which is not simulated")
            storage, layout = x.untyped_storage(), (x.shape, x.stride(), x.storage_offset())
            if not (whole or self.has_made(x)):
                return self._copy((id(storage), x.dtype, *layout), x, kind)
            source = (
                x
                if fills_its_storage(x)
                else x.detach().as_strided([storage.nbytes() // x.itemsize], [1], 0)
            )
            return (
                self._copy((id(storage), x.dtype), source, kind)
                .detach()
                .as_strided(*layout)
                .detach()
                .requires_grad_(x.requires_grad and x.is_leaf)
            )

    def _copy(self, key: tuple[Any, ...], x: Tensor, kind: str) -> Tensor:
        if key not in self._twins:
            simulation, layout = self._simulation, Layout.of(torch.empty_like(x, device="meta"))
            twin = without_values(layout, Contents(simulation.token, on_card=True))
            simulation.recorder.allocate(twin, "aten::empty.memory_format", kind=kind)
            if values.is_known(x):
                simulation.values.keep(twin, values.real(x).detach())
            twin.requires_grad_(x.requires_grad)
            self._twins[key] = x, twin, kind  # x keeps its storage's id unique
        return self._twins[key][1]

    def twin_if_trained(self, x: Any) -> Any:
        """Autograd must see the twin, or it would write the gradient of the reader's tensor."""
        is_trained = isinstance(x, Tensor) and x.requires_grad
        return self.twin(x, PARAMETERS) if is_trained and storage_of(x) is not None else x

    def forget_twins(self, kind: str) -> None:
        self._twins = {key: each for key, each in self._twins.items() if each[2] != kind}


def _is_building_a_model() -> bool:
    return any(
        frame.f_code.co_name in _BUILDERS
        or (frame.f_code.co_name == "__init__" and _is_a_modules(frame))
        for frame in lines.frames()
    )


def _is_a_modules(frame: Any) -> bool:
    return isinstance(frame.f_locals.get("self"), torch.nn.Module)


@replaces(torch.UntypedStorage, "from_file")
def _map(_: object, original: Any, filename: str, shared: bool = False, nbytes: int = 0) -> Any:
    """Linux would refuse a checkpoint that is larger than the memory, in case all of it changed."""
    if sys.platform != "linux" or shared or not nbytes:
        return original(filename, shared, nbytes)
    with open(filename, "rb") as file:
        mapped = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
