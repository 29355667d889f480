"""The exercises of notebook 13. The last is marked by running the plan on simulated cards."""

from functools import cache
from typing import Any

import numpy as np
import torch

from drygpu.numbers import plain
from drygpu.report import Report
from drygpu.units import si
from lib.exercises._checker import Exercise, Hint, OpenExercise, Trial, slip
from lib.measure import count_flops, simulated_card
from lib.models.transformer import Transformer, next_token_loss
from lib.predict.napkin import scaling_law, transformer_flops_per_token, transformer_parameters
from lib.shape import Shape
from lib.train.planned import CONTEXT, shape_with, train_planned

_CARD, _NEAR_THE_BEST = "A100", 0.02  # in nats
_CHOICES = {"layers": range(1, 65), "sequences": range(1, 65), "cards": (1, 2, 4, 8, 16, 24, 32)}
_SMALL = Shape(layers=2, width=32, heads=2, kv_heads=2, mlp=48, vocab=200)


def _tokens_for(shape: Shape, T: int, dollars: float, price: float, rate: float) -> float:
    with count_flops() as flops:
        next_token_loss(Transformer(shape), (torch.zeros(1, T, dtype=torch.int64),) * 2).backward()
    return T * (dollars / price * 3600) / (flops.total / rate)


def _by_the_plain_6(trial: Trial) -> float:
    return trial.dollars / trial.price * 3600 * trial.rate / 6 / transformer_parameters(trial.shape)


def _share_lost(interval: float, saving: float, between_crashes: float) -> float:
    lives = np.random.default_rng(0).exponential(between_crashes, 200_000)
    return float(1 - (lives // (interval + saving) * interval).sum() / lives.sum())


@cache
def _run(layers: int, cards: int, sequences: int, checkpointed: bool) -> Report | None:
    """None if it runs out of memory."""
    try:
        with simulated_card(_CARD, cards=cards) as cluster:
            train_planned(layers, sequences, checkpointed, steps=2)
    except torch.OutOfMemoryError:
        return None
    return cluster.report()


def _best_loss(card_seconds: float) -> float:
    """Of any size, at the FLOP/s of a large model with the most sequences that fit."""
    report = next(filter(None, (_run(28, 32, sequences, False) for sequences in (4, 3, 2, 1))))
    assert report.forecast
    flops = card_seconds * report.flops / report.forecast.seconds
    return min(
        scaling_law(
            transformer_parameters(each), flops / transformer_flops_per_token(each, CONTEXT)
        )
        for each in map(shape_with, _CHOICES["layers"])
    )


def _checked(plan: Any) -> dict[str, Any]:
    keys = [*_CHOICES, "checkpointed", "tokens"]
    if not isinstance(plan, dict) or plan.keys() != set(keys):
        given = list(plan) if isinstance(plan, dict) else plan
        raise ValueError(f"a plan is a dict with the keys {keys}, and not {given!r:.100}")
    plan = {name: plain(value) for name, value in plan.items()}
    for name, choices in _CHOICES.items():
        if plan[name] not in choices:
            allowed = "a whole number from 1 to 64" if name != "cards" else f"one of {choices}"
            raise ValueError(f"{name} must be {allowed}, not {plan[name]!r}")
    if type(plan["checkpointed"]) is not bool:
        raise ValueError(f"checkpointed must be True or False, not {plan['checkpointed']!r}")
    if not (isinstance(plan["tokens"], int | float) and 1 <= plan["tokens"] < 1e18):
        raise ValueError(f"tokens must be a positive number, such as 5e10, not {plan['tokens']!r}")
    return plan | {name: int(plan[name]) for name in _CHOICES}


def _too_large(shape: Shape, plan: dict[str, Any]) -> str:
    shard = si(16 * transformer_parameters(shape) / plan["cards"], "B")
    rest = f"the activations of {plan['sequences'] * CONTEXT:,} tokens"
    return f"a simulated {_CARD} of 40 GB runs out of memory, with a shard of {shard} and {rest}"


def _outcome(plan: Any, dollars: float, days: float, price: float) -> Trial:
    plan = _checked(plan)
    report = _run(plan["layers"], plan["cards"], plan["sequences"], plan["checkpointed"])
    if not (report and report.forecast):
        return Trial(fits=False, summary=_too_large(shape_with(plan["layers"]), plan))
    steps = plan["tokens"] / (plan["cards"] * plan["sequences"] * CONTEXT)
    hours = steps * report.forecast.seconds / 3600
    cost, loss = hours * plan["cards"] * price, scaling_law(report.parameters, plan["tokens"])
    best = _best_loss(dollars / price * 3600)
    summary = (
        f"it fits, and the forecast is {hours / 24:,.2f} days and {cost:,.0f} dollars, at an MFU "
        f"of {report.forecast.mfu:.2f}. By the law its loss is {loss:.3f}, and the best {best:.3f}"
    )
    shares = dict(spends=cost / dollars, lasts=hours / 24 / days)
    return Trial(
        fits=True, summary=summary, is_near=loss <= best + _NEAR_THE_BEST, **shares, **plan
    )


EXERCISES: dict[str, Exercise | OpenExercise] = {
    "affordable_tokens": Exercise(
        cases=[
            dict(shape=_SMALL, T=T, dollars=dollars, price=price, rate=rate)
            for T, dollars, price, rate in [(16, 100, 0.5, 1e12), (256, 3000, 2.5, 4e14)]
        ],
        measure=_tokens_for,
        tolerance=0.002,
        hints=[slip("you used 6N. Use the exact count.", lambda t: t.gave(_by_the_plain_6(t)))],
    ),
    "share_lost": Exercise(
        cases=[dict(interval=x, saving=30, between_crashes=400_000) for x in (1500, 5000, 12_000)],
        measure=_share_lost,
        tolerance=0.04,
    ),
    "my_plan": OpenExercise(
        case=dict(dollars=5000, days=7, price=1.0),
        outcome=_outcome,
        hints=[
            Hint("Work out the ledger of one card. Which line can shrink?", lambda t: not t.fits),
            Hint("It is over the budget. Use that MFU to find the tokens.", lambda t: t.spends > 1),
            Hint("It misses the deadline. More cards cost about the same.", lambda t: t.lasts > 1),
            Hint(
                "It leaves money unspent, which could buy more tokens or a larger model.",
                lambda t: not t.is_near and t.spends < 0.85,
            ),
            Hint(
                "Recomputation takes a quarter of the budget. Can the run fit without it?",
                lambda t: not t.is_near and t.checkpointed,
            ),
            Hint(
                "Compare its tokens for each parameter with the scaling law's best, and its MFU "
                "with that of more sequences at a time.",
                lambda t: not t.is_near,
            ),
        ],
    ),
}
