from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ci.tests.helpers.training_steps import SMALL, tokens
from lib.measure import count_flops
from lib.models.kv_cache import KVCache
from lib.models.transformer import Transformer, next_token_loss
from lib.predict.napkin import transformer_flops_per_token, transformer_parameters
from lib.shape import PRESETS, Shape

PUBLISHED = {
    "smollm2-135m": 134_515_008,
    "llama-3.2-3b": 3_212_749_824,
    "llama-2-7b": 6_738_415_616,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.1-405b": 405_853_388_800,
}


def parameters(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("name", PRESETS)
def test_presets(name):
    with torch.device("meta"):
        assert parameters(Transformer(PRESETS[name])) == PUBLISHED[name]


@st.composite
def shapes(draw):
    layers, kv_heads, group, pairs = (draw(st.integers(1, 3)) for _ in range(4))
    mlp, vocab, heads = draw(st.integers(1, 20)), draw(st.integers(2, 20)), kv_heads * group
    sizes = dict(layers=layers, heads=heads, kv_heads=kv_heads, mlp=mlp, vocab=vocab)
    head_size = draw(st.sampled_from([None, 2, 10]))
    return Shape(width=2 * pairs * heads, tied=draw(st.booleans()), head_size=head_size, **sizes)


@given(shapes(), st.integers(1, 3), st.integers(1, 9))
def test_the_closed_forms_are_exact(shape, batch, T):
    model = Transformer(shape)
    with count_flops() as flops:
        next_token_loss(model, tokens(batch, T, shape.vocab)()).backward()
    assert parameters(model) == transformer_parameters(shape)
    assert flops.total == batch * T * transformer_flops_per_token(shape, T)


def test_it_computes_what_llama_computes():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(num_hidden_layers=2, hidden_size=64, intermediate_size=176, vocab_size=256)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5)
    ours, llama = Transformer(SMALL), LlamaForCausalLM(LlamaConfig(**sizes, **heads))
    matrices = [[p for p in model.parameters() if p.ndim == 2] for model in (ours, llama)]
    with torch.no_grad():
        for mine, theirs in zip(*matrices, strict=True):
            theirs.copy_(mine)
    x = torch.randint(256, (2, 19))
    torch.testing.assert_close(ours(x), llama(x).logits, rtol=1e-4, atol=1e-4)


def test_checkpointing_changes_no_gradient():
    batch, gradients = tokens(2, 8)(), []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        model = Transformer(SMALL, checkpointed=checkpointed)
        gradients.append(torch.autograd.grad(next_token_loss(model, batch), model.parameters()))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(layers=0), "layers must be a positive"),
        (dict(width=64.0), "width must be a positive whole"),
        (dict(width=36), "4 heads of even size"),
        (dict(kv_heads=3), "multiple of kv_heads"),
    ],
)
def test_a_shape_that_cannot_be_built(change, message):
    with pytest.raises(ValueError, match=message):
        replace(SMALL, **change)


@pytest.mark.parametrize("experts", [1, 4])
@pytest.mark.parametrize("chunks", [[12], [1] * 12, [5, 1, 4, 2]])
def test_a_kv_cache_gives_the_logits_of_the_whole_forward_pass(chunks, experts):
    sizes = dict(layers=2, width=32, heads=4, kv_heads=2, mlp=48, vocab=50, experts=experts)
    model, tokens = Transformer(Shape(**sizes)).double(), torch.randint(50, (3, 12))
    caches = [KVCache(12) for _ in model.blocks]
    with torch.no_grad():
        in_parts = torch.cat([model(part, caches) for part in tokens.split(chunks, 1)], 1)
        torch.testing.assert_close(in_parts, model(tokens))
        with pytest.raises(ValueError, match="holds 12 tokens"):
            model(tokens[:, :1], caches)
        with pytest.raises(ValueError, match="of its own"):
            model(tokens, [KVCache(12)] * 2)
