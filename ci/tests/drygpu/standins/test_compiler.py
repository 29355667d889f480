"""torch.compile, against real compiled steps on a CPU."""

import shutil
import sys

import pytest
import torch
from torch import nn

from ci.tests.helpers import training_steps as steps
from ci.tests.helpers.allocators import allocator_peak
from ci.tests.helpers.libraries import with_the_libraries
from ci.tests.helpers.processes import python
from lib.measure import TraceError, account, simulated_card
from lib.predict.plan import plan

pytestmark = pytest.mark.slow


class Blocks(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    def forward(self, x):
        return (super().forward(x).tanh() * 2 + 1).square().mean()


STEP = lambda: torch.compile(Blocks()), lambda: torch.randn(4096, 128), lambda model, x: model(x)


@pytest.fixture(autouse=True)
def a_cache_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch._dynamo.reset()


@pytest.mark.skipif(not shutil.which("g++"), reason="the real step needs a C++ compiler")
def test_it_matches_a_real_compiled_step_and_leaves_that_unharmed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")  # so that there is no compiler
        compiled, eager = account(*STEP), account(Blocks, *STEP[1:])
    assert compiled.flops == eager.flops and not list(tmp_path.rglob("*.py"))
    with torch._inductor.config.patch({"cpp.simdlen": 0, "cpp_cache_precompile_headers": False}):
        model, x = STEP[0](), STEP[1]()
        torch.testing.assert_close(model(x), model._orig_mod(x))
        model(x).backward()
        real = allocator_peak(lambda: steps.train(*STEP, torch.optim.AdamW))
    assert compiled.peak_bytes == pytest.approx(real, rel=0.02) and real < 0.9 * eager.peak_bytes


def test_compiled_code_may_name_cuda_and_the_hosts_gives_real_results():
    @torch.compile(fullgraph=True)
    def loss_of(x):
        with torch.autocast("cuda", torch.bfloat16):
            scores = x @ torch.ones(1024, 1024, device="cuda")
        return (scores.exp() + 1).log().sum(), scores.dtype

    with simulated_card() as card:
        loss, dtype = loss_of(torch.ones(4096, 1024, device="cuda", requires_grad=True))
        loss.backward()
        assert dtype == torch.bfloat16 and torch.compile(lambda x: x + 1)(torch.ones(2)).sum() == 4
    report = card.report()
    assert not report.doubt and "inductor::fused" in {each.name for each in report.operators}
    assert {each.dtype for each in report.operators if each.flops} == {torch.bfloat16}


def test_if_it_cannot_be_followed_we_cannot_tell(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: 1 / 0)
    with simulated_card() as card:
        steps.train(*STEP, torch.optim.AdamW, device="cuda")
    eager = account(Blocks, *STEP[1:], kernels="cuda").peak_bytes
    assert card.report().peak_bytes == pytest.approx(eager, abs=100)
    assert plan(card.report(), steps=1).verdict == "cannot tell"
    with pytest.raises(TraceError, match="could not be followed.*eagerly, it peaks at"):
        account(*STEP)


def test_a_gpu_computes_tanh_again_where_a_cpu_would_store_it():
    @torch.compile
    def loss_of(scores, targets):
        return nn.functional.cross_entropy(scores.tanh().float(), targets)

    with simulated_card() as card:
        scores = torch.empty(4096, 4096, dtype=torch.bfloat16, device="cuda")
        loss_of(scores, torch.zeros(4096, dtype=torch.int64, device="cuda"))
    assert not card.report().doubt and card.report().peak_bytes < 1.01 * scores.nbytes


def test_a_model_with_batch_norm():
    def flops_of(change):
        with simulated_card() as card:
            model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda()
            change(model)(torch.ones(4, 3, 16, 16, device="cuda")).sum().backward()
        assert not card.report().doubt
        return card.report().flops

    assert flops_of(torch.compile) == flops_of(lambda model: model) > 0


WITH_TRITON = """
import torch, triton, drygpu
from torch.utils._triton import has_triton

for kernels in ("cpu", "cuda"):
    model = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()))
    step = lambda: model, lambda: torch.ones(8, 64), lambda model, x: model(x).sum()
    report = drygpu.account(*step, kernels=kernels)
    print(report.flops, any(operator.name == "inductor::fused" for operator in report.operators))
print(has_triton() == torch.cuda.is_available())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
def test_a_compiled_step_with_triton_installed_as_it_is_with_pypis_torch():
    run = python("-c", WITH_TRITON, interpreter=with_the_libraries())
    assert run.stdout.split() == 2 * [str(2 * 2 * 8 * 64 * 64), "True"] + ["True"], run.stderr
