"""What to change when a run does not fit, from what is alive at its peak."""

from collections.abc import Iterator

from drygpu.cards import find
from drygpu.report import MemoryVerdict, Report
from drygpu.trace import (
    ACTIVATIONS,
    BUCKETS,
    GATHERED,
    GRADIENTS,
    KV_CACHE,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
    dtype_name,
)
from drygpu.units import si

_WORTH_SAYING = 0.1  # of the peak
_COMMON_CARDS = "4090", "A100", "L40S", "H100", "H200", "B200"


def memory_advice(report: Report, memory: MemoryVerdict) -> Iterator[str]:
    usable = memory.usable_bytes
    worth = _WORTH_SAYING * report.peak_bytes
    most = {kind: max(series) for kind, series in report.timeline.items()}
    state = sum(most.get(kind, 0) for kind in (PARAMETERS, GRADIENTS, OPTIMIZER_STATE))
    passing = [tensor for tensor in report.tensors if tensor.kind in (ACTIVATIONS, TEMPORARIES)]
    update = sum(tensor.nbytes for tensor in passing if "_foreach" in tensor.operator)
    per_batch = sum(tensor.nbytes for tensor in passing) - update
    scores = sum(
        tensor.nbytes
        for tensor in passing
        if len(tensor.shape) > 2 and tensor.shape[-1] == tensor.shape[-2] >= 512
    )
    for line, nbytes in report.unused_graphs.items():
        if nbytes > worth:
            yield (
                f"The call at {line} keeps {si(nbytes, 'B')} for a backward pass that never comes. "
                "Run an evaluation under torch.no_grad()."
            )
    if report.at_peak.get(KV_CACHE, 0) > worth:
        cache = si(report.at_peak[KV_CACHE], "B")
        yield f"The KV cache takes {cache}. It shrinks with fewer sequences, or shorter ones."
    if report.at_peak.get(GATHERED, 0) > 2 * worth:
        gathered = si(report.at_peak[GATHERED], "B")
        yield f"{gathered} is gathered at once. Call fully_shard on each block by itself."
    elif report.at_peak.get(BUCKETS, 0) > worth and GATHERED not in most:
        buckets = si(report.at_peak[BUCKETS], "B")
        yield f"DDP's buckets take {buckets}. gradient_as_bucket_view=True saves that copy."
    if state > usable:
        yield (
            f"The weights, gradients and optimizer state alone take {si(state, 'B')}, so no batch "
            "is small enough. Shard them over more cards, train fewer weights (LoRA), or keep "
            "them in fewer bits."
        )
    elif per_batch > worth:
        yield (
            f"{si(per_batch, 'B')} grows with the batch. Use smaller micro-batches, and accumulate "
            "their gradients. --largest finds the size."
        )
    if report.at_peak[ACTIVATIONS] > 2 * worth:
        kept = si(report.at_peak[ACTIVATIONS], "B")
        yield f"Activation checkpointing would recompute most of the {kept} of activations."
    if scores > worth:
        yield (
            f"{si(scores, 'B')} looks like attention scores. The fused kernels of "
            "F.scaled_dot_product_attention do not store them."
        )
    in_float32 = sum(
        x.flops for x in report.operators if dtype_name(x.dtype) in ("float32", "tf32")
    )
    if per_batch > worth and in_float32 > report.flops / 2:
        yield "Most matmuls are in float32. torch.autocast keeps many activations in 16 bits."
    if update > worth:
        yield f"The optimizer's temporaries take {si(update, 'B')}. With fused=True it has none."
    for name in _COMMON_CARDS:
        if find(name).total_bytes >= max(memory.needed_bytes, 1.1 * memory.total_bytes):
            yield f"A card with more memory would hold it: --card {name}."
            return
