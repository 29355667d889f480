"""Training steps for the tests and benchmarks of `account`: (make_model, make_batch, loss_fn)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from ci.tests.helpers.allocators import allocator_peak
from lib.models.gpt2 import GPT2
from lib.models.transformer import Transformer, next_token_loss
from lib.shape import PRESETS, Shape

SMALL = Shape(layers=2, width=64, heads=4, kv_heads=2, mlp=176, vocab=256)


def tokens(batch, context, vocab=256):
    return lambda: tuple(torch.randint(vocab, (batch, context)) for _ in range(2))


def transformer(shape=SMALL, batch=4, context=64, **options):
    return lambda: Transformer(shape, **options), tokens(batch, context), next_token_loss


def hugging_face(name, batch=4, context=64, dtype=torch.float32, **sizes):
    def make_model():
        import transformers

        config = transformers.AutoConfig.for_model(name, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    return make_model, tokens(batch, context), lambda model, b: model(b[0], labels=b[0]).loss


def train(make_model, make_batch, loss_fn, make_optimizer, autocast=None, device="cpu"):
    """Two real steps."""
    with torch.device(device):
        model, batch = make_model(), make_batch()
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_fn(model, batch)
        loss.backward()
        del loss
        optimizer.step()
        optimizer.zero_grad()


def real_peak(*step, make_optimizer=torch.optim.AdamW, autocast=None, onednn=False):
    return allocator_peak(lambda: train(*step, make_optimizer, autocast), onednn)


class PublishedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(768, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(768, 2304, bias=False), nn.Linear(768, 768, bias=False)
        self.up, self.down = nn.Linear(768, 3072, bias=False), nn.Linear(3072, 768, bias=False)
        self.register_buffer("allowed", torch.ones(1024, 1024).tril())

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / 8).masked_fill(self.allowed == 0, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class PublishedGPT2(nn.Module):
    """The model whose peak on an A100 is published at erees.dev/transformer-memory."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50_304, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(PublishedBlock() for _ in range(12)))
        self.norm = nn.LayerNorm(768, bias=False)

    def forward(self, x):
        x = self.words(x) + self.places(torch.arange(x.shape[1], device=x.device))
        return F.linear(self.norm(self.blocks(x)), self.words.weight)


class KeepsGradients(torch.optim.AdamW):
    def zero_grad(self):
        super().zero_grad(set_to_none=False)


PUBLISHED = (PublishedGPT2, tokens(12, 1024), next_token_loss, KeepsGradients)
PUBLISHED_PEAK_BYTES = 21.898 * 2**30


def logits_kept(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


def gpt2_on_an_a100(dtype, fused_adamw, **form):
    make_optimizer = partial(torch.optim.AdamW, fused=fused_adamw or None)
    return lambda: GPT2(**form).to(dtype), tokens(8, 1024), logits_kept, make_optimizer


# rasbt/LLMs-from-scratch, ch05/10_llm-training-speed: (step, peak's dtype, GiB reserved, tokens/s)
A100 = "NVIDIA A100-SXM4-40GB"
A100_RUNS = {
    "float32": (gpt2_on_an_a100(torch.float32, False), None, 26.2422, 12_526),
    "TF32, fused AdamW": (gpt2_on_an_a100(torch.float32, True), "tf32", 26.2422, 28_402),
    "bfloat16": (gpt2_on_an_a100(torch.bfloat16, True), None, 13.7871, 45_486),
    "torch's norm and GELU": (
        gpt2_on_an_a100(torch.bfloat16, True, fused=True),
        None,
        11.5645,
        55_256,
    ),
    "flash attention": (
        gpt2_on_an_a100(torch.bfloat16, True, fused=True, flash=True),
        None,
        5.9004,
        91_901,
    ),
}
COMPILED_A100_GIB = {"torch.compile": 6.1875, "a vocabulary of 50,304": 5.8906}
ON_A_GPU = {  # each takes under 10 GB under autocast
    "SmolLM2": (*transformer(PRESETS["smollm2-135m"], 4, 1024), torch.optim.AdamW),
    "SmolLM2, checkpointed": (
        *transformer(PRESETS["smollm2-135m"], 8, 1024, checkpointed=True),
        torch.optim.AdamW,
    ),
    "GPT-2 in bfloat16, with flash attention": A100_RUNS["flash attention"][0],
    "GPT-2": (PublishedGPT2, tokens(4, 1024), *PUBLISHED[2:]),
}
