"""Awkward cases whose FLOPs were derived by formula, on real and on traced tensors."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lib.measure import count_flops, simulated_card

data, leaf = torch.randn, partial(torch.randn, requires_grad=True)


def attention(kv_heads=4, **options):
    k, v = leaf(2, kv_heads, 32, 16), leaf(2, kv_heads, 32, 16)
    return F.scaled_dot_product_attention(leaf(2, 4, 32, 16), k, v, **options)


def self_attention(training):
    layer, x = nn.MultiheadAttention(64, 4, batch_first=True).train(training), data(2, 32, 64)
    with torch.set_grad_enabled(training):
        return layer(x, x, x)[0]


def encoder(training):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).train(training)
    with torch.set_grad_enabled(training):
        return layer(data(2, 32, 64))


def mlp(**options):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    return checkpoint(model, leaf(8, 64), **options) if options else model(leaf(8, 64))


def conv(groups):
    return nn.Conv2d(32, 32, 3, padding=1, groups=groups)(leaf(2, 32, 16, 16))


def tied():
    embedding = nn.Embedding(100, 64)
    return F.linear(embedding(torch.randint(100, (2, 16))), embedding.weight)


def twice():
    layer = nn.Linear(64, 64)
    return layer(layer(data(8, 64)))


def grouped():
    x, experts = leaf(32, 64, dtype=torch.bfloat16), leaf(4, 64, 32, dtype=torch.bfloat16)
    return F.grouped_mm(x, experts, offs=torch.tensor([8, 16, 24, 32], dtype=torch.int32))


def gpt2(dropout):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(attn_pdrop=dropout))
    weights = {n: torch.zeros(p.shape, requires_grad=True) for n, p in model.named_parameters()}
    return torch.func.functional_call(model, weights, torch.zeros(1, 256, dtype=torch.long)).logits


def linear_in_inference():
    layer = nn.Linear(64, 32)
    with torch.inference_mode():
        return layer(data(2, 16, 64))


CASES = {  # name: (the forward pass, its FLOPs, the FLOPs with the backward pass or None)
    "linear": (lambda: nn.Linear(64, 32)(data(2, 16, 64)), 131_072, None),
    "linear, inference": (linear_in_inference, 131_072, None),
    "linear on data": (lambda: nn.Linear(64, 32)(data(8, 64)), 32_768, 65_536),
    "mv": (lambda: data(8, 64) @ leaf(64), 1024, 2048),
    "dot": (lambda: data(64) @ data(64), 128, None),
    "addmv": (lambda: data(8).addmv(data(8, 64), data(64)), 1024, None),
    "addbmm": (lambda: data(8, 32).addbmm(data(4, 8, 16), data(4, 16, 32)), 32_768, None),
    "baddbmm": (lambda: data(4, 8, 32).baddbmm(data(4, 8, 16), data(4, 16, 32)), 32_768, None),
    "addmm_": (lambda: data(8, 32).addmm_(data(8, 64), data(64, 32)), 32_768, None),
    "einsum": (lambda: torch.einsum("bhqd,bhkd->bhqk", *data(2, 2, 4, 32, 16)), 262_144, None),
    "attention": (attention, 524_288, 1_572_864),
    "attention, causal": (partial(attention, is_causal=True), 524_288, 1_572_864),
    "attention, grouped": (partial(attention, 2, enable_gqa=True), 524_288, 1_572_864),
    "attention, dropout": (partial(attention, dropout_p=0.1), 524_288, 1_572_864),
    "multihead, train": (partial(self_attention, True), 2_621_440, None),
    "multihead, eval": (partial(self_attention, False), 2_621_440, None),
    "encoder, train": (partial(encoder, True), 4_718_592, None),
    "encoder, eval": (partial(encoder, False), 4_718_592, None),
    "lstm": (lambda: nn.LSTM(16, 32)(leaf(10, 2, 16))[0], 245_760, 720_896),
    "conv, depthwise": (partial(conv, 32), 294_912, 884_736),
    "conv, grouped": (partial(conv, 4), 2_359_296, 7_077_888),
    "conv, transposed": (lambda: nn.ConvTranspose2d(2, 4, 2, 2)(leaf(1, 2, 3, 3)), 576, 1728),
    "mlp": (mlp, 131_072, 393_216),
    "checkpoint": (partial(mlp, use_reentrant=False), 131_072, 458_752),
    "checkpoint, reentrant": (partial(mlp, use_reentrant=True), 131_072, 524_288),
    "tied": (tied, 409_600, None),
    "called twice": (twice, 131_072, None),
    "grouped_mm": (grouped, 131_072, 393_216),
    "bilinear": (lambda: nn.Bilinear(16, 16, 8)(data(4, 16), data(4, 16)), 17_408, None),
}


@contextmanager
def on_the_card():
    with simulated_card(), torch.device("cuda"):
        yield


real_and_traced = pytest.mark.parametrize("tensors", [nullcontext, on_the_card])


@real_and_traced
@pytest.mark.parametrize("name", CASES)
def test_case(name, tensors):
    assert_counts(*CASES[name], tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropout", "tensors"), [(0.0, on_the_card), (0.1, on_the_card), (0.0, nullcontext)]
)
def test_gpt2(dropout, tensors):
    """Real tensors take seconds. "attention, dropout" has real ones for the other kernel."""
    assert_counts(partial(gpt2, dropout), 65_664_319_488, 196_992_958_464, tensors)


def assert_counts(run, forward, both, tensors):
    with tensors(), count_flops() as flops:
        output = run()
        assert flops.total == forward
        if both:
            output.backward(torch.ones_like(output))
            assert flops.total == both


@real_and_traced
def test_the_gradient_of_the_input_alone(tensors):
    with tensors(), count_flops() as flops:
        x = leaf(3, 5)
        loss = nn.Linear(5, 7)(x).sum()
        assert flops.total == 210
        torch.autograd.grad(loss, x)
    assert flops.total == 420
