"""The training loop of `account`: two steps, since the first only makes the optimizer's state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lib._report import Report
from lib._units import si
from lib.datasheet import Card
from lib.measure._card import host
from lib.measure._card.errors import explaining_errors, loss_in, require_traceable
from lib.measure._card.recorder import Recorder
from lib.measure._card.simulation import Simulation
from lib.measure._errors import TraceError

_LARGEST_REAL_BATCH = 2**22  # elements


def two_steps(
    card: Card | None,
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], Any],
    loss_fn: Callable[[Any, Any], Any],
    make_optimizer: Callable[..., torch.optim.Optimizer] | None,
    autocast: torch.dtype | None,
    accumulate: int,
) -> Report:
    """With no `card`, it follows the CPU's kernels."""
    simulation = Simulation(card, for_account=True)
    with explaining_errors(), torch.random.fork_rng(devices=[]), torch.enable_grad(), simulation:
        model, batch = _on_the_card(simulation, make_model, make_batch, bool(make_optimizer))

        def forward() -> Any:
            simulation.recorder.begin("forward")
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                return simulation.modules.as_a_forward_pass(loss_fn, model, batch)

        if make_optimizer:
            _train(simulation.recorder, forward, _new_optimizer(make_optimizer, model), accumulate)
        else:
            simulation.recorder.operators.clear()
            torch.no_grad()(forward)()
        report = replace(simulation.report(), parameters=sum(p.numel() for p in model.parameters()))
    if report.doubt:
        raise TraceError(f"{report.doubt} Run eagerly, it peaks at {si(report.peak_bytes, 'B')}.")
    return report


def _train(
    recorder: Recorder,
    forward: Callable[[], Any],
    optimizer: torch.optim.Optimizer,
    accumulate: int,
) -> None:
    # Every micro-batch after a step's first is alike, so one of them stands for them all.
    for micro_batches in (1, min(2, accumulate)):
        for micro_batch in range(micro_batches):
            recorder.calls = accumulate - 1 if micro_batch else 1
            output = forward()
            loss_in(output).backward()
            del output
        recorder.calls = 1
        optimizer.step()
        optimizer.zero_grad()


def _on_the_card(
    simulation: Simulation,
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], Any],
    trains: bool,
) -> tuple[nn.Module, Any]:
    simulation.host.largest, simulation.host.weight_bytes_left = host.SMALL, 0
    require_traceable(model := make_model())
    if trains and not any(module.training for module in model.modules()):
        model.train()
        simulation.note("The model was in eval mode. It was traced in training mode.")
    simulation.host.largest = _LARGEST_REAL_BATCH
    batch = make_batch()
    simulation.one_device = True
    simulation.modules.adopt(model)
    simulation.modules.move_to_the_card(model)
    return model, tree_map_only(Tensor, simulation.host.twin, batch)


def _new_optimizer(
    make_optimizer: Callable[..., torch.optim.Optimizer], model: nn.Module
) -> torch.optim.Optimizer:
    optimizer, parameters = make_optimizer(model.parameters()), set(model.parameters())
    if not all(parameters.issuperset(group["params"]) for group in optimizer.param_groups):
        raise ValueError("make_optimizer must make a new one, from the parameters it gets")
    return optimizer
