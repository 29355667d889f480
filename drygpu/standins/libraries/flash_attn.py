"""flash-attn cannot be installed without a GPU, so this file takes its place.

Its main functions call torch's own copy of the same kernel.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from drygpu import lines
from drygpu.bypass import undisguised
from drygpu.engine import values
from drygpu.engine.simulation import current
from drygpu.rules.arguments import HALF

_NAMES = "flash_attn", "flash_attn.flash_attn_interface"


def _attend(q: Tensor, k: Tensor, v: Tensor, lengths: Any, dropout: float, causal: bool) -> Tensor:
    simulation = current()
    if q.dtype not in HALF:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if simulation and simulation.dispatch:
        if not simulation.dispatch.card.flash_attention:
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        simulation.dispatch.needs_flash_attention = True
        simulation.note("flash-attn is taken to be installed. A sliding window saves no time here.")
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, dropout, causal, False)[0]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: object,
    **__: object,
) -> Tensor:
    return _attend(q, k, v, (None, None, q.shape[1], k.shape[1]), dropout_p, causal)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: object,
    **__: object,
) -> Tensor:
    """Its FLOPs follow from where the sequences start. Unknown ones are taken to be the longest."""

    def starts(given: Tensor, longest: int) -> Tensor:
        with undisguised():
            if values.is_known(given):
                return values.real(given)
            return torch.arange(len(given), dtype=given.dtype, device="cpu") * longest

    longest = int(max_seqlen_q), int(max_seqlen_k)
    lengths = *map(starts, (cu_seqlens_q, cu_seqlens_k), longest), *longest
    return _attend(q, k, v, lengths, dropout_p, causal)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    (q, k, v) = qkv.unbind(1)
    starts = cu_seqlens
    longest = max_seqlen
    return flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, *args, **kwargs)


class _Finder:
    """It answers a simulating thread's import. A library that only asks does not find it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = self
        if name not in _NAMES or not current():
            return None
        only_asks = any(frame.f_code is find_spec.__code__ for frame in lines.frames())
        return None if only_asks else ModuleSpec(name, loader, is_package=True)

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        functions = {name: x for name, x in globals().items() if name.startswith("flash_attn_")}
        vars(module).update(functions, __version__="2.8.3")


@contextmanager
def in_the_block(_: object) -> Iterator[None]:
    finder: Any = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in _NAMES:
            if getattr(sys.modules.get(name), "__loader__", None) is finder:
                del sys.modules[name]
