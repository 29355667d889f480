"""A plain training script: accumulation, a scaler, clipping, evaluation, resuming and saving."""

import argparse
import math
import os

import torch

from lib.models.transformer import Transformer
from lib.shape import Shape

parser = argparse.ArgumentParser()
for name, default in dict(batch=4, context=256, layers=2, width=256, accumulate=1, evals=1).items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--checkpoint")
options = parser.parse_args()

sizes = dict(layers=options.layers, width=options.width, mlp=4 * options.width)
shape = Shape(**sizes, heads=4, kv_heads=4, vocab=32_000)
model = Transformer(shape).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
if options.checkpoint and os.path.exists(options.checkpoint):
    model.load_state_dict(torch.load(options.checkpoint, map_location="cuda"))
forward = torch.compile(model) if options.compile else model
scaler, best = torch.amp.GradScaler(), math.inf


def loss_of_a_batch():
    tokens = torch.randint(shape.vocab, (options.batch, options.context + 1))
    tokens = tokens.pin_memory().to("cuda", non_blocking=True)
    with torch.autocast("cuda"):
        logits = forward(tokens[:, :-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


for step in range(1000):
    if step % 500 == 0:
        with torch.no_grad():
            losses = torch.tensor([loss_of_a_batch().item() for _ in range(options.evals)])
        if losses.mean().item() < best and options.checkpoint:
            torch.save(model.state_dict(), options.checkpoint)
    for _ in range(options.accumulate):
        loss = loss_of_a_batch()
        scaler.scale(loss / options.accumulate).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    assert math.isfinite(loss.item())
    print(f"step {step}: loss {loss.item():.3f}")
