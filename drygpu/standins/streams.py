"""CUDA's streams and events, on the simulated clock."""

from typing import Any

import torch
from torch import cuda

from drygpu.engine.context import THREAD
from drygpu.engine.simulation import Simulation, replaces
from drygpu.engine.tensors import CUDA, OUTSIDE
from drygpu.trace import TraceError

_CUDA = "torch.cuda"
_ACCELERATOR = "torch.accelerator"


class _OnTheCard:
    device = CUDA
    device_index = 0
    device_type = 1  # c10::DeviceType::CUDA

    def __init__(self, simulation: Simulation) -> None:
        self._token = simulation.token

    @property
    def _simulation(self) -> Simulation:
        if not THREAD.simulation or THREAD.simulation.token is not self._token:
            raise TraceError(OUTSIDE.replace("This tensor", "This stream or event"))
        return THREAD.simulation


class Stream(_OnTheCard):
    def __init__(self, simulation: Simulation, number: int) -> None:
        super().__init__(simulation)
        self.cuda_stream = self.stream_id = number
        self._outer: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __enter__(self) -> "Stream":
        self._outer.append(cuda.current_stream())
        cuda.set_stream(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *_: object) -> None:
        cuda.set_stream(self._outer.pop())

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event(self._simulation)).record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        stream.record_event().wait(self)

    def synchronize(self) -> None:
        self._simulation.recorder.streams.wait_for_the_stream(self.cuda_stream)

    def query(self) -> bool:
        return self.record_event().query()

    def is_capturing(self) -> bool:
        return False


class Event(_OnTheCard):
    def __init__(self, simulation: Simulation, enable_timing: bool = False) -> None:
        super().__init__(simulation)
        self._number: int | None = None
        self._is_timed = enable_timing

    def _stream(self, stream: Stream | None) -> int:
        return stream.cuda_stream if stream else self._simulation.recorder.streams.current

    def record(self, stream: Stream | None = None) -> None:
        self._number = self._simulation.recorder.streams.record(self._stream(stream))

    def wait(self, stream: Stream | None = None) -> None:
        if self._number is not None:
            self._simulation.recorder.streams.stream_waits(self._stream(stream), self._number)

    def synchronize(self) -> None:
        if self._number is not None:
            self._simulation.recorder.streams.wait_for_an_event(self._number)

    def _seconds(self) -> tuple[float, float]:
        """When the card reaches it, and the host's time now."""
        assert self._number is not None
        with self._simulation.recorder.timeline() as timeline:
            return timeline.events[self._number], timeline.host

    def query(self) -> bool:
        """Asking takes the host a little time, so a loop that polls comes to an end."""
        if self._number is None:
            return True
        reached, now = self._seconds()
        with self._simulation.recorder.timeline() as timeline:
            timeline.host += max(1e-6, (reached - now) / 2) if reached > now else 0
        return reached <= now

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds. Its errors are those of torch."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._number is None or end._number is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        (first, now) = self._seconds()
        (last, _) = end._seconds()
        if max(first, last) > now:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (last - first)


@replaces("torch.cuda:Stream", "__new__")
def _new_stream(simulation: Simulation, *_: object, **__: object) -> Stream:
    return Stream(simulation, simulation.recorder.streams.new_stream())


@replaces("torch.cuda:Event", "__new__")
def _new_event(
    simulation: Simulation, _: object, __: object, enable_timing: bool = False, *a: Any, **kw: Any
) -> Event:
    return Event(simulation, enable_timing)


@replaces(_CUDA, "default_stream")
def _default_stream(simulation: Simulation, *_: object, **__: object) -> Stream:
    return Stream(simulation, 0)


@replaces(_ACCELERATOR, "current_stream")
@replaces(_CUDA, "current_stream")
def _current_stream(simulation: Simulation, *_: object, **__: object) -> Stream:
    return Stream(simulation, simulation.recorder.streams.current)


@replaces(_ACCELERATOR, "set_stream")
@replaces(_CUDA, "set_stream")
def _set_stream(simulation: Simulation, _: object, stream: Stream) -> None:
    simulation.recorder.streams.current = stream.cuda_stream


@replaces(_ACCELERATOR, "synchronize")
@replaces(_CUDA, "synchronize")
def _synchronize(simulation: Simulation, *_: object, **__: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        simulation.recorder.streams.wait_for_the_card()
