"""Make tensors on the card take the operators that CUDA would.

torch picks kernels by device, so while a card is in use we register our own choices with its
dispatcher. That reaches calls made from C++, which patching Python functions would miss.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DispatchKey
from torch.library import _scoped_library

from lib.datasheet import Card
from lib.measure._card.replacements import THREAD
from lib.measure._card.tensors import CARD, contents_of

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
_EFFICIENT_KERNEL_SHARES_HEADS = torch.__version__ >= "2.14"  # pytorch/pytorch#191085


def _attention_kernel(
    card: Card, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> str:
    """The rules of aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""
    allowed, size, capability = torch.backends.cuda, q.shape[-1], card.capability or (8, 0)
    if not (q.ndim == k.ndim == 4 and len(q) == len(k)):
        return "math"
    in_16_bits = card.flash_attention and q.dtype in HALF
    aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in (q, v))
    trains_wide_heads = q.requires_grad and size > 192 and (size <= 224 or dropout > 0)
    usable = {
        "flash": allowed.flash_sdp_enabled()
        and in_16_bits
        and mask is None
        and size == v.shape[-1] <= 256
        and not (causal and q.shape[-2] != k.shape[-2])
        and not (trains_wide_heads and capability in ((8, 6), (8, 9), (12, 0))),
        "efficient": allowed.mem_efficient_sdp_enabled()
        and aligned
        and (q.shape[1] == k.shape[1] or _EFFICIENT_KERNEL_SHARES_HEADS)
        and q.itemsize <= 4
        and (q.dtype != torch.bfloat16 or capability >= (8, 0)),
        "math": allowed.math_sdp_enabled(),
        "cudnn": allowed.cudnn_sdp_enabled()
        and in_16_bits
        and aligned
        and max(size, v.shape[-1]) <= 128
        and k.shape[-2] > 1
        and (dropout * 16).is_integer()
        and not (mask is not None and mask.requires_grad),
    }
    order = ["cudnn", *usable] if capability[0] in (9, 10) else list(usable)
    if kernel := next(filter(usable.get, order), None):
        return kernel
    raise RuntimeError("No available kernel. Aborting execution.")


def _attention(
    simulation: "Simulation",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    assert simulation.card
    call, size = (query, key, value, mask, float(dropout), causal), query.shape[-1]
    kernel = _attention_kernel(simulation.card, *call)
    if query.ndim == key.ndim == 4 and query.shape[1] != key.shape[1] and not enable_gqa:
        kernel = "math"  # which broadcasts one head, and refuses any other number
    if kernel in ("flash", "cudnn"):
        without_flash = replace(simulation.card, flash_attention=False)
        with suppress(RuntimeError):
            simulation.needs_flash_attention |= _attention_kernel(without_flash, *call) == "math"
    if kernel == "flash":
        q, k, v = (F.pad(x, (0, -size % 8)) if size % 8 else x for x in (query, key, value))
        mixed = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]
        return mixed[..., :size] if size % 8 else mixed
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if kernel == "math":
        written_out = aten._scaled_dot_product_attention_math
        return written_out(query, key, value, mask, dropout, causal, enable_gqa=enable_gqa)[0]
    bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[-2])
    fused = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return fused(query, key, value, bias, True, dropout, causal)[0]


def _dropout(_: object, x: Tensor, p: float, train: bool) -> Tensor:
    """CUDA keeps a mask of one byte an element; the CPU keeps one of floats."""
    return aten.native_dropout(x, p, train)[0] if train and p > 0 else x


class _FusedRMSNorm(torch.autograd.Function):
    """The allocations and traffic of CUDA's kernel, which keeps its input and a float32 a row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, axes: int) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-axes], dtype=torch.float32))
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, _), (to_x, to_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        x_gradient = (gradients[0] * x).contiguous() if to_x else None
        return x_gradient, torch.empty_like(weight) if to_weight else None, None


def _rms_norm(
    _: object, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    """The fused kernel takes one dtype, and the compiler makes a kernel of its own."""
    if (weight is not None and weight.dtype != x.dtype) or not contents_of(x):
        return aten._fused_rms_norm(x, shape, weight, eps)[0]  # on a CPU, this is written out
    return _FusedRMSNorm.apply(x, weight, len(shape))


def _one_hot(_: object, x: Tensor, classes: int = -1) -> Tensor:
    """The CPU's reads the values, to check them."""
    classes = int(x.max()) + 1 if classes == -1 else classes
    return x.new_zeros(*x.shape, classes).scatter_(-1, x.unsqueeze(-1), 1)


CHOICES: dict[Any, Callable[..., Tensor]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.one_hot.default: _one_hot,
}


def choose(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Real tensors, such as another thread's, must still get real results."""
    simulation = THREAD.simulation
    with torch._C.DisableTorchFunction():
        if simulation and x.device == CARD and (simulation.card or op is aten.one_hot.default):
            return CHOICES[op](simulation, x, *args, **kwargs)
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)


@contextmanager
def registered() -> Iterator[None]:
    with _scoped_library("aten", "IMPL") as library:
        for op in CHOICES:
            library.impl(op, partial(choose, op), "AutogradCPU")
            op._dispatch_cache.clear()  # the compiler's
        yield
    for op in CHOICES:
        op._dispatch_cache.clear()
