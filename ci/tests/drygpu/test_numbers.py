"""A sweep over an array passes NumPy's or torch's numbers. They give what Python's give."""

import numpy as np
import pytest
import torch
from torch import nn

from lib import datasheet
from lib.measure import account, reserved_bytes
from lib.predict import napkin, peak
from lib.predict.estimate import estimate
from lib.predict.plan import plan
from lib.shape import PRESETS, Shape
from lib.train.data import get_batch
from lib.train.evaluate import windows
from lib.train.schedule import lr_factor

LLAMA, TOKENS = PRESETS["llama-3-70b"], np.arange(10**5)
STEP = lambda: nn.Linear(10**5, 10**5), lambda: torch.ones(4096, 10**5), lambda m, x: m(x).sum()
SIZES = dict(layers=126, width=16_384, heads=128, kv_heads=8, mlp=24_576, vocab=32_000)
CALLS = {
    "estimate": lambda n: estimate(tokens=15 * 10**12, context=n(8192), batch=n(64), cards=n(512)),
    "plan": lambda n: plan(account(*STEP, accumulate=n(30_000)), steps=n(30_000), cards=n(8)),
    "training_flops": lambda n: napkin.training_flops(70 * 10**15, n(30_000)),
    "training_days": lambda n: napkin.training_days(10**25, n(30_000), 989 * 10**12, 1),
    "matmul_flops": lambda n: napkin.matmul_flops(n(30_000), 10**10, K=10**10),
    "per token": lambda n: napkin.transformer_flops_per_token(LLAMA, n(30_000)),
    "zero_ledger": lambda n: napkin.zero_ledger(10**18, n(8), n(3), (n(2), n(2), n(12))),
    "activation_bytes": lambda n: peak.activation_bytes(LLAMA, n(30_000), n(8192), "16-bit", True),
    "worst_moment": lambda n: peak.worst_moment(LLAMA, n(30_000), n(8192), "16-bit", True, False),
    "Shape": lambda n: napkin.transformer_parameters(Shape(**{k: n(v) for k, v in SIZES.items()})),
    "Card": lambda n: datasheet.memory_bytes(datasheet.Card("mine", n(80), n(3000))),
    "reserved_bytes": lambda n: reserved_bytes([(n(0), n(32_767)), (n(0), n(0)), (n(1), 2**21)]),
    "lr_factor": lambda n: lr_factor(n(32_767), 10**6),
    "get_batch": lambda n: get_batch(TOKENS, n(2), n(9), torch.Generator().manual_seed(0)),
    "windows": lambda n: [each.shape for each in windows(TOKENS, n(30_000), n(2))],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "number", [np.int16, np.int64, torch.tensor, lambda n: torch.tensor(n, dtype=torch.int16)]
)
def test_the_result_is_that_of_pythons_integers(name, number):
    assert repr(CALLS[name](number)) == repr(CALLS[name](int))


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_whole_array_does_not_overflow(array):
    flops = napkin.training_flops(array([7 * 10**9, 70 * 10**9]), 15 * 10**12)
    assert flops.tolist() == pytest.approx([6.3e23, 6.3e24])
