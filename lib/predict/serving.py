"""The napkin of notebook 12 in one call: the memory and speed of serving a model on one card."""

import math
from dataclasses import dataclass
from textwrap import fill

from lib import datasheet
from lib._config import FAMILIES
from lib._numbers import plain_numbers
from lib._units import si
from lib.datasheet import Card
from lib.kinds import KV_CACHE, PARAMETERS, TEMPORARIES
from lib.predict import napkin
from lib.predict._settings import peak_flop_per_sec, require_among, require_at_least_1, shape_of
from lib.predict._verdict import HasAVerdict, MemoryVerdict, parameters_text
from lib.shape import Shape

WEIGHT_BITS = {16: 2, 8: 1, 4: 4 / 8 + 4 / 64}  # bytes. At 4 bits, each 64 share a float32 scale
_MARGIN = 1.05  # for the allocator


@dataclass(frozen=True, repr=False)
class Serving(HasAVerdict):
    """What `estimate_serving` returns."""

    tokens_per_sec: float  # at most, for all the conversations together
    limit: str  # "arithmetic" or "memory traffic"
    prefill_seconds: float  # at least, for one prompt of the whole context
    largest_batch: int  # that fits
    ledger: dict[str, float]  # bytes by kind
    assumptions: str
    _memory: MemoryVerdict

    @property
    def time_text(self) -> str:
        return (
            f"At most {self.tokens_per_sec:,.0f} tokens a second in all, limited by {self.limit}. "
            f"A full prompt takes {si(self.prefill_seconds, 's')} or more. "
            f"The largest batch is {self.largest_batch:,}"
        )

    def __repr__(self) -> str:
        return "\n".join(fill(x, 100) for x in (self.time_text, self.memory_text, self.assumptions))


@plain_numbers
def estimate_serving(
    model: str | Shape = "llama-3-8b",
    *,
    card: str | Card = datasheet.H100,
    batch: int = 1,
    context: int = 8192,
    weight_bits: int = 16,
) -> Serving:
    """The memory and the highest speed of generating text on one card, by formula.

    Args:
        model: A name in `lib.shape.PRESETS`, or a `Shape`.
        card: A name in `lib.datasheet.names()`, or a `Card` of your own.
        batch: The conversations that are served together.
        context: The tokens in each one's KV cache, which is 16-bit.
        weight_bits: 16, 8 or 4, for the blocks' weights. The arithmetic is in 16 bits.

    >>> round(estimate_serving("llama-3-8b", context=8192).tokens_per_sec)
    208
    """
    require_among("weight_bits", weight_bits, WEIGHT_BITS)
    require_at_least_1(batch=batch, context=context)
    shape, card = shape_of(model), datasheet.find(card)
    table, size = shape.vocab * shape.width, WEIGHT_BITS[weight_bits]
    tables = table * (1 if shape.tied else 2)
    blocks = napkin.transformer_parameters(shape) - tables
    weights, cached = size * blocks + 2 * tables, _cached_tokens(shape, context)
    cache = 2 * cached * napkin.kv_elements_per_token(shape)

    # A step reads the head, the experts that any token has chosen, and every cache.
    idle = shape.experts * (1 - shape.active_experts / shape.experts) ** batch
    unread = idle * shape.layers * 3 * shape.width * shape.mlp
    traffic = size * (blocks - unread) + 2 * table + batch * cache
    peak = peak_flop_per_sec(card, "16-bit")
    token_seconds = napkin.transformer_flops_per_token(shape, cached) / 3 / peak
    seconds = {
        "arithmetic": batch * token_seconds,
        "memory traffic": traffic / datasheet.bandwidth_bytes_per_sec(card),
    }
    limit = max(seconds, key=seconds.__getitem__)
    # A prompt's tokens attend to half of it on average, and only the last one needs logits.
    prompt_flops = context * (
        napkin.transformer_flops_per_token(shape, cached // 2) / 3 - 2 * table
    )

    in_prefill = 2 * context * (shape.active_experts * 3 * shape.mlp + 4 * shape.width)
    logits = 6 * shape.vocab  # for each conversation, with their copy in float32
    ledger = {
        PARAMETERS: weights,
        KV_CACHE: batch * cache,
        TEMPORARIES: in_prefill + batch * logits,
    }
    tensors, total = sum(ledger.values()), datasheet.total_memory_bytes(card)
    room = (total - datasheet.CONTEXT_BYTES) / _MARGIN - weights - in_prefill
    except_for = " but for the embedding and the head" if weight_bits < 16 else ""
    assumptions = (
        f"Assumes {parameters_text(shape)}, {weight_bits}-bit weights{except_for}, "
        "a full 16-bit KV cache that is allocated once, one prompt at a time, "
        "and no stored attention scores"
    )
    return Serving(
        batch / seconds[limit],
        limit,
        prompt_flops / peak,
        max(0, math.floor(room / (cache + logits))),
        ledger,
        assumptions,
        MemoryVerdict(tensors, _MARGIN * tensors, total),
    )


def _cached_tokens(shape: Shape, context: int) -> int:
    """On average over the blocks. One with a sliding window keeps only that."""
    every = FAMILIES[shape.model_type].unwindowed_every if shape.model_type else 0
    whole = shape.layers // every / shape.layers if every else 0
    return round(whole * context + (1 - whole) * min(context, shape.sliding_window or context))
