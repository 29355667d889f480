"""Stand-ins for torch.cuda, and for the other parts of torch that would reach a real device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.parallel.comm
import torch.onnx
from torch import accelerator, cuda
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.nn.attention import flex_attention
from torch.utils.data import dataloader

from lib.datasheet import Card, find, total_memory_bytes
from lib.measure import _timing
from lib.measure._card.memory import CardMemory
from lib.measure._card.placeholder import Placeholder
from lib.measure._card.replacements import THREAD, answer, attribute, replaces
from lib.measure._card.tensors import CUDA, contents_of, is_on_card, local

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation


class _StreamOrEvent:
    """All work is done at once, and none of it takes a time that we could know."""

    device, device_index, _numbers = CUDA, 0, count()

    def __init__(self) -> None:
        self.cuda_stream, self._outer = next(self._numbers), list[Any]()

    def _self(self, *_: object, **__: object) -> "_StreamOrEvent":
        return self

    record = record_event = wait = wait_event = wait_stream = synchronize = _self

    def __enter__(self) -> "_StreamOrEvent":
        self._outer.append(cuda.current_stream())
        cuda.set_stream(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *_: object) -> None:
        cuda.set_stream(self._outer.pop())

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, _: object) -> float:
        return Placeholder()


_STREAM, _BUS_BITS = _StreamOrEvent(), 1024
answer(cuda, "is_available is_initialized", True)
answer(cuda, "current_device _exchange_device _maybe_exchange_device initial_seed", 0)
answer(cuda, "init _lazy_init _lazy_call synchronize ipc_collect")
answer(cuda, "is_current_stream_capturing", False)
answer(cuda, "default_stream", _STREAM)
answer(cuda, "get_arch_list", [])
answer(cuda, "get_rng_state", torch.zeros(16, dtype=torch.uint8))
answer(cuda.nvtx, "range_push range_pop range_start range_end mark")
answer(cuda.Event, "__new__", _STREAM)
answer(accelerator, "current_accelerator", torch.device("cuda"))
answer(torch._C, "_get_accelerator", torch.device("cuda"))
answer(accelerator, "current_device_index", 0)
answer(accelerator, "synchronize set_device_index")
answer(torch.backends.cuda, "is_built", True)
answer(torch.backends.mps, "is_available", False)
answer(torch.nn.RNNBase, "flatten_parameters")
answer(torch.jit._trace, "_check_trace")  # it compares values
answer(torch.Tensor, "record_stream")
answer(torch, "_nested_tensor_from_mask_left_aligned", False)  # so padding is computed too
answer(_timing, "median_seconds matmul_ceiling copy_bandwidth", Placeholder())


def _card(simulation: "Simulation") -> Card:
    return simulation.card or find("A100")


@replaces(cuda, "device_count")
def _cards(simulation: "Simulation", _: object) -> int:
    return simulation.ranks.in_the_machine


@replaces(cuda.Stream, "__new__")
def _new_stream(*_: object, **__: object) -> _StreamOrEvent:
    return _StreamOrEvent()


@replaces(accelerator, "current_stream")
@replaces(cuda, "current_stream")
def _stream(simulation: "Simulation", *_: object, **__: object) -> Any:
    return simulation.stream or _STREAM


@replaces(accelerator, "set_stream")
@replaces(cuda, "set_stream")
def _set_stream(simulation: "Simulation", _: object, stream: _StreamOrEvent) -> None:
    simulation.stream = stream
    if simulation.memory:
        simulation.memory.stream = stream.cuda_stream


@replaces(cuda, "set_device")
def _set_device(_: object, __: object, device: Any) -> None:
    torch.empty(0, device=device)  # which refuses any other card


@replaces(cuda, "get_device_properties")
def _properties(simulation: "Simulation", *_: object, **__: object) -> SimpleNamespace:
    card = _card(simulation)
    major, minor = card.capability or (8, 0)
    return SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=total_memory_bytes(card),
        multi_processor_count=card.multiprocessors,
        warp_size=32,
        memory_bus_width=_BUS_BITS,  # libraries multiply these two, to find the bandwidth
        memory_clock_rate=round(card.bandwidth_gb_per_sec * 1e6 * 8 / 2 / _BUS_BITS),
    )


@replaces(cuda, "is_bf16_supported")
def _has_bfloat16(simulation: "Simulation", _: object, including_emulation: bool = True) -> bool:
    return including_emulation or _card(simulation).bfloat16 is not None


@replaces(cuda.CUDAGraph, "__new__")
def _graph(simulation: "Simulation", *_: object, **__: object) -> None:
    raise simulation.refusal("uses CUDA graphs, which are not simulated")


@replaces(flex_attention, "_validate_device")
def _flex_attention(simulation: "Simulation", *_: object) -> None:
    raise simulation.refusal("uses flex_attention, which is not simulated")


@replaces(torch.export, "export")
@replaces(torch.onnx, "export")
def _export(simulation: "Simulation", *_: object, **__: object) -> None:
    raise simulation.refusal("exports a model, which is not simulated")


@replaces(MetaTensorDescriber, "describe_tensor")
def _describe(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake tensor made from it must not be on "cuda", or autograd would abort the process."""
    with torch._C.DisableTorchFunction():
        return original(*args, **kwargs)


def _memory(simulation: "Simulation") -> CardMemory:
    if not simulation.memory:
        raise simulation.refusal("asks about the card's memory", "Use simulated_card for that.")
    if simulation.modules.repeats:
        simulation.modules.repeats.forget()
    simulation.recorder.record.note_releases()
    return simulation.memory


def _calls(method: Any, owner: Any, names: str) -> None:
    replaces(owner, names)(lambda simulation, *_, **__: method(_memory(simulation)))


_calls(CardMemory.statistics, cuda.memory, "memory_stats_as_nested_dict")
_calls(CardMemory.reset_totals, cuda.memory, "reset_accumulated_memory_stats")
_calls(lambda memory: (memory.free, memory.total), cuda.memory, "mem_get_info")
_calls(lambda memory: (memory.free, memory.total), accelerator, "get_memory_info")
_calls(lambda memory: memory.history.snapshot(memory), cuda.memory, "_snapshot")
_calls(lambda memory: memory.history.snapshot(memory)["segments"], cuda.memory, "memory_snapshot")
_calls(lambda _: cuda.memory_stats(), accelerator, "memory_stats")
_calls(CardMemory.reset_peaks, cuda.memory, "reset_peak_memory_stats")
_calls(CardMemory.reset_peaks, accelerator, "reset_peak_memory_stats")


@replaces(accelerator, "empty_cache")
@replaces(cuda.memory, "empty_cache")
def _empty_cache(simulation: "Simulation", _: object) -> None:
    if simulation.memory:
        simulation.recorder.record.note_releases()
        simulation.memory.empty_cache()


@replaces(cuda.memory, "_record_memory_history")
def _record_history(simulation: "Simulation", _: object, *args: Any, **kwargs: Any) -> None:
    _memory(simulation).history.switch(*args, **kwargs)


@replaces(cuda.memory, "set_per_process_memory_fraction")
def _limit(simulation: "Simulation", _: object, fraction: float, device: object = None) -> None:
    memory = _memory(simulation)
    memory.capacity = min(fraction * memory.total, memory.free + memory.reserved)


@replaces(torch.nn.parallel.comm, "scatter")
def _scatter(_: object, __: object, x: torch.Tensor, *___: object, **____: object) -> Any:
    """For DataParallel, which has one card."""
    return (x.to(CUDA),)


@replaces(torch.nn.modules.transformer, "_detect_is_causal_mask")
def _is_causal(
    _: object, __: object, mask: object, is_causal: Any = None, size: Any = None
) -> bool:
    """It compares the mask's values. Attention takes about the same memory either way."""
    return is_causal is True


@replaces(torch.nn.init, "_no_grad_trunc_normal_")
def _initialize(_: object, original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """It draws again until every value is in range."""
    return x if contents_of(local(x)) else original(x, *args, **kwargs)


@replaces(dataloader._BaseDataLoaderIter, "__init__")
def _start_loading(_: object, original: Any, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator._pin_memory &= loader.num_workers == 0  # a thread would pin, and it has no card


class _Replaced(type):
    """A class of torch's C++ code. It must stay a class, for `isinstance` and for annotations."""

    original: Any

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not THREAD.simulation:
            return cls.original(*args, **kwargs)
        if cls.original is torch._C.Generator:
            return cls.original()
        return getattr(torch, cls.__name__)(*args).cuda()  # such as torch.cuda.FloatTensor

    def __instancecheck__(cls, value: Any) -> bool:
        if THREAD.simulation and is_on_card(value):
            return value.dtype == getattr(cls, "dtype", None)
        return isinstance(value, cls.original)


_CLASSES = [
    (owner, _Replaced(name, (), {"original": getattr(owner, name), "__module__": owner.__name__}))
    for owner, names in [(torch, "Generator"), (cuda, "FloatTensor HalfTensor LongTensor")]
    for name in names.split()
]


@contextmanager
def replaced_classes() -> Iterator[None]:
    with ExitStack() as undo:
        for owner, replaced in _CLASSES:
            undo.enter_context(attribute(owner, replaced.__name__, replaced))
        yield
