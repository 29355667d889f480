"""Run when the lecture's device is not the CPU. In CI, that is the pretend device."""

import threading

import pytest
import torch
from torch import nn

from ci.tests.helpers import training_steps as steps
from ci.tests.helpers.small_runs import assert_same_weights, flags
from lib.measure import TraceError, account, count_flops, get_device, simulated_card, track_memory
from lib.models import Cruncher
from lib.models.optim import AdamW
from lib.train import _run, checkpoint
from lib.train.__main__ import main

DEVICE = get_device()
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs an accelerator")


def test_the_device_is_unlike_the_cpu():
    """The pretend device is worth having only while this holds."""
    x, threads = torch.randn(4, 4, device=DEVICE, requires_grad=True), []
    torch.manual_seed(0)
    assert not torch.equal(x.cpu(), torch.randn(4, 4))
    with pytest.raises(RuntimeError):
        x @ torch.ones(4, 4)
    with pytest.raises(TypeError):
        x.detach().numpy()
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    with torch.autocast(DEVICE.type, torch.float16):
        assert ((x @ x).dtype, (x @ x).exp().dtype) == (torch.float16, torch.float32)
    x.sum().backward()
    assert threads != [threading.current_thread()]


def test_the_instruments_follow_the_backward_pass_to_its_thread():
    def measured(device):
        with torch.device(device):
            model, x = Cruncher(32, 3), torch.ones(8, 32)
        with count_flops() as flops, track_memory() as memory:
            model(x).square().sum().backward()
        return flops.total, memory.held

    assert measured(DEVICE) == measured("cpu")


@pytest.mark.parametrize("kernels", ["cpu", "cuda"])
def test_account_takes_code_that_names_the_device(kernels):
    def reports(device):
        def layer():
            return nn.Sequential(nn.Linear(300, 200), nn.LayerNorm(200))

        def loss_fn(model, x):
            noise = torch.randn(200, device=device) + torch.tensor([1.0], device=device)
            return (model(x.to(device)) * noise * scale).sum()

        scale, existing = torch.ones(200, device=device), layer().to(device)
        x = torch.ones(8, 300, device=device)
        for make_model, make_batch in [
            (layer, lambda: torch.randn(8, 300, device=device)),
            (lambda: layer().to(device), lambda: torch.randn(8, 300).to(device)),
            (lambda: existing, lambda: x),
            (layer, lambda: x * torch.rand(300, device=device)),
            (layer, lambda: torch.randn(10**9, 300, device=device)),
        ]:
            yield account(make_model, make_batch, loss_fn, kernels=kernels)
        assert existing[0].weight.device.type == torch.device(device).type

    for there, here in zip(reports(DEVICE), reports("cpu"), strict=True):
        assert (there.flops, there.at_peak) == (here.flops, here.at_peak)


def test_a_transformer_costs_the_same_flops_there():
    with count_flops() as two_steps:
        steps.train(*steps.transformer(), torch.optim.AdamW, device=DEVICE.type)
    assert two_steps.total == 2 * account(*steps.transformer()).flops


def test_a_checkpoint_moves_between_devices_with_its_random_state(tmp_path):
    there, on_cpu = Cruncher(8, 1).to(DEVICE), Cruncher(8, 1)
    optimizer = AdamW(there.parameters())
    checkpoint.save(tmp_path / "run.pt", there, optimizer, 1)
    draw = torch.rand(4, device=DEVICE)
    checkpoint.load(tmp_path / "run.pt", on_cpu, AdamW(on_cpu.parameters()))
    checkpoint.load(tmp_path / "run.pt", there, optimizer)
    assert torch.equal(on_cpu.head.weight, there.head.weight.cpu())
    assert torch.equal(draw, torch.rand(4, device=DEVICE))


@pytest.mark.skipif(DEVICE.type == "mps", reason="MPS trains in float32")
@pytest.mark.usefixtures("in_a_folder_with_a_text")
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["the device's choice", "float16"])
def test_a_run_in_16_bits_resumes_there_and_on_the_cpu(monkeypatch, capsys, dtype):
    def run(device, until, out="run"):
        monkeypatch.setenv("LECTURE_DEVICE", device)
        main(flags("--steps", until, out=out))
        return capsys.readouterr().out

    monkeypatch.setattr(_run, "lr_factor", lambda *_: 0.3)
    if dtype:
        monkeypatch.setattr(_run, "half_dtype", lambda _: dtype)
    assert "float16" in run(DEVICE.type, 20, out="unbroken").splitlines()[0]
    run(DEVICE.type, 10)
    assert "resumed from step 10" in run(DEVICE.type, 20)
    assert_same_weights("run", "unbroken", tolerance=0 if DEVICE.type == "pretend" else 0.02)
    assert "resumed from step 20" in run("cpu", 30)
    assert float(run(DEVICE.type, 40).split()[-1]) < 3.5  # guessing uniformly scores 5.5


def test_a_real_tensor_is_refused_on_the_simulated_gpu_unless_it_is_copied_there():
    real = torch.ones(4, 4, device=get_device(), requires_grad=True)
    with simulated_card():
        for use in (lambda: real @ real, lambda: real + torch.ones(4, device="cuda")):
            with pytest.raises(TraceError, match="on the real device"):
                use()
    with simulated_card() as card:
        copy = real.detach().to("cuda")
        copy @ copy
    assert real.grad is None and card.report().flops == 2 * 4**3
