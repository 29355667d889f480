"""Autocast for the host's tensors, while the CPU's own autocast stands in for CUDA's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from drygpu.engine.context import THREAD

SPARE_DEVICE = "xpu"  # whose state holds what the user asked of `autocast("cpu")`


def is_needed() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled(SPARE_DEVICE)


@contextmanager
def applied() -> Iterator[None]:
    """For one call on the host's tensors, the CPU's autocast is as the user set it."""
    enabled = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu")
    try:
        THREAD.in_the_hosts_autocast = True
        torch.set_autocast_enabled("cpu", torch.is_autocast_enabled(SPARE_DEVICE))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype(SPARE_DEVICE))
        yield
    finally:
        THREAD.in_the_hosts_autocast = False
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)
