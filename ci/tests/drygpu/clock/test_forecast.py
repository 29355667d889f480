"""A step's forecast, in a report, a plan and an estimate."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from drygpu.clock.forecast import COMMUNICATION, HOST
from lib.measure import account, simulated_card
from lib.predict.estimate import estimate
from lib.predict.plan import plan


def layers(width):
    return nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(8)))


def trained(width=4096, rows=4096, cards=None, how=""):
    with simulated_card("A100", cards) as card:
        model = layers(width)
        if cards:
            dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model) if how == "DDP" else model
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.empty(rows, width, device="cuda")).sum().backward()
            gradients = [p.grad for p in model.parameters()] if how in ("plain", "async") else []
            works = [dist.all_reduce(each, async_op=how == "async") for each in gradients]
            for work in filter(None, works):
                work.wait()
            optimizer.step(), optimizer.zero_grad()
    return card.report()


def test_the_parts_are_those_worked_out_by_hand():
    report = trained()
    times = report.forecast
    # Eight matmuls forward and fifteen backward, at 89% of an A100's float32 peak.
    matmuls_seconds = 23 * 2 * 4096**3 / (0.89 * 19.5e12)
    assert times.by_kind["matmuls"] == pytest.approx(matmuls_seconds, rel=0.01)
    assert times.by_phase["backward"] == pytest.approx(15 / 8 * times.by_phase["forward"], rel=0.02)
    assert 0.87 < times.mfu < 0.89  # a little goes on the biases and the update
    assert plan(report, steps=1).least_seconds < times.seconds
    assert "a forecast" in str(report) and "measured" not in str(report)


def test_a_small_model_waits_for_the_host():
    times = trained(width=32, rows=4).forecast
    assert times.by_kind[HOST] > times.seconds / 2


def test_ddp_hides_most_of_what_a_plain_all_reduce_does_not():
    plain, waited, ddp = (trained(cards=8, how=x).forecast for x in ("plain", "async", "DDP"))
    assert ddp.by_kind[COMMUNICATION] < plain.by_kind[COMMUNICATION] / 4
    assert trained().forecast.seconds < ddp.seconds < plain.seconds
    assert waited.seconds == pytest.approx(plain.seconds, rel=0.01)


def test_a_plan_uses_the_forecast_unless_it_is_given_an_mfu():
    report = trained()
    by_default, given = plan(report, steps=86_400), plan(report, steps=86_400, mfu=0.25)
    assert by_default.days == pytest.approx(report.forecast.seconds) and "forecast" in str(
        by_default
    )
    assert given.days == pytest.approx(report.flops / 19.5e12 / 0.25) and not given.forecast
    assert plan(report, steps=86_400, dtype="tf32").days < by_default.days / 4
    forward = replace(report, operators=tuple(x for x in report.operators if x.phase == "forward"))
    assert plan(forward, steps=86_400).days == pytest.approx(by_default.days * 8 / 23, rel=0.02)


def test_every_micro_batch_of_an_account_takes_its_time():
    step = (
        lambda: nn.Linear(4096, 4096),
        lambda: torch.empty(4096, 4096),
        lambda model, x: model(x).sum(),
    )
    one, four = (
        plan(account(*step, torch.optim.SGD, "cuda", accumulate=n), steps=1).days for n in (1, 4)
    )
    assert four == pytest.approx(4 * one, rel=0.03)


def test_an_estimate_is_never_faster_than_its_network():
    run = dict(model="llama-3-8b", card="4090", cards=8, context=512, tokens=8 * 512 * 86_400)
    sharded = estimate(**run, stage=3)  # its days are then the seconds of one micro-batch
    assert sharded.days == pytest.approx(3 * 2 * 8.03e9 * 7 / 8 / 32e9, rel=0.001)
    assert "Sending takes longer" in sharded.assumptions
    assert estimate(**run, stage=3, accumulate=64).days == pytest.approx(sharded.days)
    alone = estimate(**run | {"cards": 1})
    assert estimate(**run, stage=0, accumulate=64).days == pytest.approx(alone.days / 8)
