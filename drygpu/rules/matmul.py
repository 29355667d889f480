"""Matrix products. Each multiply-add is two FLOPs."""

from typing import Any

import torch
from torch import Tensor

from drygpu.rules.arguments import Call
from drygpu.rules.rule import entry, reads_each_input, written_bytes
from drygpu.trace import Work


def _product(a: Tensor, b: Tensor) -> int:
    """Each element of `a` is multiplied by one element in every column of `b`."""
    values_per_element = 2 if a.dtype == torch.float4_e2m1fn_x2 else 1
    return 2 * values_per_element * a.numel() * (b.shape[-1] if b.ndim > 1 else 1)


def _matmul(call: Call) -> int:
    return _product(*call.tensors[:2])


def _add_matmul(call: Call) -> int:
    """The first tensor is added to the product of the next two."""
    return _product(*call.tensors[1:3])


def _traffic(call: Call) -> int:
    """An empty product reads no weights, as for an expert that got no token."""
    return reads_each_input(call) if written_bytes(call) else 0


def _contiguous_copies(call: Call) -> int:
    """BLAS needs whole rows or whole columns. The gradient of `.sum()`, for one, has neither."""

    def suits_blas(matrix: Tensor) -> bool:
        rows, columns = matrix.shape[-2:]
        down, across = matrix.stride()[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))

    return sum(x.nbytes for x in call.tensors[-2:] if not suits_blas(x))


def _adds_a_bias(call: Call) -> bool:
    """cuBLASLt adds a vector in the matmul's own kernel, unless the weight is a vector too."""
    return call["self"].ndim == 1 and min(call["mat2"].shape) > 1


def _work(call: Call) -> Work:
    a, b = [x for x in call.tensors if x.ndim > 1][-2:] if "add" in call.name else call.tensors[:2]
    lengths = (*a.stride(), *b.stride(), b.shape[-1])
    is_aligned = all(length <= 1 or length * a.itemsize % 16 == 0 for length in lengths)
    return Work("matmul", (a.shape[-2], b.shape[-1]), is_aligned=is_aligned)


def _added(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch 2.11's meta kernel mistakes `out_dtype` for a factor."""
    if not op._overloadname.startswith("dtype"):
        return op(x, *args, **kwargs)
    a, b, dtype = args
    out = kwargs.get("out")
    factors = {name: value for name, value in kwargs.items() if name != "out"}
    result = op.overloadpacket.default(x.to(a.dtype), a, b, **factors).to(dtype)
    return result if out is None else out.resize_(result.shape)


_GEMM: dict[str, Any] = dict(work=_work, traffic=_traffic, uses_cublas=True, one_dtype=True)
_COPIES = dict(cuda_scratch=_contiguous_copies, cpu_scratch=_contiguous_copies)
entry("mm", flops=_matmul, **_GEMM, **_COPIES)
entry("addmm", meta=_added, flops=_add_matmul, through_cublaslt=_adds_a_bias, **_GEMM, **_COPIES)
entry("bmm", flops=_matmul, cuda_scratch=_contiguous_copies, **_GEMM)
entry("mv dot", flops=_matmul, uses_cublas=True)
entry("baddbmm", flops=_add_matmul, work=_work, uses_cublas=True)
entry("addbmm addmv _addmm_activation", flops=_add_matmul, uses_cublas=True)
entry("vdot _int_mm", flops=_matmul)
entry("_scaled_mm _scaled_mm_v2", flops=_matmul, least_capability=(8, 9))
entry("_scaled_addmm", flops=_add_matmul, least_capability=(8, 9))
entry("addr", flops=lambda call: 2 * call.result.numel())
entry("_foreach_mm", flops=lambda call: sum(map(_product, call["self"], call["mat2"])))
# These have a gradient of their own, so torch shows them whole, but they only call matmuls.
entry("_trilinear", only_calls_others=True)
entry("_euclidean_dist", only_calls_others=True)


def _grouped(call: Call) -> int:
    """Groups divide up an axis of any 2-D operand, so only two 3-D ones multiply the work."""
    a, b = call.tensors[:2]
    return _product(a, b) // (len(a) if a.ndim > b.ndim else 1)


def _grouped_result(op: Any, a: Tensor, b: Tensor, offs: Any = None, *args: Any, **kw: Any) -> Any:
    """torch's meta kernel takes only bfloat16, though the real ones take any float."""
    if a.dtype == torch.bfloat16:
        return op(a, b, offs, *args, **kw)
    groups = (len(a if offs is None else offs),) if a.ndim == b.ndim else ()
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


entry("_grouped_mm", flops=_grouped, meta=_grouped_result)
entry("_scaled_grouped_mm _scaled_grouped_mm_v2", flops=_grouped)


def _linear_backward(call: Call) -> int:
    """One matmul for the input's gradient, and one for the weight's."""
    matmuls = sum(call.get("output_mask", [True])[:2])
    return 2 * call["grad_output"].numel() * call["weight"].shape[-1] * matmuls


entry(
    """linear mkldnn_linear _mixed_dtypes_linear _dyn_quant_matmul_4bit _weight_int8pack_mm
    _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros""",
    flops=lambda call: 2 * call.tensors[0].numel() * call.result.shape[-1],
)
entry(
    """linear_backward
    mkldnn_linear_backward mkldnn_linear_backward_input mkldnn_linear_backward_weights""",
    flops=_linear_backward,
)
