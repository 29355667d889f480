"""The published A100 runs of docs/measurements.md. The argument is how many changes to make."""

import sys

import torch

from lib.models.gpt2 import GPT2

changes = int(sys.argv[1])
if changes >= 1:
    torch.set_float32_matmul_precision("high")
model = GPT2(fused=changes >= 3, flash=changes >= 4, vocab=50_304 if changes >= 6 else 50_257)
model.to("cuda", torch.bfloat16 if changes >= 2 else torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), fused=changes >= 1 or None)
if changes >= 5:
    model = torch.compile(model)


def loss_of(inputs, targets):
    logits = model(inputs.to("cuda"))
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.to("cuda").flatten())


for _ in range(100):
    optimizer.zero_grad()
    loss = loss_of(*torch.randint(50_257, (2, 8, 1024)))
    loss.backward()
    optimizer.step()
