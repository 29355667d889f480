"""Rank 0 of several cards, on torch's fake process group. No other rank runs, and nothing is sent.

Every other rank is taken to hold what this one holds.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss

from lib.datasheet import CARDS_IN_A_MACHINE, MOST_CARDS
from lib.kinds import BUCKETS, GATHERED, GRADIENTS
from lib.measure._card import values
from lib.measure._card.functions import CudaMode
from lib.measure._card.replacements import answer, replaces
from lib.measure._card.tensors import contents_of, fills_its_storage, is_on_card, tensors_in
from lib.measure._collectives import Call

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

_C10D: Any = distributed_c10d
_TABLES = "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg".split()
_SUM = "sum", 0  # as the functional collectives name it, and as the others number it
_COPIES = "all-reduce", "all-gather", "reduce", "gather", "broadcast"


class Ranks:
    def __init__(self, simulation: "Simulation", cards: int | None) -> None:
        """With no `cards` there is one, and torchrun's variables are not set."""
        if cards is not None and not (type(cards) is int and 1 <= cards <= MOST_CARDS):
            raise ValueError(
                f"cards must be a whole number from 1 to {MOST_CARDS:,}, not {cards!r}"
            )
        self._simulation, self._is_launched, self.cards = simulation, cards is not None, cards or 1
        self.in_the_machine = min(self.cards, CARDS_IN_A_MACHINE)
        self._groups: Any = None  # while the block is left

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """torchrun's variables, and the process groups, exist only inside the block."""
        variables = self._variables() if self._is_launched else {}
        before, hook = {name: os.environ.get(name) for name in variables}, sys.excepthook
        has_real_groups = dist.is_initialized()
        if has_real_groups and (self._is_launched or self._groups):
            raise self._simulation.refusal("simulates ranks while a real process group exists")
        os.environ.update(variables)
        if self._groups:
            _restore_groups(*self._groups)
        try:
            yield
        finally:
            self._groups = _take_groups() if dist.is_initialized() and not has_real_groups else None
            sys.excepthook = hook
            for name, value in before.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _variables(self) -> dict[str, str]:
        return {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"], "0"),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(self.cards)),
            "LOCAL_WORLD_SIZE": str(self.in_the_machine),
            "GROUP_WORLD_SIZE": str(-(-self.cards // CARDS_IN_A_MACHINE)),
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": "29500",
            "TORCHELASTIC_RUN_ID": "simulated",
        }

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], make_results: Any) -> Any:
        """A functional collective returns new tensors, which `make_results` gives."""
        simulation, call = self._simulation, Call(op, args, kwargs)
        if call.kind in ("send", "recv", "p2p"):
            raise simulation.refusal(f"uses {op.name()}, and pipeline parallelism is not simulated")
        if op.namespace == "c10d":
            written = call.outputs or ([] if call.kind == "gather" else call.inputs)
            work = _work(written).boxed()
            result = (args[0], work) if len(op._schema.returns) == 2 else work
        else:
            written = tensors_in([result := make_results()])
        self._receive(call, written)
        if any(map(is_on_card, call.inputs + written)):
            simulation.recorder.add_collective(op.name(), call.count())
            if op is torch.ops.c10d.allreduce_.default and simulation.recorder.in_backward:
                self._label([x for x in written if x.ndim == 1 and x.is_floating_point()], BUCKETS)
        return result

    def _receive(self, call: Call, written: list[Tensor]) -> None:
        simulation = self._simulation
        is_own = call.kind in _COPIES and (call.is_root or call.kind != "broadcast")
        if call.kind == "broadcast" and is_own and written[0] is call.inputs[0]:
            return
        if not (is_own and all(map(values.is_known, call.inputs))):
            for contents in filter(None, map(contents_of, written)):
                contents.values = None
            if on_the_host := [x for x in written if not contents_of(x)]:
                simulation.host.overwrite(on_the_host)
            return
        reduction: Any = call.named.get("reduce_op")
        adds = (reduction.op() if hasattr(reduction, "op") else reduction) in _SUM
        for source, x in zip(cycle(call.inputs), written):
            with torch._C._DisableTorchDispatch():
                own = values.real(source).detach().flatten()
                if x.numel() and own.numel() and (values.is_known(x) or fills_its_storage(x)):
                    got = own.repeat(-(-x.numel() // own.numel()))[: x.numel()].view(x.shape)
                    got = got * call.group.size() if adds else got
                    if values.is_known(x):
                        values.real(x).detach().copy_(got)
                    else:
                        simulation.values.keep(x, got)

    def see_fsdp(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """FSDP2's own operators copy to and from the buffers of its collectives."""
        if op._opname == "split_with_sizes_copy":
            self._label([args[0], *kwargs["out"]], GATHERED)
        elif op._opname == "chunk_cat":
            self._label(args[0], GRADIENTS)
            self._label([kwargs["out"]], BUCKETS)

    def _label(self, tensors: list[Tensor], kind: str) -> None:
        recorder = self._simulation.recorder
        for x in tensors:
            recorder.describe(x, None, kind)


def _work(written: list[Tensor]) -> Any:
    """The handle of a collective that has finished."""
    future: Any = torch.futures.Future()
    future.set_result(written)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _take_groups() -> tuple[Any, ...]:
    world = _C10D._world
    groups = world.default_pg, world.group_count, {x: dict(getattr(world, x)) for x in _TABLES}
    dist.destroy_process_group()
    return groups


def _restore_groups(default: Any, count: int, tables: dict[str, Any]) -> None:
    for name, table in tables.items():
        getattr(_C10D._world, name).update(table)
    for group, name in tables["pg_names"].items():
        _C10D._register_process_group(name, group)
    _C10D._world.group_count = count
    _C10D._update_default_pg(default)


answer(dist, "is_nccl_available", True)
answer(_C10D, "_get_default_timeout", dist.constants.default_pg_timeout)
answer(dist.utils, "_verify_param_shape_across_processes")
answer(torch.cuda.nccl, "version", (2, 27, 0))  # any recent one serves


@replaces(_C10D, "init_process_group")
def _join(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> None:
    """Whatever address or store it is given, none is used."""
    asked, cards = (
        inspect.signature(original).bind(*args, **kwargs).arguments,
        simulation.ranks.cards,
    )
    if (ranks := asked.get("world_size") or -1) not in (-1, cards):
        advice = f"Give --cards {ranks}, or cards={ranks} to simulated_card."
        raise simulation.refusal(f"asks for {ranks} ranks, and {cards} are simulated", advice)
    if cards > 1:
        simulation.note("NCCL's own buffers are not counted.")
    store = getattr(dist, "HashStore", _C10D.Store)()
    original(asked.get("backend") or "nccl", world_size=cards, rank=0, store=store)


@replaces(_C10D, "destroy_process_group")
def _leave(_: object, original: Any, *args: Any, **kwargs: Any) -> None:
    """DTensor's cache holds meshes, whose fake groups must not reach a later, real run."""
    original(*args, **kwargs)
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


@replaces(_C10D, "_new_process_group_helper")
def _new_group(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Every backend is the fake one, under the name that was asked for."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    asked = bound.arguments["backend"]
    bound.arguments.update(backend="fake", backend_options=None, device_id=None)
    group, store = original(*bound.args, **bound.kwargs)
    if store is not None:
        _C10D._world.pg_map[group] = asked, store
    return group, store


@replaces(_C10D, "barrier monitored_barrier")
def _barrier(*_: object, async_op: bool = False, **__: object) -> Any:
    return _work([]) if async_op else None


@replaces(torch.multiprocessing, "spawn start_processes")
def _spawn(
    simulation: "Simulation", _: object, fn: Any, args: Any = (), *__: Any, **___: Any
) -> None:
    simulation.note("Of the processes that the code starts, only the first was run.")
    fn(0, *args)


@replaces(dist.fsdp, "fully_shard")
def _shard(simulation: "Simulation", original: Any, module: Any, **kwargs: Any) -> Any:
    """It changes the module's class, and writes its attributes unseen."""
    modules = module if isinstance(module, list) else [module]
    for part in (part for each in modules for part in each.modules()):
        simulation.originals.set_aside(part)
    result = original(module, **kwargs)
    for each in modules:
        simulation.modules.adopt(each, again=True)  # now, before the shards can be gathered
    return result


@replaces(loss, "_cast_to_dtensor")
def _labels(simulation: "Simulation", original: Any, *args: Any) -> Any:
    """`loss_parallel` names "cuda" from within an operator, where we would not see it."""
    with CudaMode(simulation):
        return original(*args)


@replaces(FullyShardedDataParallel, "__init__")
def _first_fsdp(simulation: "Simulation", *_: object, **__: object) -> None:
    what = "uses FullyShardedDataParallel, which is not simulated"
    raise simulation.refusal(what, "Its successor, fully_shard, is.")


@replaces(torch.nn.DataParallel, "__init__")
def _data_parallel(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> None:
    if simulation.ranks.cards > 1:
        what = "uses DataParallel on several cards, which is not simulated"
        raise simulation.refusal(what, "DistributedDataParallel is.")
    original(*args, **kwargs)
