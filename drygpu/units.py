"""Numbers as text."""

from drygpu.cards import Card

_PREFIXES = [*"qryzafpnµm", "", *"kMGTPEZYRQ"]  # each is 1,000 times the one before
_NO_PREFIX = _PREFIXES.index("")
SECONDS_PER_DAY = 86_400


def si(value: float, unit: str) -> str:
    """`value` to three digits, with a decimal prefix on `unit`.

    >>> si(2_415_919_104, "B")
    '2.42 GB'
    """
    digits, _, exponent = f"{value:.2e}".partition("e")
    power = int(exponent or 0)  # infinity and NaN have none
    thousands = max(-_NO_PREFIX, min(power // 3, _NO_PREFIX))
    number = float(digits) * 10.0 ** (power - 3 * thousands)
    return f"{number:zg} {_PREFIXES[_NO_PREFIX + thousands]}{unit}".strip().replace("-", "−")


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(days: float) -> str:
    """A length of time in seconds if it is under ten minutes, and otherwise in hours or days."""
    seconds = SECONDS_PER_DAY * days
    if seconds < 600:
        return si(seconds, "s")
    return f"{days:,.1f} days" if days >= 1 else f"{24 * days:.3g} hours"


def dollars_text(dollars: float) -> str:
    return f"{dollars:,.0f}" if dollars >= 100 else f"{dollars:.2f}"


def cards_text(card: Card, cards: int) -> str:
    return f"{cards:,} × {card.name}" if cards > 1 else f"one {card.name}"
