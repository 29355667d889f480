"""What real kernels allocate and meta ones do not, for the cases common in training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# These return one number, but in a storage with room for every element's loss.
_OVERSIZED = (aten.mse_loss, aten.smooth_l1_loss, aten.binary_cross_entropy, aten.soft_margin_loss)


def add_scratch(
    empty: Callable[..., Tensor], on_cuda: bool, op: Any, args: Any, result: Any
) -> Any:
    """Make the allocations that only the real kernel would, and return its real result.

    `empty(shape, dtype)` allocates on the card.
    """
    kind = op.overloadpacket
    if kind in _OVERSIZED and result.ndim == 0:
        result = empty(args[0].shape, result.dtype).as_strided((), ())
    if on_cuda and kind is aten.mkldnn_rnn_layer and torch.is_grad_enabled():
        # cuDNN keeps at least an LSTM's four gates and its cell, for each step.
        result = (*result[:3], empty([5 * result[0].nbytes], torch.uint8))
    extra = _cuda_scratch(kind, args) if on_cuda else _cpu_scratch(kind, args)
    if nbytes := _scratch(kind, args, result) or extra:
        empty([nbytes], torch.uint8)  # freed at once
    return result


def _cuda_scratch(kind: Any, args: tuple[Any, ...]) -> int:
    """Softmax's backward kernel first multiplies the gradient by the output."""
    return args[0].nbytes if kind is aten._softmax_backward_data else 0


def _scratch(kind: Any, args: tuple[Any, ...], result: Any) -> int:
    if kind in (aten.mm, aten.addmm):  # the gradient of .sum(), for one, must be made contiguous
        return sum(x.nbytes for x in args[-2:] if not _suits_blas(x))
    if kind in (aten.mse_loss, aten.smooth_l1_loss) and result.ndim == 0:
        return args[0].nbytes
    return 0


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _cpu_scratch(kind: Any, args: tuple[Any, ...]) -> int:
    if kind in (aten.add, aten.sub, aten.mul, aten.div):  # a CPU converts first, a GPU as it goes
        tensors = [x for x in args[:2] if isinstance(x, Tensor) and x.ndim]
        if len(tensors) == 2 and tensors[0].dtype != tensors[1].dtype:
            common = torch.promote_types(tensors[0].dtype, tensors[1].dtype)
            return sum(x.numel() for x in tensors if x.dtype != common) * common.itemsize
    elif kind is aten.native_batch_norm_backward:
        return args[1].nbytes
    elif kind is aten.native_layer_norm_backward and args[5] is not None:
        return 2 * torch.get_num_threads() * args[5].numel() * args[1].itemsize
    elif kind is aten._scaled_dot_product_flash_attention_for_cpu:
        return _attention_tiles(args[0], args[1], backward=False)
    elif kind is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        relaid = 0 if args[0].transpose(1, 2).is_contiguous() else args[0].nbytes
        return _attention_tiles(args[1], args[2], backward=True) + relaid
    return 0


def _attention_tiles(query: Tensor, key: Tensor, backward: bool) -> int:
    """Each thread works on a tile of the scores in float32, and has a 16-bit copy if need be."""
    queries = query.shape[-2]
    rows = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    tile = rows * min(key.shape[-2], 512) * (6 if query.itemsize == 2 else query.itemsize)
    column = rows * max(4, query.itemsize)
    if backward:
        return torch.get_num_threads() * 2 * tile + column
    return torch.get_num_threads() * (tile + column * (2 + query.shape[-1]))
