"""The kinds of tensor that take memory in training, and their colours. See `drygpu/trace.py`."""

from drygpu.trace import (
    ACTIVATIONS,
    BUCKETS,
    COLORS,
    GATHERED,
    GRADIENTS,
    KINDS,
    KV_CACHE,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
)

__all__ = [
    "ACTIVATIONS",
    "BUCKETS",
    "COLORS",
    "GATHERED",
    "GRADIENTS",
    "KINDS",
    "KV_CACHE",
    "OPTIMIZER_STATE",
    "PARAMETERS",
    "TEMPORARIES",
]
