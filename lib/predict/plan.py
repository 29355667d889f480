"""From one traced step to a whole run on named cards."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from lib import datasheet
from lib._numbers import plain_numbers
from lib._report import Report, dtype_name
from lib._units import si
from lib.datasheet import Card
from lib.predict._verdict import duration, memory_verdict
from lib.predict.napkin import training_days

_ARITHMETIC, _TRAFFIC = "arithmetic", "memory traffic"
_MINOR_SHARE = 0.01  # of a step's FLOPs


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` returns."""

    days: float
    verdict: str  # "fits", "close", "does not fit", or "cannot tell" if the report has a doubt
    floor_seconds: float  # of one step, with no operator faster than the card's roofline
    floor_by_component: dict[str, dict[str, float]]  # seconds under each limit
    _text: str

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    def __repr__(self) -> str:
        return self._text


@plain_numbers
def plan(
    report: Report,
    *,
    steps: float,
    card: str | Card | None = None,
    cards: int = 1,
    mfu: float = 0.5,
    dtype: object = None,
) -> Plan:
    """The time and memory of a run that repeats one traced step.

    Args:
        report: From `lib.measure.account`, or from a simulated card.
        steps: The number of such steps in the whole run. The cards share them out.
        card: A name in `lib.datasheet.names()`, or a `Card` of your own. By default it is the
            simulated card that made the report, or else an H100.
        cards: The number of cards. Each holds the whole model and, if there are several, DDP's
            buckets, which are a second copy of the gradients.
        mfu: The share of the peak that each card reaches. With recomputation, it is an HFU. If
            the step's floor does not allow so much, the time is the floor's.
        dtype: The dtype whose peak to use. By default, each matmul has that of its own dtype.
            "tf32" applies only to the float32 ones, if there are any.
    """
    if not (steps > 0 and cards >= 1):
        raise ValueError(f"steps and cards must be positive, not {steps} and {cards}")
    card = datasheet.find(card or report.card or datasheet.H100)
    if report.needs_flash_attention and not card.flash_attention:
        raise ValueError(
            f"This trace used flash attention, which {card.name} lacks, so that card would store "
            "the T × T scores. Trace it again with account(..., flash_attention=False)"
        )
    shares = _share_of_flops(report)
    priced_as = _priced_as(shares, dtype)
    peaks = _peaks(card, shares, priced_as)
    peak = 1 / sum(share / peaks[name] for name, share in shares.items())  # of this mixture
    floor = _floor(report, card, peaks)
    by_limit = sum(map(Counter, floor.values()), Counter[str]())
    floor_seconds, flops = by_limit.total(), report.flops * steps
    days = max(training_days(flops, cards, peak, mfu), floor_seconds * steps / cards / 86_400)
    highest = report.flops / peak / floor_seconds if floor_seconds else 1
    main = dict.fromkeys(priced_as[name] for name, share in shares.items() if share >= _MINOR_SHARE)
    memory = memory_verdict(report, card, cards)
    buckets = " and DDP's buckets" if cards > 1 else ""
    lines = [
        f"{flops:.3g} FLOPs take {duration(days)} on {cards:,} × {card.name} at "
        f"{min(mfu, highest):.0%} of its {' and '.join(main)} peak{'s' * (len(main) > 1)}",
        _floor_line(by_limit, highest, mfu),
        report.uncounted_text,
        report.doubt or str(memory),
        f"Assumes that each card holds the whole model{buckets}, and "
        "never waits for the others"
        + ("" if report.reserved_bytes else ". The trace used CPU kernels, and a GPU's differ"),
    ]
    verdict = "cannot tell" if report.doubt else memory.word
    return Plan(days, verdict, floor_seconds, floor, "\n".join(filter(None, lines)))


def _share_of_flops(report: Report) -> dict[str, float]:
    """By the name of their dtype, the largest first."""
    flops: Counter[str] = Counter()
    for operator in report.operators:
        flops[dtype_name(operator.dtype or "float32")] += operator.flops
    return {name: n / flops.total() for name, n in flops.most_common() if n} or {"float32": 1}


def _priced_as(shares: dict[str, float], dtype: object) -> dict[str, str]:
    if dtype == "tf32" and shares.get("float32", 0) >= _MINOR_SHARE:
        return {name: "tf32" if name == "float32" else name for name in shares}
    return {name: dtype_name(dtype or name) for name in shares}


def _peaks(card: Card, shares: dict[str, float], priced_as: dict[str, str]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name, share in shares.items():
        try:
            peaks[name] = datasheet.peak_flop_per_sec(card, priced_as[name])
        except LookupError:
            if share >= _MINOR_SHARE:
                raise
            peaks[name] = min(peaks.values())  # such as one small product in float64
    return peaks


def _floor(report: Report, card: Card, peaks: dict[str, float]) -> dict[str, dict[str, float]]:
    """Each operator takes the longer of its arithmetic's time and its memory traffic's."""
    bandwidth = datasheet.bandwidth_bytes_per_sec(card)
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: {_ARITHMETIC: 0.0, _TRAFFIC: 0.0})
    for each in (each for each in report.operators if each.flops or each.bytes_moved):
        arithmetic = each.flops and each.flops / peaks[dtype_name(each.dtype or "float32")]
        traffic = each.bytes_moved / bandwidth
        limit = _ARITHMETIC if arithmetic > traffic else _TRAFFIC
        seconds[each.component][limit] += max(arithmetic, traffic)
    return dict(seconds)


def _floor_line(by_limit: Counter[str], highest: float, mfu: float) -> str:
    if not by_limit:
        return ""
    [(limit, seconds)] = by_limit.most_common(1)
    return (
        f"A step's floor is {si(by_limit.total(), 's')}, {seconds / by_limit.total():.0%} of it "
        f"limited by {limit}. So the MFU is at most {highest:.0%}"
        + (f", and {mfu:.0%} is out of reach" if mfu > highest else "")
    )
