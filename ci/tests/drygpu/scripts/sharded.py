"""A torchrun script in torchtitan's style: built on meta, with FSDP2 and tensor parallelism."""

import argparse
import os
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lib.models.transformer import Transformer, next_token_loss
from lib.shape import PRESETS

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="llama-3-70b")
for name, default in dict(layers=0, context=8192, tensor=1, accumulate=1).items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--sync-once", action="store_true")
options = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
sizes = dist.get_world_size() // options.tensor, options.tensor
mesh = init_device_mesh("cuda", sizes, mesh_dim_names=("data", "tensor"))
shape = replace(PRESETS[options.model], layers=options.layers or PRESETS[options.model].layers)
with torch.device("meta"):
    model = Transformer(shape, checkpointed=True)
styles = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
styles |= {name: RowwiseParallel() for name in ("output", "down")}
for block in model.blocks if options.tensor > 1 else []:
    parallelize_module(block, mesh["tensor"], styles)
for module in [*model.blocks, model]:
    fully_shard(
        module, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    )
model.to_empty(device="cuda")
for p in model.parameters():
    torch.nn.init.trunc_normal_(p, std=0.02)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for step in range(1000):
    for micro_batch in range(options.accumulate):
        is_last = micro_batch == options.accumulate - 1
        model.set_requires_gradient_sync(is_last or not options.sync_once)
        tokens = torch.randint(shape.vocab, (1, options.context + 1)).cuda()
        loss = next_token_loss(model, (tokens[:, :-1], tokens[:, 1:]))
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach().float(), dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
