"""Load the stand-ins. If torch lacks a private name, only the feature that needs it is refused.

A file in `_ALWAYS` needs no such care. When one of its functions is gone, code that would have
called that function fails by itself, as it would on any machine with no GPU.
"""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from drygpu import patches
from drygpu.engine.simulation import Simulation, replaces
from drygpu.standins import libraries

_ALWAYS = "cuda streams times loaders models numbers default_type unsupported".split()
# For each other file: the feature, and the functions through which code starts to use it.
_FEATURES = {
    "kernels": (
        "CUDA's choice of kernels",
        "torch.nn.functional",
        "scaled_dot_product_attention dropout rms_norm one_hot",
    ),
    "autocast": ("autocast", "torch:autocast", "__enter__"),
    "saving": ("torch.save and torch.load", "torch.serialization", "save load"),
    "profiler": ("torch.profiler", "torch.autograd.profiler:profile", "__init__"),
    "compiler": ("torch.compile", "torch", "compile"),
    "distributed": ("several ranks", "torch.distributed.distributed_c10d", "init_process_group"),
}
_LIBRARIES = {file.name for file in pkgutil.iter_modules(libraries.__path__)}
_broken: dict[str, str] = {}  # why a file could not be loaded


@cache
def load() -> list[ModuleType]:
    with suppress(ImportError):  # it keeps tables of torch's functions, which must be the real ones
        import_module("torch._dynamo")
    files = [import_module(f"{__package__}.{name}") for name in _ALWAYS]
    for name, (feature, owner, functions) in _FEATURES.items():
        try:
            files.append(import_module(f"{__package__}.{name}"))
        except (ImportError, AttributeError, OSError) as error:
            _broken[name] = str(error)
        replaces(owner, functions)(partial(_refuse_if_broken, name, feature))
    return files


def _refuse_if_broken(
    name: str, feature: str, simulation: Simulation, original: Any, *args: Any, **kwargs: Any
) -> Any:
    reason = _broken.get(name)
    for function, file in patches.SIMULATION.missing.items():
        if file == f"{__package__}.{name}":
            reason = reason or f"it has no {function}"
    if reason:
        raise simulation.refusal(
            f"needs {feature}, which cannot be simulated on torch {torch.__version__} ({reason})",
            "Your code is not at fault. Install the torch in requirements.txt, or update drygpu.",
        )
    return original(*args, **kwargs)


def load_a_library(name: str) -> ModuleType | None:
    return import_module(f"{libraries.__name__}.{name}") if name in _LIBRARIES else None


@contextmanager
def in_the_block(simulation: Simulation) -> Iterator[None]:
    """Enter the context manager `in_the_block` of each file that has one, now or on its import."""
    with ExitStack() as undo:
        entered: set[ModuleType] = set()

        def enter(file: ModuleType | None) -> None:
            if file and file not in entered and hasattr(file, "in_the_block"):
                entered.add(file)
                undo.enter_context(file.in_the_block(simulation))

        def enter_a_library(name: str) -> None:
            enter(load_a_library(name))

        for file in [*load(), libraries, load_a_library("flash_attn")]:  # which is never installed
            enter(file)
        for name in sorted(_LIBRARIES & sys.modules.keys()):
            enter_a_library(name)
        patches.SIMULATION.before_import.append(enter_a_library)
        undo.callback(patches.SIMULATION.before_import.remove, enter_a_library)
        yield


def unexpected_libraries() -> list[str]:
    """A sentence for each library that lacks a function for which we have a stand-in."""
    missing = patches.GUARDS.missing | patches.SIMULATION.missing
    by_library = {function.partition(".")[0]: function for function in reversed(missing)}
    return [
        f"This version of {library} has no {function}, so its use is not simulated."
        for library, function in sorted(by_library.items())
        if library != "torch"  # where `_refuse_if_broken` speaks, once the feature is used
    ]
