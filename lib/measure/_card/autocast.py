"""Make `torch.autocast("cuda")` drive the CPU's autocast, with CUDA's rules."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.library import _scoped_library

from lib.measure._card.kernels import HALF
from lib.measure._card.replacements import THREAD, replaces
from lib.measure._card.tensors import with_each_tensor

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

_KEY = DispatchKey.AutocastCPU
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)

# Where CUDA's autocast differs from the CPU's, as listed in ATen/autocast_mode.h.
_RUN_IN_HALF = "einsum mv addmv addr linalg_multi_dot lstm_cell gru_cell"
_RUN_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot tensordot scatter_add"
_RUN_IN_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm cosine_similarity dist pdist renorm logsumexp upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d"""
_RETURN_FLOAT32 = (
    "softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList linalg_vector_norm"
)
# Only a CPU runs these in float32. So CUDA's cross-entropy takes its log-softmax in 16 bits.
_LEFT_ALONE = """cross_entropy_loss avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d"""


def _cast(dtype: torch.dtype | None, op: Any, *args: Any, **kwargs: Any) -> Any:
    def cast(x: Tensor) -> Tensor:
        target = dtype or torch.get_autocast_dtype("cpu")
        return x.to(target) if x.dtype in (*HALF, torch.float32) else x

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
        return op(*with_each_tensor(cast, args), **kwargs)


def _promote(op: Any, *args: Any, **kwargs: Any) -> Any:
    dtypes = [x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()]
    return _cast(max(dtypes, key=lambda x: x.itemsize, default=torch.float32), op, *args, **kwargs)


def _return_float32(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.dtype in HALF and not any(isinstance(arg, torch.dtype) for arg in args):
        kwargs = {"dtype": torch.float32, **kwargs}
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
        return op(x, *args, **kwargs)


_RULES: dict[str, Callable[..., Any] | None] = {
    _RUN_IN_HALF: partial(_cast, None),
    _RUN_IN_FLOAT32: partial(_cast, torch.float32),
    _RETURN_FLOAT32: _return_float32,
    _RUN_IN_THE_WIDEST: _promote,
    _LEFT_ALONE: None,
}


def _apply(rule: Any, cpus_rule: Any, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    on_cuda = THREAD.simulation and THREAD.simulation.card
    with torch._C.DisableTorchFunction():
        if on_cuda and rule:
            return rule(op, *args, **kwargs)
        if cpus_rule and not on_cuda:
            return cpus_rule.call_boxed(keys, *args, **kwargs)
        return op.redispatch(keys & _BELOW, *args, **kwargs)


@contextmanager
def registered() -> Iterator[None]:
    with _scoped_library("aten", "IMPL") as library:
        for name, rule in ((name, _RULES[names]) for names in _RULES for name in names.split()):
            base, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            cpus_rule = op.has_kernel_for_dispatch_key(_KEY) and torch.library.get_kernel(op, _KEY)
            if not op.has_kernel_for_dispatch_key(DispatchKey.AutocastCUDA):
                rule = None
            if rule or cpus_rule:
                with warnings.catch_warnings(action="ignore"):  # that this overrides the CPU's
                    library.impl(
                        op, partial(_apply, rule, cpus_rule, op), _KEY.name, with_keyset=True
                    )
        yield


@replaces(torch.autocast, "__init__")
def _make(
    simulation: "Simulation", original: Any, self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    original(self, device_type, *args, **kwargs)
    from_torch = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
    if device_type == "cpu" and not (simulation.for_account or from_torch):
        self.device = "xpu"  # the reader's autocast("cpu") must not reach the card


@replaces(torch.autocast, "__enter__")
def __enter__(_: object, original: Any, self: Any) -> Any:
    if self.device == "cuda":
        self.cpus_state = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        _set_the_cpus(self._enabled, self.fast_dtype)
    return original(self)


@replaces(torch.autocast, "__exit__")
def __exit__(_: object, original: Any, self: Any, *exception: Any) -> Any:
    if self.device == "cuda" and hasattr(self, "cpus_state"):
        _set_the_cpus(*self.cpus_state)
    return original(self, *exception)


def _set_the_cpus(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
