"""Refuse a run that cannot fit, by the lecture's formulas, before anything is allocated.

The count leaves out what is small or uncertain, so that a run that can fit is not refused.
"""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from drygpu.units import si
from lib.predict.napkin import transformer_parameters
from lib.predict.peak import worst_moment

_BYTES_OF_OBJECTS_IN_A_BLOCK = 100_000  # modules, tensors and autograd's nodes, at any width
_BYTES_FOR_A_TOKEN_IN_A_BATCH = 24  # in int64: the window, the input and the target


def require_room(options: Namespace, device: torch.device, dtype: torch.dtype, ranks: int) -> None:
    shape, context = options.shape, options.context
    parameters = transformer_parameters(shape)
    tokens = options.batch_size // (ranks * options.accumulate) * context
    precision = "float32" if dtype == torch.float32 else "autocast" if ranks == 1 else "16-bit"
    activations = sum(worst_moment(shape, tokens, context, precision, False, False).values())
    # Weights and two moments are always alive. Gradients come as the activations go.
    step = 12 * parameters // ranks + max(4 * parameters // ranks, activations)
    on_host = max(4 * parameters, 0 if device.type == "cuda" else step)  # the model is built there
    on_host += shape.layers * _BYTES_OF_OBJECTS_IN_A_BLOCK
    on_host += options.batch_size * context * _BYTES_FOR_A_TOKEN_IN_A_BATCH
    advice = "Raise --accumulate" if activations > 16 * parameters else "Use a smaller model"
    if device.type == "cuda":
        _require(step, torch.cuda.mem_get_info(device)[0], "the GPU's memory", advice)
    _require(on_host, _available_on_host(), "memory", f"{advice}, or lower --batch-size")


def _require(needed: int, available: int, where: str, advice: str) -> None:
    if needed > available:
        raise ValueError(
            f"this run needs at least {si(needed, 'B')} of {where}, "
            f"and {si(available, 'B')} is available. {advice}"
        )


def _available_on_host() -> int:
    """This process's share of the free memory and swap, within any limit that was set on it."""
    available = psutil.virtual_memory().available
    with suppress(OSError, RuntimeError):  # Windows raises if its performance counters are off
        available += psutil.swap_memory().free
    with suppress(OSError, ValueError):  # a container's limit. With none, the file says "max"
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    available //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if sys.platform == "linux":  # ulimit -v
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            available = min(available, max(0, limit - process.memory_info().vms))
    return available
