"""Recurrent layers that run as one kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.rules.arguments import Call, gradients_wanted
from drygpu.rules.rule import entry


def _cudnn_flops(call: Call) -> int:
    """AMD's MIOpen takes the same arguments."""
    weights = call["weight"]
    to_input, to_hidden, _, to_weights = call.get("output_mask", [False] * 4)
    wanted = [to_input, to_hidden, *[to_weights] * len(weights)]
    return _recurrence(call, call["hx"], weights, call["weight_stride0"], wanted)


def _mkldnn_flops(call: Call) -> int:
    """The CPU's LSTM kernel runs one layer, in one direction."""
    # Its inputs are: the sequence, two matrices, two biases, the hidden state and the cell state.
    wanted = gradients_wanted(inputs=7) if call.is_backward else [False] * 7
    to_input, *to_matrices, _, _, to_hidden, _ = wanted
    return _recurrence(call, call["hx_"], call.tensors[1:3], 2, [to_input, to_hidden, *to_matrices])


def _mps_flops(call: Call) -> int:
    # Its inputs are: the sequence, the hidden state, the cell state, and all the weights.
    weights = call["params"]
    inputs = 3 + len(call["params"])
    wanted = gradients_wanted(inputs) if call.is_backward else [False] * inputs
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
    steps = call["input"].shape[:-1].numel()
    sequences = hidden.shape[-2]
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


def _with_cudnns_reserve(call: Call, empty: Callable[..., Tensor], on_cuda: bool) -> Any:
    """For the backward pass, cuDNN keeps at least an LSTM's four gates and its cell, each step."""
    if not (on_cuda and torch.is_grad_enabled()):
        return call.result
    return (*call.result[:3], empty([5 * call.result[0].nbytes], torch.uint8))


entry("_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward", flops=_cudnn_flops)
entry("mkldnn_rnn_layer", flops=_mkldnn_flops, real_result=_with_cudnns_reserve)
entry("mkldnn_rnn_layer_backward", flops=_mkldnn_flops)
entry("_lstm_mps lstm_mps_backward", flops=_mps_flops)
entry("_pack_padded_sequence", mixes_devices=True)  # the lengths stay on the host
