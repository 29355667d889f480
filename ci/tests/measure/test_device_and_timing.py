import contextlib

import pytest
import torch

from lib.measure import (
    DeviceError,
    _timing,
    get_device,
    half_dtype,
    matmul_ceiling,
    median_seconds,
    simulated_card,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("asked", "has_cuda", "chosen"),
    [("", False, "cpu"), ("", True, "cuda"), ("cpu", True, "cpu"), ("CUDA ", True, "cuda")],
)
def test_device_choice(monkeypatch, asked, has_cuda, chosen):
    monkeypatch.setenv("LECTURE_DEVICE", asked)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    assert get_device() == torch.device(chosen)


@pytest.mark.parametrize(
    ("asked", "message"),
    [("cuda", "CUDA is not available"), ("mps", "MPS is not"), ("gpu", "cpu, cuda or mps")],
)
def test_a_missing_device_is_an_error(monkeypatch, asked, message):
    monkeypatch.setenv("LECTURE_DEVICE", asked)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=message):
        get_device()


@pytest.mark.parametrize(
    ("capability", "built_for", "refused"),
    [
        ((7, 0), ["sm_75", "sm_90a", "sm_120", "compute_120"], True),
        ((7, 5), ["sm_75", "sm_120"], False),
        ((13, 0), ["sm_75", "sm_120"], False),
        ((9, 0), ["gfx90a"], False),
    ],
)
def test_a_card_too_old_for_this_torch_is_one_line(monkeypatch, capability, built_for, refused):
    monkeypatch.setenv("LECTURE_DEVICE", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    if refused:
        with pytest.raises(DeviceError, match=r"^.*capability 7\.0.*needs 7\.5.*DEVICE=cpu.*$"):
            get_device()
    else:
        assert get_device().type == "cuda"


def test_a_card_that_only_emulates_bfloat16_gets_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert half_dtype(torch.device("cuda")) == torch.float16


def test_timing_warms_up_waits_and_takes_the_median(monkeypatch):
    """On a pretend GPU, where queued work costs nothing until it is waited for."""
    costs, queue, done = iter([100, 1, 50, 3]), [], []
    monkeypatch.setattr(_timing, "synchronize", lambda _: (done.extend(queue), queue.clear()))
    monkeypatch.setattr(_timing.time, "perf_counter", lambda: sum(done))
    assert median_seconds(lambda: queue.append(next(costs)), CPU, repeats=3) == 3


def test_the_ceiling_stops_growing_on_a_slow_device(monkeypatch):
    sizes = []

    def at_a_gigaflop(run, device, repeats):
        sizes.append(len(run.args[0]))
        return 2 * sizes[-1] ** 3 / 1e9

    monkeypatch.setattr(_timing, "median_seconds", at_a_gigaflop)
    state = torch.get_rng_state()
    assert matmul_ceiling(CPU, torch.bfloat16) == pytest.approx(1e9)
    assert max(sizes) == 512
    assert torch.equal(state, torch.get_rng_state())


def test_the_host_is_timed_by_the_fine_real_clock_inside_a_block(monkeypatch):
    """The simulated clock stands still meanwhile, and Windows' monotonic one nearly does."""
    monkeypatch.setattr(_timing.time, "monotonic", lambda: 0)
    with simulated_card():
        torch.ones(1, device="cuda")
        assert median_seconds(lambda: sum(range(1000)), CPU) > 0
