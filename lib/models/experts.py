"""A mixture of experts, in place of a block's one MLP."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from lib.shape import Shape


class Experts(nn.Module):
    """A router sends each token to some of the MLPs of this `shape`. Notebook 08 explains it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.active, D, M = shape.active_experts, shape.width, shape.mlp
        self.router = nn.Linear(D, shape.experts, bias=False)
        self.gates, self.ups, self.downs = (
            nn.ModuleList(nn.Linear(*sizes, bias=False) for _ in range(shape.experts))
            for sizes in [(D, M), (D, M), (M, D)]
        )

    def forward(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        weights, chosen = self.router(x).softmax(-1).topk(self.active)
        result = torch.zeros_like(x)
        for expert, (gate, up, down) in enumerate(
            zip(self.gates, self.ups, self.downs, strict=True)
        ):
            token, choice = torch.where(chosen == expert)
            own = x[token]
            output = weights[token, choice, None] * down(F.silu(gate(own)) * up(own))
            result.index_add_(0, token, output.to(x.dtype))
        return result
