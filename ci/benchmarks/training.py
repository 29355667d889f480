"""Time to a validation loss of 1.88: `lib.train`'s defaults against nanoGPT's CPU recipe.

Run as `python -m ci.benchmarks.training tinyshakespeare.txt`. Both are timed over the loop alone,
on the CPU, and scored by the same code on the last 10% of the text.
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from lib.models.transformer import next_token_loss
from lib.train.data import get_batch, open_tokens
from lib.train.evaluate import mean_loss, windows


class _GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = dict(vocab_size=256, n_positions=64, n_embd=128, n_layer=4, n_head=4)
        off = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
        config = GPT2Config.from_dict({**sizes, **off, "bos_token_id": 0, "eos_token_id": 0})
        self.model = GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits


def _baseline(text: Path) -> tuple[float, float]:
    torch.manual_seed(0)
    tokens, model, generator = open_tokens(text), _GPT2(), torch.Generator().manual_seed(0)
    split = len(tokens) * 9 // 10
    matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    start = time.perf_counter()
    for step in range(2000):
        cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 100 if step < 100 else cosine
        next_token_loss(model, get_batch(tokens[:split], 12, 64, generator)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start, mean_loss(model, windows(tokens[split:], 64))


def _ours(text: Path, seed: int, ranks: int = 1) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        torchrun = f"-m torch.distributed.run --nproc-per-node {ranks}".split() if ranks > 1 else []
        command = [sys.executable, *torchrun, "-m", "lib.train", f"--data={text}", f"--out={out}"]
        environment = {**os.environ, "LECTURE_DEVICE": "cpu"}
        printed = subprocess.check_output(
            [*command, f"--seed={seed}"], env=environment, stderr=subprocess.DEVNULL, text=True
        )
    found = re.search(r"in (\S+) s.*validation loss (\S+)", printed, re.DOTALL)
    assert found, printed
    return float(found[1]), float(found[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    baseline_seconds, loss = _baseline(text)
    print("| Run | Seconds | Validation loss | Times faster |\n|---|---|---|---|")
    print(f"| GPT-2, nanoGPT's recipe | {baseline_seconds:.1f} | {loss:.2f} | |", flush=True)
    for name, ranks in {"Ours": 1, "Ours, two processes": 2}.items():
        runs = [_ours(text, seed, ranks) for seed in range(3)]
        seconds, loss = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {seconds:.1f} | {loss:.2f} | {baseline_seconds / seconds:.1f} |")
