"""torch.profiler, with the simulated clock's times in place of those that it would collect."""

import json
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from drygpu import trace
from drygpu.clock.chrome import chrome_trace, kernel_name, on_the_host
from drygpu.clock.timeline import Span
from drygpu.engine.simulation import Simulation, replaces
from drygpu.files import diversion
from drygpu.standins.cuda import answer
from drygpu.trace import Work

_AUTOGRAD = "torch.autograd.profiler"
answer(_AUTOGRAD, "_prepare_profiler _toggle_collection_dynamic _kineto_step")
answer("torch.autograd", "_add_metadata_json")
_BOTH = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
answer("torch.autograd", "_supported_activities", _BOTH)


class _Results:
    def __init__(self, spans: list[Span], card: str) -> None:
        self.spans = spans
        self.card = card


@replaces(_AUTOGRAD, "_enable_profiler")
def _start(simulation: Simulation, *_: object) -> None:
    with simulation.recorder.timeline() as timeline:
        timeline.spans = []
        simulation.recorder.is_profiling = True


@replaces(_AUTOGRAD, "_disable_profiler")
def _stop(simulation: Simulation, _: object) -> _Results:
    with simulation.recorder.timeline() as timeline:
        spans = timeline.spans
        timeline.spans = None
        simulation.recorder.is_profiling = False
    return _Results(spans or [], getattr(simulation.card, "name", ""))


@replaces(f"{_AUTOGRAD}:profile", "__exit__")
def _exit(_: object, original: Any, profile: Any, *exception: Any) -> Any:
    """Give this object methods of its own, so that it can be read after the block too."""
    result = original(profile, *exception)
    if isinstance(results := getattr(profile, "kineto_results", None), _Results):
        profile._parse_kineto_results = lambda *_, **__: _function_events(profile, results.spans)
        profile.export_chrome_trace = lambda path, *_, **__: _export(results, path)
    return result


@replaces(f"{_AUTOGRAD}:profile", "_parse_kineto_results")
def _parse(_: object, __: object, profile: Any, results: _Results, **___: object) -> Any:
    return _function_events(profile, results.spans)


@replaces("torch.profiler:profile", "export_chrome_trace")
def _export_for_real(_: object, original: Any, profiler: Any, path: Any, **kwargs: Any) -> Any:
    return original(profiler, diversion.for_a_result(path), **kwargs)


def _export(results: _Results, path: str) -> None:
    with open(diversion.for_a_result(path), "w", encoding="utf-8") as file:
        json.dump(chrome_trace(results.spans, results.card), file)


def _function_events(profile: Any, spans: list[Span]) -> list[FunctionEvent]:
    origin = spans[0].called if spans else 0
    events = list[FunctionEvent]()

    def add(name: str, start: float, end: float, **more: Any) -> FunctionEvent:
        times = dict(start_us=1e6 * (start - origin), end_us=1e6 * (end - origin))
        same = dict(trace_name=name, overload_name="", stack=[], use_device=profile.use_device)
        events.append(FunctionEvent(len(events), name, 0, **times, **same, **more))
        return events[-1]

    for span in on_the_host(spans):
        operator = span.operator
        shapes = span.operator.shapes if profile.record_shapes else ()
        event = add(
            operator.name.partition(".")[0] if "::" in operator.name else operator.name,
            span.called,
            span.returned,
            input_shapes=[list(shape) for shape in shapes],
            flops=operator.flops,
            is_user_annotation=operator.work.kind == trace.RANGE_START,
        )
        if span.end > span.start and profile.use_device:
            event.append_kernel(kernel_name(span), 0, 1e6 * (span.end - span.start))
            on_the_card = dict(device_type=DeviceType.CUDA, device_resource_id=operator.stream)
            add(kernel_name(span), span.start, span.end, input_shapes=[], **on_the_card)
    return sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end))


@replaces(f"{_AUTOGRAD}:record_function", "__enter__")
def _open_a_range(simulation: Simulation, original: Any, marker: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and simulation.recorder.is_profiling:
        marker.is_in_the_profile = True
        simulation.recorder.add_mark(marker.name, Work(trace.RANGE_START), 0, "")
    return original(marker)


@replaces(f"{_AUTOGRAD}:record_function", "__exit__")
def _close_a_range(simulation: Simulation, original: Any, marker: Any, *exception: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and vars(marker).pop("is_in_the_profile", False):
        simulation.recorder.add_mark(marker.name, Work(trace.RANGE_END), 0, "")
    return original(marker, *exception)
