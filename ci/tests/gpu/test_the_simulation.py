"""The same snippets on the simulated card and on a real one. Each yields where it is compared.

Without a GPU, the real side runs on the CPU, and only the bytes of tensors can be compared.
"""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ci.tests.helpers import training_steps as steps
from lib import datasheet
from lib.measure import get_device, half_dtype, simulated_card, track_memory
from lib.models.transformer import Transformer, next_token_loss
from lib.shape import Shape

ON_CUDA = get_device().type == "cuda"
WIDTH = 1024 if ON_CUDA else 64


def tensors(device):
    x = torch.zeros(32, 32, device=device)
    yield
    sizes = [torch.empty(n, dtype=torch.uint8, device=device) for n in (1, 2**20 + 1, 11 * 2**20)]
    yield
    del sizes[1]
    sizes += [x.t(), x.t().contiguous(), x.half()]
    yield


def matmuls(device):
    layer, x = nn.Linear(WIDTH, WIDTH, device=device), torch.ones(512, WIDTH, device=device)
    loss = layer(x).square().mean()
    yield
    loss.backward()
    yield


def softmax(device):
    scores = torch.ones(16, WIDTH, WIDTH, device=device, requires_grad=True)
    scores.softmax(-1).square().sum().backward()
    yield


def train(model, batch, loss_fn, dtype=None, **optimizer_options):
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
    device = next(model.parameters()).device.type
    for _ in range(2):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = loss_fn(model, batch)
        loss.backward()
        yield
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def mlp(device):
    layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, 16)
    batch = torch.ones(4 * WIDTH, WIDTH, device=device), torch.ones(4 * WIDTH, device=device).long()
    model = nn.Sequential(*layers).to(device)
    yield from train(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


def transformer(device, checkpointed=False):
    shape = Shape(layers=4, width=WIDTH, heads=8, kv_heads=8, mlp=3 * WIDTH, vocab=16 * WIDTH)
    batch = [each.to(device) for each in steps.tokens(8, WIDTH)()]
    model = Transformer(shape, checkpointed=checkpointed).to(device)
    yield from train(model, batch, next_token_loss, half_dtype(torch.device(device)), fused=True)


def checkpointed_transformer(device):
    yield from transformer(device, checkpointed=True)


SNIPPETS = [tensors, matmuls, softmax, mlp, transformer, checkpointed_transformer]


def by_torch_cuda(snippet):
    torch.cuda.reset_peak_memory_stats()
    return [
        torch.cuda.memory_allocated() for _ in snippet("cuda")
    ], torch.cuda.max_memory_allocated()


def by_our_instrument(snippet, device):
    with track_memory() as memory:
        return [memory.held for _ in snippet(device)]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_the_simulated_card_agrees_with_a_real_one(snippet):
    name = torch.cuda.get_device_name() if ON_CUDA else "H100"
    if name != "H100" and name not in datasheet.names():
        pytest.skip(f"{name} is not in the datasheet")
    with simulated_card(name) as card:
        allocated, peak = by_torch_cuda(snippet)
    if ON_CUDA:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() == 0, "an earlier test has left tensors on the card"
        assert (allocated, pytest.approx(peak, rel=0.01)) == by_torch_cuda(snippet)
    else:
        with simulated_card(name):
            held = by_our_instrument(snippet, "cuda")
        assert held[-1] == pytest.approx(by_our_instrument(snippet, "cpu")[-1], rel=1e-3)
        assert card.report().peak_bytes <= peak
