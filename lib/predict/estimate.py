"""The whole lecture's napkin in one call: the time and memory of a Transformer's training run."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import metadata
from textwrap import fill

from lib import datasheet
from lib._config import FAMILIES
from lib._numbers import plain_numbers
from lib.datasheet import Card
from lib.kinds import GRADIENTS, TEMPORARIES
from lib.predict import napkin
from lib.predict._verdict import MemoryVerdict, duration
from lib.predict.peak import worst_moment
from lib.shape import PRESETS, Shape

_ALL_IN_16_BITS = "16-bit, optimizer state too"  # what torch's optimizers keep for 16-bit weights
RECIPES = {  # notebook 07's, as bytes of (weights, gradients, master weights)
    "float32": (4, 4, 0),
    "autocast": (4, 4, 0),
    _ALL_IN_16_BITS: (2, 2, 0),
    "16-bit, no master weights": (2, 2, 0),
    "16-bit with master weights": (2, 2, 4),
    "16-bit, float32 gradients": (2, 4, 4),
    "16-bit, gradients in both formats": (2, 6, 4),
}
OPTIMIZERS = {"SGD": 0, "Momentum": 1, "AdaGrad": 1, "RMSProp": 1, "Adam": 2, "AdamW": 2}  # moments
_ATTENTIONS = ("built in", "no flash", "written out")


@dataclass(frozen=True, repr=False)
class Estimate:
    """What `estimate` returns."""

    flops: float  # the model's FLOPs, so without recomputation. Report.flops includes it
    days: float  # with recomputation
    gpu_hours: float
    ledger: dict[str, float]  # bytes on each card, by kind; master weights count as optimizer state
    capacity_bytes: int  # as advertised
    assumptions: str
    _memory: MemoryVerdict

    @property
    def total_bytes(self) -> int:
        """What the card really has."""
        return int(self._memory.total_bytes)

    @property
    def verdict(self) -> str:
        """One of "fits", "close" and "does not fit"."""
        return self._memory.word

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def time_text(self) -> str:
        hours = f"{self.gpu_hours:,.0f}" if self.gpu_hours >= 100 else f"{self.gpu_hours:.3g}"
        return f"{self.flops:.3g} FLOPs take {duration(self.days)}, or {hours} GPU hours"

    @property
    def memory_text(self) -> str:
        return str(self._memory)

    def __repr__(self) -> str:
        return f"{self.time_text}\n{self.memory_text}\n{fill(self.assumptions, 100)}".strip()


@plain_numbers
def estimate(
    model: str | Shape = "llama-3-70b",
    *,
    tokens: float = 15e12,
    card: str | Card = datasheet.H100,
    cards: int = 1024,
    mfu: float = 0.5,
    recipe: str = "16-bit with master weights",
    optimizer: str = "AdamW",
    batch: int = 1,
    context: int = 8192,
    checkpointed: bool = False,
    stage: int = 3,
    attention: str = "built in",
) -> Estimate:
    """The time and memory of a Transformer's training run, by formula.

    Args:
        model: A name in `lib.shape.PRESETS`, or a `Shape`.
        tokens: The tokens in the whole run.
        card: A name in `lib.datasheet.names()`, or a `Card` of your own.
        cards: The number of cards.
        mfu: The share of the peak that each card reaches. With `checkpointed`, it is an HFU.
        recipe: The dtypes of the weights and gradients: a name in `RECIPES`.
        optimizer: A name in `OPTIMIZERS`. Its state is float32, unless the recipe says otherwise.
        batch: The sequences on each card at a time.
        context: The tokens in each sequence.
        checkpointed: Whether every block is recomputed, which adds a third to the time.
        stage: ZeRO's stage from 1 to 3, or 0 for no sharding.
        attention: "built in" for the best kernel that the card has, "no flash" for a build of torch
            without flash attention, as on Windows, or "written out" for stored T x T scores.

    The ledger is that of the step's worst moment, with the gradients alive, as they are when they
    are accumulated. The result's `assumptions` has the rest.

    >>> round(estimate("llama-3-8b", tokens=1e12, cards=64, context=4096).days)
    19
    """
    if not isinstance(model, Shape):
        _require_among("model", model, PRESETS)
    _require_among("recipe", recipe, RECIPES)
    _require_among("optimizer", optimizer, OPTIMIZERS)
    _require_among("stage", stage, range(4))
    _require_among("attention", attention, _ATTENTIONS)
    for name, value in dict(tokens=tokens, cards=cards, batch=batch, context=context).items():
        if not 1 <= value < math.inf:
            raise ValueError(f"{name} must be at least 1, not {value}")

    shape, card = PRESETS[model] if isinstance(model, str) else model, datasheet.find(card)
    precision = recipe if recipe in ("float32", "autocast") else "16-bit"
    flops = tokens * napkin.transformer_flops_per_token(shape, context)
    executed = flops * (8 / 6 if checkpointed else 1)
    days = napkin.training_days(executed, cards, _peak_flop_per_sec(card, precision), mfu)

    scores = _stores_scores(shape, card, context, precision, attention)
    ledger = _model_state(shape, recipe, optimizer, cards, stage)
    ledger |= worst_moment(shape, batch * context, context, precision, scores, checkpointed)
    # The formula may be 10% low. The allocator may hold the large temporaries twice.
    held_twice = ledger[TEMPORARIES]
    ledger[TEMPORARIES] += _communication_buffers(shape, recipe, cards, stage, ledger[GRADIENTS])
    tensors = sum(ledger.values())
    memory = MemoryVerdict(tensors, 1.15 * tensors + held_twice, datasheet.total_memory_bytes(card))

    sharding = f"ZeRO-{stage} sharding" if stage else "no sharding, with DDP's buckets"
    whose = f"transformers' {shape.model_type} and its loss, " if shape.model_type else ""
    assumptions = (
        f"Assumes {whose}{sharding if cards > 1 else 'no sharding'}, {recipe}, fused {optimizer}, "
        f"accumulated gradients, {'stored' if scores else 'no stored'} attention scores, and no "
        "waiting for the network"
    )
    hours = 24 * days * cards
    return Estimate(flops, days, hours, ledger, datasheet.memory_bytes(card), assumptions, memory)


def _peak_flop_per_sec(card: Card, precision: str) -> float:
    """A card that has both 16-bit formats has the same peak in each."""
    dtype = "float32" if precision == "float32" else "float16" if card.float16 else "bfloat16"
    return datasheet.peak_flop_per_sec(card, dtype)


def _stores_scores(shape: Shape, card: Card, context: int, precision: str, attention: str) -> bool:
    """Without flash attention, which needs 16 bits, torch before 2.14 does so for shared heads."""
    if shape.model_type and FAMILIES[shape.model_type].soft_caps:
        return True
    flash = attention == "built in" and card.flash_attention and precision != "float32"
    # transformers repeats the heads for a window's mask, but some of Gemma 3's blocks have none.
    repeated = context >= (shape.sliding_window or math.inf) and shape.model_type != "gemma3_text"
    is_old = tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2])) < (2, 14)
    shared = shape.kv_heads < shape.heads and not repeated
    return attention == "written out" or (shared and is_old and not flash)


def _model_state(
    shape: Shape, recipe: str, optimizer: str, cards: int, stage: int
) -> dict[str, float]:
    weights, gradients, master = RECIPES[recipe]
    moments = (2 if recipe == _ALL_IN_16_BITS else 4) * OPTIMIZERS[optimizer]
    sizes = (weights, gradients, master + moments)
    return napkin.zero_ledger(napkin.transformer_parameters(shape), cards, stage, sizes)


def _communication_buffers(
    shape: Shape, recipe: str, cards: int, stage: int, gradient_bytes: float
) -> float:
    if cards == 1 or stage == 2:
        return 0
    if stage < 2:  # DDP's buckets
        return gradient_bytes
    # FSDP2 gathers the embedding and head, and two blocks at a time.
    two_blocks = replace(shape, layers=min(2, shape.layers))
    return RECIPES[recipe][0] * napkin.transformer_parameters(two_blocks)


def _require_among(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
