"""`kernels="cuda"`, as far as it can be checked without a GPU. test_cuda.py has the rest."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ci.pretend.autocast import cuda_list
from ci.pretend.kernels import operator
from ci.tests.helpers import training_steps as steps
from lib.measure import account, reserved_bytes
from lib.predict.plan import plan

BF16 = torch.bfloat16


def test_the_published_gpt2_peak():
    report = account(*steps.PUBLISHED, kernels="cuda", autocast=BF16)
    assert report.parameters == 124_373_760
    assert report.peak_bytes == pytest.approx(steps.PUBLISHED_PEAK_BYTES, rel=0.0011)
    assert max(report.timeline["activations"]) == pytest.approx(17.673 * 2**30, rel=0.001)
    assert "estimate" in str(report)


def kept(layer, shape, dtype=torch.float32, **options):
    """The bytes that `layer(x)` keeps for the backward pass, beyond x."""

    def make_model():
        return nn.ParameterList([torch.zeros(shape, dtype=dtype)])

    report = account(make_model, tuple, lambda m, _: layer(m[0]).sum(), kernels="cuda", **options)
    return max(report.timeline["activations"])


def test_dropout_keeps_a_byte_and_rms_norm_a_float_a_row():
    assert kept(nn.Dropout(0.1), (100, 64)) == 100 * 64 + 4
    assert kept(lambda x: F.rms_norm(x, [64]), (100, 64)) == 100 * 4 + 4


def test_autocast_runs_softmax_in_float32():
    assert kept(lambda x: x.softmax(-1), (100, 64), BF16, autocast=BF16) == 100 * 64 * 4 + 4
    assert kept(lambda x: x.softmax(-1), (100, 64), BF16) == 100 * 64 * 2 + 2


@pytest.mark.parametrize(
    ("torchs_list", "dtype_in", "dtype_out", "at_least"),
    [
        ("FP32", BF16, torch.float32, 15),
        ("FP32_SET_OPT_DTYPE", BF16, torch.float32, 2),
        ("LOWER_PRECISION_FP", torch.float32, BF16, 3),
    ],
)
def test_autocast_follows_the_lists_in_torchs_header(torchs_list, dtype_in, dtype_out, at_least):
    """For each listed operator that takes only one or two square matrices."""
    found, others = {}, "nll|multi|bmm|mv|prelu|conv|nuclear"  # these need other shapes

    def loss_fn(model, x):
        for op in map(operator, cuda_list(torchs_list)):
            needed = [str(a.type) for a in op._schema.arguments if not a.has_default_value()]
            if needed in (["Tensor"], ["Tensor"] * 2) and not re.search(others, op.name()):
                found[op.name()] = op(*[x] * len(needed)).dtype
        return model(x).sum()

    batch = partial(torch.ones, 4, 4, dtype=dtype_in)
    account(lambda: nn.Linear(4, 4), batch, loss_fn, kernels="cuda", autocast=BF16)
    assert len(found) >= at_least and found == dict.fromkeys(found, dtype_out)


def test_adamw_takes_its_foreach_form_unless_told_otherwise():
    step = steps.transformer(batch=1, context=2)
    for options, nbytes in [({}, 20), ({"fused": True}, 16), ({"foreach": False}, 16)]:
        report = account(*step, lambda p, o=options: torch.optim.AdamW(p, **o), kernels="cuda")
        assert report.peak_bytes / report.parameters == pytest.approx(nbytes, abs=1.7)


@pytest.mark.parametrize("step", [steps.transformer(), steps.transformer(checkpointed=True)])
def test_the_flops_do_not_depend_on_the_kernels(step):
    assert account(*step, kernels="cuda", autocast=BF16).flops == account(*step).flops


def test_torch_is_left_as_it_was_even_after_an_exception():
    names = ["dropout", "scaled_dot_product_attention", "softmax.int", "cross_entropy_loss"]
    before = [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]
    with pytest.raises(ZeroDivisionError):
        kept(lambda x: 1 / 0, (2, 2), autocast=BF16)
    assert [torch._C._dispatch_dump_table(f"aten::{name}") for name in names] == before
    assert not torch.is_autocast_enabled("cpu") and type(torch.ones(1)) is torch.Tensor


@pytest.mark.parametrize("name", steps.A100_RUNS)
def test_the_published_a100_runs(name):
    step, dtype, reserved_gib, tokens_per_sec = steps.A100_RUNS[name]
    report = account(*step, kernels="cuda")
    assert report.reserved_bytes == pytest.approx(reserved_gib * 2**30, rel=0.01)
    floor = plan(report, steps=1, card=steps.A100, dtype=dtype).floor_seconds
    assert 0.3 < floor / (8 * 1024 / tokens_per_sec) < 1


def test_the_peak_in_pytorchs_memory_tutorial():
    """4.62 GiB without the weights, in pytorch/tutorials' mosaic_memory_profiling_tutorial.py."""
    make_model, make_batch, _ = steps.hugging_face("gpt2", batch=4, context=512)
    report = account(make_model, make_batch, lambda m, b: m(b[0], labels=b[0]), kernels="cuda")
    without_weights = report.peak_bytes - report.at_peak["parameters"]
    assert without_weights == pytest.approx(4.62 * 2**30, rel=0.01)


MIB = 2**20


@pytest.mark.parametrize(
    ("requests", "reserved_mib"),
    [
        ([(0, 1), (1, MIB), (2, MIB - 512)], 2),
        ([(0, MIB + 1), (1, 1)], 22),  # the two pools do not share
        ([(0, 11 * MIB)], 12),
        ([(0, 40 * MIB), (0, 0), (1, 15 * MIB), (2, 25 * MIB)], 40),  # split
        ([(0, 8 * MIB), (1, 8 * MIB), (0, 0), (1, 0), (2, 20 * MIB)], 20),  # merged again
        ([(0, 12 * MIB), (1, 12 * MIB), (0, 0), (1, 0), (2, 24 * MIB)], 48),  # but not segments
        ([(0, 12 * MIB), (0, 14 * MIB), (1, 12 * MIB)], 26),  # a resize copies
    ],
)
def test_the_allocators_rules(requests, reserved_mib):
    assert reserved_bytes(requests) == reserved_mib * MIB


def test_softmaxs_backward_kernel_makes_one_more_tensor():
    def make_model():
        return nn.ParameterList([torch.zeros(1000, 1000)])

    step = make_model, tuple, lambda m, _: m[0].softmax(-1).sum(), partial(torch.optim.SGD, lr=1)
    cpu, cuda = (account(*step, kernels=kernels).peak_bytes for kernels in ("cpu", "cuda"))
    assert cuda - cpu == 4 * 1000 * 1000


def test_the_published_formula_for_gpt_3s_activations():
    """Korthikanti et al., 2022: a block with dropout, which stores its attention scores."""
    T, D, H = 2048, 12_288, 96

    def make_block():
        sizes = {"qkv": (D, 3 * D), "output": (D, D), "up": (D, 4 * D), "down": (4 * D, D)}
        layers = {name: nn.Linear(*each) for name, each in sizes.items()}
        return nn.ModuleDict(
            layers | {"first": nn.LayerNorm(D), "second": nn.LayerNorm(D)}
        ).bfloat16()

    def loss_fn(block, x):
        q, k, v = block.qkv(block.first(x)).view(T, 3, H, -1).permute(1, 2, 0, 3)
        mixed = F.dropout((q @ k.mT).softmax(-1), 0.1) @ v
        x = x + F.dropout(block.output(mixed.transpose(0, 1).flatten(1)), 0.1)
        return (x + F.dropout(block.down(F.gelu(block.up(block.second(x)))), 0.1)).sum()

    report = account(make_block, lambda: torch.ones(T, D).bfloat16(), loss_fn, kernels="cuda")
    formula = T * (34 * D + 5 * H * T)
    assert max(report.timeline["activations"]) == pytest.approx(formula, rel=0.001)
