"""The seconds of one kernel, from its sizes, its dtype and how its tensors are laid out."""

import math

from drygpu.cards import Card
from drygpu.clock import speeds
from drygpu.trace import TracedOperator, Work, dtype_name

_TILE = 64


def kernel_seconds(operator: TracedOperator, card: Card) -> float:
    """The seconds of one call of an operator that runs on the GPU's multiprocessors."""
    work = operator.work
    dtype = dtype_name(operator.dtype)
    bandwidth = card.bandwidth_bytes_per_sec * card.shares.bandwidth
    traffic = work.passes * operator.bytes_moved / operator.calls / bandwidth
    if work.kind in speeds.MEMORY_KERNELS:
        share, elements_a_cycle = speeds.MEMORY_KERNELS[work.kind]
        arithmetic = work.sizes[0] / elements_a_cycle / _cycles_per_sec(card)
        return work.launches * speeds.KERNEL_SECONDS + max(traffic / share, arithmetic)
    flops = operator.flops / operator.calls
    if work.kind == "attention":
        arithmetic = _attention_seconds(operator, card)
    elif work.kind == "depthwise":
        arithmetic = flops / speeds.DEPTHWISE_FLOPS / _cycles_per_sec(card)
    else:
        arithmetic = flops * _padding(work, dtype, card) / _matmul_rate(work, dtype, card)
    # Reading and computing overlap, but not perfectly: two equal times come to 1.4 times one.
    return work.launches * speeds.MATMUL_SECONDS + math.hypot(arithmetic, traffic)


def _cycles_per_sec(card: Card) -> float:
    """The cycles per second of all multiprocessors together, at 2 FLOPs per float32 core."""
    cores = 64 if card.generation <= (8, 0) else 128
    return card.peak("float32") / (2 * cores)


def _matmul_rate(work: Work, dtype: str, card: Card) -> float:
    shares = card.shares
    peak = card.peak(dtype)
    uses_float32_cores = peak == card.peak("float32") and dtype != "tf32"
    if uses_float32_cores or dtype == "float64":
        rate = peak * shares.float32
    else:
        rate = peak * (shares.float8 if dtype.startswith("float8") else shares.half)
        if not work.is_aligned:  # the fast kernels load 16 bytes at a time
            rate = min(rate, speeds.UNALIGNED_FLOPS * _cycles_per_sec(card))
    return rate * speeds.CONVOLUTION_SHARE if work.kind == "convolution" else rate


def _padding(work: Work, dtype: str, card: Card) -> float:
    """A matmul computes whole tiles of its result. This is their area, over the result's own."""
    tile = card.shares.float32_tile if dtype == "float32" else _TILE
    padding = 1.0
    for size in filter(None, work.sizes[:2]):
        step = tile if size >= _TILE else 8
        padding *= math.ceil(size / step) * step / size
    return padding


def _attention_seconds(operator: TracedOperator, card: Card) -> float:
    (keys, head_size) = operator.work.sizes
    dtype = dtype_name(operator.dtype)
    shares = card.shares
    kernel = next((name for name in ("cudnn", "efficient") if name in operator.name), "flash")
    share = {"flash": shares.flash, "cudnn": shares.cudnn}.get(kernel)
    rate = card.peak("float16") * (share or shares.flash * speeds.EFFICIENT_SHARE)
    if dtype not in ("float16", "bfloat16"):
        rate = min(rate, card.peak("float32") * shares.float32)
    rate *= speeds.NARROW_HEADS[kernel] if head_size <= 64 else 1
    flops = operator.flops / operator.calls
    flops *= 1.25 if "backward" in operator.name else 1  # it computes the scores again
    if operator.is_causal:  # it skips the masked half
        return flops / 2 * (1 + speeds.EXTRA_KEYS_IF_CAUSAL / keys) / rate
    return flops * (1 + speeds.EXTRA_KEYS / keys) / rate


def copy_seconds(operator: TracedOperator, card: Card) -> float:
    """The seconds of a copy over PCIe. Pageable memory goes through a pinned buffer on the way."""
    nbytes, is_pinned = operator.work.sizes
    share = speeds.PINNED_SHARE if is_pinned else speeds.PAGEABLE_SHARE
    return speeds.COPY_SECONDS + nbytes / (share * card.pcie_bytes_per_sec)
