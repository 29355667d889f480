"""Loss functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drygpu.rules.arguments import Call
from drygpu.rules.rule import entry, ignores_its_first_input, written_bytes
from drygpu.trace import Work

_MSE_KEEPS_ITS_LOSSES = torch.__version__ < "2.16"


def _in_a_large_storage(call: Call, empty: Callable[..., Tensor], _: bool) -> Tensor:
    """The mean is one number, but it is left in the storage that held every element's loss."""
    if call.result.ndim:
        return call.result
    return empty(call["self"].shape, call.result.dtype).as_strided((), ())


def _unreduced(call: Call) -> int:
    return 0 if call.result.ndim else call["self"].nbytes


def _with_long_targets(op: Any, scores: Tensor, targets: Tensor, *args: Any) -> Any:
    if targets.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {targets.dtype}")
    return op(scores, targets, *args)


def _fill(call: Call) -> Work:
    return Work("elementwise", (call.result.numel(),), launches=2)


entry("binary_cross_entropy soft_margin_loss", real_result=_in_a_large_storage)
entry(
    "mse_loss smooth_l1_loss",
    real_result=_in_a_large_storage if _MSE_KEEPS_ITS_LOSSES else None,
    cuda_scratch=_unreduced,
    cpu_scratch=_unreduced,
)
entry(
    "nll_loss_forward",
    meta=_with_long_targets,
    traffic=ignores_its_first_input,
    counts_its_result=True,
)
# It fills its result with zeros, and uses only the shape of the log-probabilities.
entry("nll_loss_backward", traffic=written_bytes, work=_fill)
entry("_ctc_loss _ctc_loss_backward", mixes_devices=True)
