"""The FLOPs of each kind of operator. `_operators.py` says which operator is of which kind.

A fused kernel is counted as the matmuls that the same layer would run if it were written out. So a
backward kernel is counted only for the gradients that are wanted, and not for what it recomputes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Call(dict[str, Any]):
    """An operator's arguments by name; also its name, result, and tensor arguments in order."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        super().__init__(zip((each.name for each in op._schema.arguments), args, strict=False))
        self.update(kwargs)
        self.name: str = op.name()
        self.is_backward = "backward" in self.name
        self.result = result
        self.tensors = [each for each in args if isinstance(each, Tensor)]


def _gradients_wanted(inputs: int) -> list[bool]:
    """Whether autograd wants the gradient of each input of the operator now going backward.

    If a backward kernel is called by hand or by compiled code, all `inputs` gradients are wanted.
    """
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return [True] * inputs

    def wanted(parent: Any) -> bool:
        try:
            return parent is not None and torch._C._will_engine_execute_node(parent)
        except RuntimeError:  # raised for exactly the leaves that autograd.grad was asked about
            return True

    return [wanted(parent) for parent, _ in node.next_functions]


def _product(a: Tensor, b: Tensor) -> int:
    """Each element of `a` is multiplied by one element in every column of `b`."""
    values_per_element = 2 if a.dtype == torch.float4_e2m1fn_x2 else 1
    return 2 * values_per_element * a.numel() * (b.shape[-1] if b.ndim > 1 else 1)


def matmul(call: Call) -> int:
    return _product(*call.tensors[:2])


def add_matmul(call: Call) -> int:
    """The first tensor is added to the product of the next two."""
    return _product(*call.tensors[1:3])


def add_outer_product(call: Call) -> int:
    return 2 * call.result.numel()


def list_of_matmuls(call: Call) -> int:
    return sum(map(_product, call["self"], call["mat2"]))


def grouped_matmul(call: Call) -> int:
    """Groups divide up an axis of any 2-D operand, so only two 3-D ones multiply the work."""
    a, b = call.tensors[:2]
    return _product(a, b) // (len(a) if a.ndim > b.ndim else 1)


def linear(call: Call) -> int:
    return 2 * call.tensors[0].numel() * call.result.shape[-1]


def linear_backward(call: Call) -> int:
    """One matmul for the input's gradient, and one for the weight's."""
    matmuls = sum(call.get("output_mask", [True])[:2])
    return 2 * call["grad_output"].numel() * call["weight"].shape[-1] * matmuls


def convolution(call: Call) -> int:
    """Each output element takes one filter. In a transposed convolution, each input element."""
    image = call["input"] if "input" in call else call["self"]
    output = call["grad_output"] if call.is_backward else call.result
    transposed = call.get("transposed") or "transpose" in call.name
    forward = 2 * (image if transposed else output).numel() * call["weight"].shape[1:].numel()
    return forward * (sum(call["output_mask"][:2]) if call.is_backward else 1)


def flops_per_score(query: Tensor, value: Tensor, is_backward: bool) -> int:
    """The FLOPs of query @ key and of scores @ value, or of their gradients."""
    if not is_backward:
        return 2 * (query.shape[-1] + value.shape[-1])
    to_query, to_key, to_value, *to_mask = _gradients_wanted(inputs=3)
    to_scores = any([to_query, to_key, *to_mask])
    return 2 * (query.shape[-1] * (to_query + to_key) + value.shape[-1] * (to_value + to_scores))


def attention(call: Call) -> int:
    query, key, value = call["query"], call["key"], call["value"]
    starts: list[Any] = [call.get(f"cum_seq_{x}", call.get(f"cu_seqlens_{x}")) for x in "qk"]
    heads_first = "scaled_dot_product" in call.name or ("cudnn" in call.name and query.ndim == 4)
    if heads_first or starts[0] is None:
        scores = query.shape[:-1].numel() * key.shape[-2 if heads_first else -3]
    else:  # sequences of several lengths, laid end to end
        scores = query.shape[-2] * int((starts[0].diff().long() * starts[1].diff()).sum())
    return scores * flops_per_score(query, value, call.is_backward)


def attention_layer(call: Call) -> int:
    """MultiheadAttention or TransformerEncoderLayer as one kernel: 4 projections, maybe an MLP."""
    x = call.tensors[0]
    tokens, width = x.shape[-2:]
    mlp = 2 * call["ffn_weight_1"].shape[0] if "ffn_weight_1" in call else 0
    return 2 * x.numel() * (4 * width + 2 * tokens + mlp)


def cudnn_recurrence(call: Call) -> int:
    """AMD's MIOpen takes the same arguments."""
    weights = call["weight"]
    to_input, to_hidden, _, to_weights = call.get("output_mask", [False] * 4)
    wanted = [to_input, to_hidden, *[to_weights] * len(weights)]
    return _recurrence(call, call["hx"], weights, call["weight_stride0"], wanted)


def mkldnn_recurrence(call: Call) -> int:
    """The CPU's LSTM kernel runs one layer, in one direction."""
    # Its inputs are: the sequence, two matrices, two biases, the hidden state and the cell state.
    wanted = _gradients_wanted(inputs=7) if call.is_backward else [False] * 7
    to_input, *to_matrices, _, _, to_hidden, _ = wanted
    return _recurrence(call, call["hx_"], call.tensors[1:3], 2, [to_input, to_hidden, *to_matrices])


def mps_recurrence(call: Call) -> int:
    # Its inputs are: the sequence, the hidden state, the cell state, and all the weights.
    weights, inputs = call["params"], 3 + len(call["params"])
    wanted = _gradients_wanted(inputs) if call.is_backward else [False] * inputs
    to_input, to_hidden, _, *to_weights = wanted
    per_layer = 4 if call["has_biases"] else 2
    return _recurrence(call, call["hx"][0], weights, per_layer, [to_input, to_hidden, *to_weights])


def _recurrence(
    call: Call, hidden: Tensor, weights: Sequence[Tensor], per_layer: int, wanted: Sequence[bool]
) -> int:
    """Every step of every sequence is multiplied by every weight matrix.

    Each layer and direction has `per_layer` weights, which start with the matrix for its input and
    the matrix for its hidden state. `wanted` is for the input, `hidden`, and then each weight.
    """
    steps, sequences = call["input"].shape[:-1].numel(), hidden.shape[-2]
    sizes = [weight.numel() if weight.ndim == 2 else 0 for weight in weights]
    multiply_adds = steps * sum(sizes)
    if call.is_backward:
        to_input, to_hidden, *to_weights = wanted
        multiply_adds += steps * sum(n for n, want in zip(sizes, to_weights, strict=True) if want)
        if not to_input:  # the first layer passes nothing back, in either direction
            multiply_adds -= steps * sum(sizes[::per_layer][: 1 + call["bidirectional"]])
        if not to_hidden:  # nor does each sequence's first step
            multiply_adds -= sequences * sum(sizes[1::per_layer])
    return 2 * multiply_adds
