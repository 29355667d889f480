"""The cost of a training step, for a model that is never allocated."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

from lib._report import Report
from lib.kinds import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, PARAMETERS
from lib.measure._flops import NO_FAST_PATH
from lib.measure._tracer.building import large_tensors_on_meta
from lib.measure._tracer.cuda_kernels import Routing, cuda_kernels
from lib.measure._tracer.errors import explaining_errors, loss_in, require_traceable
from lib.measure._tracer.fake_mode import FakeMode
from lib.measure._tracer.fakes import fake_batch, fake_weights
from lib.measure._tracer.recorder import Recorder
from lib.measure._tracer.scratch import run_with_scratch
from lib.measure._watch import SharedSetting, watch


def trace(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], Any],
    loss_fn: Callable[[Any, Any], Any],
    make_optimizer: Callable[..., torch.optim.Optimizer],
    kernels: str,
    autocast: torch.dtype | None,
    accumulate: int,
    flash_attention: bool,
) -> Report:
    with explaining_errors(), torch.random.fork_rng(devices=[]):
        with large_tensors_on_meta(limit=2**14):
            model = make_model()
        require_traceable(model)
        with large_tensors_on_meta(limit=2**22) as batch_storages:
            real_batch = make_batch()
        recorder, routing = Recorder(model), Routing(flash_attention)
        with (
            NO_FAST_PATH,
            _NO_ARGUMENT_CHECKS,
            cuda_kernels(autocast, routing) if kernels == "cuda" else nullcontext(),
            FakeMode(),
            watch(partial(run_with_scratch, kernels, recorder.run)),
            fake_weights(model),
            recorder.modules.following(),
            closing(recorder.record),
        ):
            recorder.record.label(PARAMETERS, None)
            batch, _counted = fake_batch(real_batch, batch_storages)
            recorder.record.label(ACTIVATIONS, None)
            optimizer = _new_optimizer(make_optimizer, model, kernels)
            recorder.end_phase("build", OPTIMIZER_STATE)
            _two_steps(partial(loss_fn, model, batch), optimizer, autocast, accumulate, recorder)
    return recorder.report(kernels, routing.needed_flash_attention)


@torch.enable_grad()
def _two_steps(
    forward: Callable[[], Any],
    optimizer: torch.optim.Optimizer,
    autocast: torch.dtype | None,
    accumulate: int,
    recorder: Recorder,
) -> None:
    """The first step only makes the optimizer's state, so its operators are not recorded.

    Every micro-batch after a step's first is alike, so one of them stands for them all.
    """
    second_step = [1, accumulate - 1] if accumulate > 1 else [1]
    for micro_batches, updates in [([0], 0), (second_step, 1)]:
        for calls in micro_batches:
            recorder.calls = calls
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                output = forward()
            recorder.end_phase("forward", ACTIVATIONS)
            loss_in(output).backward()
            del output
            recorder.end_phase("backward", GRADIENTS)
        recorder.calls = updates
        recorder.describe_state(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_phase("update", OPTIMIZER_STATE)
    recorder.describe_state(optimizer)


@contextmanager
def _without_argument_checks() -> Iterator[None]:
    """torch.distributions checks its arguments by reading their values."""
    before = Distribution._validate_args
    try:
        Distribution.set_default_validate_args(False)
        yield
    finally:
        Distribution.set_default_validate_args(before)


_NO_ARGUMENT_CHECKS = SharedSetting(_without_argument_checks)


def _new_optimizer(
    make_optimizer: Callable[..., torch.optim.Optimizer], model: nn.Module, kernels: str
) -> torch.optim.Optimizer:
    optimizer, parameters = make_optimizer(model.parameters()), set(model.parameters())
    for group in optimizer.param_groups:
        if not parameters.issuperset(group["params"]):
            raise ValueError("make_optimizer must make a new one, from the parameters it gets")
        # By default, torch updates all parameters at once on CUDA, and one by one on a CPU.
        if kernels == "cuda" and group.get("foreach", False) is None and group.get("fused") is None:
            group["foreach"] = True
    return optimizer
