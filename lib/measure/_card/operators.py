"""Run each operator: on the host for real, or on the card with no values."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from lib.measure._card import kernels, placeholder, values
from lib.measure._card.shapes import Input, Outcome, outcome_of
from lib.measure._card.tensors import (
    CARD,
    Contents,
    Layout,
    contents_of,
    is_on_card,
    tensors_in,
    with_each_tensor,
    without_values,
)
from lib.measure._collectives import kind_of
from lib.measure._watch import FAKE_MODE, Watch

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

aten = torch.ops.aten
_ONLY_METADATA = """_unsafe_view unsafe_split unsafe_split_with_sizes is_set_to
    is_same_size _has_compatible_shallow_copy_type _has_same_storage_numel""".split()
_MAY_MIX_DEVICES = """copy_ _foreach_copy_ _pack_padded_sequence _ctc_loss _ctc_loss_backward
    _scaled_dot_product_efficient_attention_backward""".split()
_DISTRIBUTED = {"c10d", "_c10d_functional", "_dtensor", "symm_mem"}
_MASKS = torch.bool, torch.uint8
_INDEXING = "index index_put index_put_ _index_put_impl_".split()  # the indices may be the host's


class CardMode(Watch):
    def __init__(self, simulation: "Simulation") -> None:
        super().__init__(Operators(simulation).run, simulation.recorder.resize)
        self._simulation = simulation

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def passes_on_fakes(self) -> bool:
        return False  # it must first give them the card's device

    def inside(self, op: Any) -> DispatchKey | None:
        return DispatchKey.CPU if op.namespace == "fsdp" else super().inside(op)  # it is Python

    def open_up(self, op: Any, key: DispatchKey, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "fsdp":
            self._simulation.ranks.see_fsdp(op, args, kwargs)
        if op in kernels.CHOICES:
            return kernels.choose(op, *args, **kwargs)
        return super().open_up(op, key, args, kwargs)


@cache
def _touches_no_values(op: Any) -> bool:
    """Then its real kernel can run."""
    if op._opname.startswith(("resize", "lift_fresh")):
        return False
    return op.is_view or torch.Tag.inplace_view in op.tags or op._opname in _ONLY_METADATA


class Operators:
    def __init__(self, simulation: "Simulation") -> None:
        self._simulation = simulation

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        simulation = self._simulation
        if (device := kwargs.get("device")) and device.type == "cuda":  # from inside DTensor
            kwargs = kwargs | {"device": CARD}
        with torch._C.DisableTorchFunction():
            if torch._C._get_dispatch_mode(FAKE_MODE):  # the compiler's, or DTensor's
                return op(*args, **kwargs)
            if not isinstance(op, torch._ops.OpOverload):
                raise simulation.refusal(f"uses {op.name()}, which is not simulated")
            if _touches_no_values(op):
                result = op(*args, **kwargs)
                if is_on_card(args[0]):
                    simulation.recorder.add_view(op)
                return result
            tensors = tensors_in([args, *kwargs.values()] if kwargs else args)
            if op.namespace in _DISTRIBUTED:
                return self._between_ranks(op, args, kwargs, tensors)
            if (
                simulation.one_device
                and (tensors or op._schema.returns)
                and op.namespace != "profiler"
            ):
                return self._on_the_one_device(op, args, kwargs, tensors)
            return self._on_either_device(op, args, kwargs, tensors)

    def _between_ranks(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if op._opname in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if op.namespace == "symm_mem":
            raise self._simulation.refusal(f"uses {op.name()}, which is not simulated")
        if not kind_of(op):  # such as a barrier
            return op(*args, **kwargs)
        make_results = partial(self._on_either_device, op, args, kwargs, tensors)
        return self._simulation.ranks.run(op, args, kwargs, make_results)

    def _on_the_one_device(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """In `account`'s step everything is on the card, whatever it asks for."""
        simulation = self._simulation
        if op is aten.lift_fresh.default:  # torch.tensor([...])
            if is_on_card(args[0]):
                return args[0]
            op = aten.lift_fresh_copy.default
        elif not all(map(simulation.owns, tensors)):
            changes = op._schema.is_mutable

            def borrow(x: Tensor) -> Tensor:
                is_a_number = x.ndim == 0 and x.is_cpu and not changes
                return x if is_a_number or simulation.owns(x) else simulation.host.twin(x)

            args, kwargs = with_each_tensor(borrow, (args, kwargs))
            tensors = tensors_in([args, *kwargs.values()])
        return self._without_values(op, args, kwargs, tensors, on_card=True)

    def _on_either_device(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        simulation, device = self._simulation, kwargs.get("device")
        simulated = [each for each in map(contents_of, tensors) if each]
        if not simulated and device != CARD:
            if simulation.host.is_too_large(op, args, kwargs, tensors):
                return self._without_values(op, args, kwargs, tensors, on_card=False)
            return simulation.host.run(op, args, kwargs)
        on_card = sum(each.on_card for each in simulated)
        if any(each.on_card and each.owner is not simulation.token for each in simulated):
            raise simulation.refusal("uses a tensor from another simulated card")
        if device == CARD and op._opname != "_to_copy":  # such as to_empty, from the meta device
            return self._without_values(op, args, kwargs, tensors, on_card=True)
        if (device and device.type == "meta") or any(x.is_meta for x in tensors):
            to_meta = with_each_tensor(lambda x: torch.empty_like(x, device="meta"), args)
            return args[0] if op._schema.is_mutable else op(*to_meta, **kwargs)
        on_a_real_card = simulation.for_account and not all(x.is_cpu for x in tensors)
        if 0 < on_card < len(tensors) and not on_a_real_card:
            _require_one_device(op, args, tensors)
        to_card = device == CARD if device else on_card > 0
        simulation.effects += on_card > 0 and not to_card
        is_exact = (values.is_known(x) and not values.is_assumed(x) for x in tensors)
        if not to_card and not op._schema.is_mutable and all(is_exact):
            return simulation.values.run_for_real(op, args, kwargs)  # such as ids.cpu()
        return self._without_values(op, args, kwargs, tensors, to_card)

    def _without_values(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], on_card: bool
    ) -> Any:
        simulation = self._simulation
        if op is aten._local_scalar_dense.default or op is aten.equal.default:
            return self._read(op, args)
        if op is aten._pack_padded_sequence.default:
            return self._shaped_by_values(op, args, kwargs, tensors, on_card)
        try:
            outcome = outcome_of(op, args, kwargs, tensors)
        except RuntimeError as error:
            if torch.Tag.dynamic_output_shape in op.tags or "meta tensor" in str(error):
                return self._shaped_by_values(op, args, kwargs, tensors, on_card)
            if isinstance(error, NotImplementedError):
                raise simulation.refusal(f"uses {op.name()}, which is not simulated") from None
            raise
        new: list[Tensor] = []
        result = self._build(outcome.result, tensors, on_card, new)
        written = [tensors[number] for number in outcome.written]
        for number, layout in outcome.resized.items():
            new += self._resize(tensors[number], layout, on_card)
        if not all(map(contents_of, written)) and not all(map(values.is_known, tensors)):
            simulation.host.overwrite([x for x in written if not contents_of(x)])
        else:
            simulation.values.follow(op, args, kwargs, [] if outcome.resized else new, written)
        if on_card:
            return simulation.recorder.add(
                op, args, kwargs, result, new, _moved(op, outcome, tensors)
            )
        return result

    def _build(self, part: Any, tensors: list[Tensor], on_card: bool, new: list[Tensor]) -> Any:
        kind = type(part)
        if kind is Layout:
            new.append(without_values(part, Contents(self._simulation.token, on_card)))
            return new[-1]
        if kind is Input:
            return tensors[part.number]
        if kind in (list, tuple):
            return kind([self._build(each, tensors, on_card, new) for each in part])
        return part

    def _resize(self, x: Tensor, layout: Layout, on_card: bool) -> list[Tensor]:
        """It returns `x` in a list if that has a new storage."""
        grown = without_values(layout, Contents(self._simulation.token, on_card))
        fits = grown.untyped_storage().nbytes() <= x.untyped_storage().nbytes()
        if contents_of(x):
            x.set_((x if fits else grown).untyped_storage(), 0, layout.shape, layout.stride)
        else:
            x.resize_(layout.shape)
        return [] if fits or not contents_of(x) else [x]

    def _read(self, op: Any, args: Any) -> Any:
        """torch's own C++ code asks for a value."""
        known = self._simulation.values
        if op is aten.equal.default:
            if args[0].shape != args[1].shape or all(map(values.is_known, args)):
                return args[0].shape == args[1].shape and known.run_for_real(op, args, {})
            return placeholder.branch()
        if args[0].dtype == torch.bool:
            return bool(known.item(args[0]))
        return known.item(args[0]) if args[0].is_floating_point() else int(known.item(args[0]))

    def _shaped_by_values(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], on_card: bool
    ) -> Any:
        known = self._simulation.values
        if op is aten.masked_select.default:
            x, mask = torch.broadcast_tensors(*args)
            op, args = aten.index.Tensor, (x, [mask])
        if op is aten.index.Tensor and any(x.dtype in _MASKS for x in tensors_in(args[1])):
            indices: list[Any] = []  # only the masks need values
            for each in args[1]:
                is_mask = each is not None and each.dtype in _MASKS
                indices += (
                    self.run(aten.nonzero.default, (each,), {}).unbind(1) if is_mask else [each]
                )
            return self.run(op, (args[0], indices), {})
        data = tensors[:1] if op is aten._pack_padded_sequence.default else []
        known.rely_on(tensors[len(data) :])
        new: list[Tensor] = []

        def simulate(x: Tensor) -> Tensor:
            if data and not x.is_floating_point():
                return x  # the sizes of the batches stay on the host
            made = self._build(Layout.of(x), [], on_card, new)
            if not data:
                known.keep(made, x, assumed=any(map(values.is_assumed, tensors)))
            return made

        result = with_each_tensor(simulate, known.run_for_real(op, args, kwargs))
        if on_card:
            moved = sum(x.nbytes for x in tensors + new)
            self._simulation.recorder.add(op, args, kwargs, result, new, moved)
        return result


def _moved(op: Any, outcome: Outcome, tensors: list[Tensor]) -> int:
    """A copy from the host only writes the card's memory."""
    if op is aten._to_copy.default and not is_on_card(tensors[0]):
        return outcome.bytes_moved - tensors[0].nbytes
    return outcome.bytes_moved


def _require_one_device(op: Any, args: Any, tensors: list[Tensor]) -> None:
    """As on a real card, a single number may come from the host."""
    if op._opname in _MAY_MIX_DEVICES or (op._opname in _INDEXING and is_on_card(args[0])):
        return
    writes_to_the_host = op._schema.is_mutable and not is_on_card(tensors[0])
    if writes_to_the_host or any(x.ndim and not is_on_card(x) for x in tensors):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            "cuda:0 and cpu!"
        )
