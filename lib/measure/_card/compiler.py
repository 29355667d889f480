"""torch.compile on the card: Inductor plans the buffers, and its kernels do nothing.

Inductor writes a Python wrapper that allocates and frees each buffer, and calls kernels between.
We have it write the one for a CPU, and run that. So no C++ compiler is needed.
"""

import gc
import itertools
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    reset_code,
    set_code_exec_strategy,
)
from torch._dynamo import convert_frame, exc, pgo
from torch._dynamo.types import ConvertFrameReturn
from torch.utils._pytree import tree_leaves

from lib.measure._card import lines
from lib.measure._card.replacements import THREAD, attribute, replaces
from lib.measure._card.tensors import CARD, contents_of, tensors_in

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

_TICK_SECONDS = 10
_VIEWS = DispatchKeySet(DispatchKey.ADInplaceOrView) | DispatchKeySet(DispatchKey.AutogradCPU)
_INDUCTOR: dict[str, Any] = {
    "fx_graph_cache": False,
    "size_asserts": False,
    "alignment_asserts": False,
}
_INDUCTOR |= {"compile_threads": 1, "cpp_wrapper": False, "max_autotune": False}
_AUTOGRAD = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}


@replaces(torch._TorchCompileInductorWrapper, "__call__")
def _compile(
    simulation: "Simulation", _: object, backend: Any, graph: Any, inputs: Any, **__: Any
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    made = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    if not any(x.device == CARD for x in tensors_in(made)):
        return graph.forward  # the host's work must give real results
    if backend.config.get("triton.cudagraphs"):
        simulation.doubt = "CUDA graphs are not simulated, so torch.compile ran eagerly."
        return graph.forward
    simulation.note("torch.compile is simulated with Inductor's fusions for a CPU.")
    try:
        with _kernels_that_do_nothing():
            return compile_fx(graph, inputs, config_patches=_INDUCTOR)
    except Exception as error:
        if isinstance(error, exc.RestartAnalysis):
            raise
        _doubt(simulation, error)
        return graph.forward


@replaces(convert_frame.CatchErrorsWrapper, "__call__")
def _trace(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        if not simulation.doubt:
            return original(*args, **kwargs)
    except exc.TorchDynamoException as error:
        _doubt(simulation, error)
    finally:
        if simulation.has_compiler_garbage:  # whose cycles hold a frame's tensors, for a while
            simulation.has_compiler_garbage = False
            gc.collect()
    return ConvertFrameReturn(apply_to_code=False)  # so it runs eagerly, this time


@replaces(convert_frame.ConvertFrameAssert, "__call__")
def _convert(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> Any:
    def tick() -> None:
        for ticks in itertools.count(1):
            if done.wait(_TICK_SECONDS):
                return
            seconds = ticks * _TICK_SECONDS
            print(f"Simulating torch.compile: {seconds} s so far", file=sys.stderr, flush=True)

    simulation.compiled.add(args[1].f_code)
    simulation.has_compiler_garbage = True
    done = threading.Event()
    threading.Thread(target=tick, daemon=True).start()
    try:
        return original(*args, **kwargs)
    finally:
        done.set()


@replaces(exc.Unsupported, "__init__")
def _graph_break(
    simulation: "Simulation", original: Any, error: Any, *args: Any, **kwargs: Any
) -> None:
    """One that our own code causes would not happen on a real card, and it changes the buffers."""
    original(error, *args, **kwargs)
    for frame in list(getattr(error, "real_stack", None) or [])[-1:]:
        passes_a_call_on = re.search(r"\b(func|original)\(", frame.line or "")
        if Path(frame.filename).parent == Path(__file__).parent and not passes_a_call_on:
            _doubt(simulation, error)


def forget(compiled: set[CodeType]) -> None:
    """Or it would count against the limit on recompiling, and make later shapes dynamic."""
    if compiled:
        pgo.reset_code_state()
    while compiled:
        reset_code(compiled.pop())


def _doubt(simulation: "Simulation", error: Exception) -> None:
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
    simulation.doubt = f"torch.compile could not be followed, so it ran eagerly ({reason})."


@contextmanager
def _kernels_that_do_nothing() -> Iterator[None]:
    from torch._inductor import cpp_builder, cpu_vec_isa
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    guards = torch._C._dynamo.guards
    with ExitStack() as stack:
        # The wrapper must never get into the reader's own cache.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=lines.COMPILED_FOLDER))
        stack.enter_context(temporary_cache_dir(folder))
        stack.enter_context(torch._functorch.config.patch(_AUTOGRAD))
        for owner, name, value in [
            (AsyncCompile, "cpp_pybinding", lambda _, types, source: partial(_kernel, types)),
            (THREAD, "in_the_compiler", True),
            (guards, "_empty_strided_cpu", _buffer),
            (guards, "_reinterpret_tensor", _reinterpret),
            (cpu_vec_isa, "valid_vec_isa_list", list),
            *((cpp_builder, name, bool) for name in ("is_gcc", "is_clang", "is_msvc_cl")),
        ]:
            stack.enter_context(attribute(owner, name, value))
        yield


def _kernel(types: list[str], *args: Any) -> None:
    for kind, contents in zip(types, map(contents_of, args), strict=False):
        if contents and not kind.startswith("const"):
            contents.values = None
    if simulation := THREAD.simulation:
        with torch._C.DisableTorchFunction():
            simulation.recorder.add_kernel(
                "inductor::fused", sum(x.nbytes for x in tensors_in(args))
            )


def _buffer(shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=CARD)


def _reinterpret(x: Tensor, shape: Any, stride: Any, offset: int = 0) -> Tensor:
    """Autograd must not take it for a view."""
    with torch._C._ExcludeDispatchKeyGuard(_VIEWS):
        return x.as_strided(shape, stride, x.storage_offset() + offset)


def never_compile_this_package() -> None:
    """Between its graphs, Dynamo compiles each function that is called, and would take ours."""
    from lib.measure._card.functions import CudaMode
    from lib.measure._watch import Watch

    def skip(code: CodeType, below: Any = _FrameAction.DEFAULT) -> None:
        set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, below))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith(f"{__package__}.") else []:
            for each in vars(value).values() if isinstance(value, type) else [value]:
                each = getattr(each, "__wrapped__", getattr(each, "fget", each))
                if isinstance(each, FunctionType) and each.__module__ == name:
                    skip(each.__code__)
    for handler in (Watch.__torch_dispatch__, CudaMode.__torch_function__):
        skip(handler.__code__, below=_FrameAction.SKIP)
