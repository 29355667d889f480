"""Seconds, and the best rates that a device is seen to reach."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from drygpu.instruments import is_simulating, real_seconds
from lib.measure._device import synchronize


# Not torch.utils.benchmark.Timer, which waits only for the current device, and warms up again
# before every run that it is asked to time singly.
def median_seconds(run: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """How long `run()` takes on `device`: the median of `repeats` runs."""
    # A simulated card's clock stands still while the host works.
    clock = real_seconds if is_simulating() and device.type != "cuda" else time.perf_counter
    run()  # warm up
    times = []
    for _ in range(repeats):
        synchronize(device)  # earlier work must not be billed to this run
        start = clock()
        run()
        synchronize(device)  # and this run must really have finished
        times.append(clock() - start)
    return statistics.median(times)


def matmul_ceiling(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The best FLOP/s of square matmuls of `dtype` on `device`, doubled until one takes 15 ms.

    Time sets the last size, because a dtype without hardware can be fifty times slower.
    """
    generator = torch.Generator().manual_seed(0)  # leaves the reader's random numbers alone
    best = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        x = torch.randn(size, size, generator=generator).to(device, dtype)
        seconds = median_seconds(partial(torch.mm, x, x), device, repeats=3)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.015 and size >= 512:  # a smaller one can be slow by chance
            break
    return best


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second on `device`, in a copy too large for most caches."""
    source = torch.ones(2**25 if device.type == "cpu" else 2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(partial(target.copy_, source), device)
