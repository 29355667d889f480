"""Try an answer on a teacher's own cases, whose right answers are anything that JSON can hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

from lib._marks import WAITING

_NEARLY_ZERO = 1e-12  # what rounding may leave where the answer is 0


def verdict_on_cases(
    name: str, answer: Callable[..., Any], cases: Sequence[Mapping[str, Any]], tolerance: float
) -> str:
    is_blank = False
    for case in cases:
        given = {key: value for key, value in case.items() if key != "answer"}
        shown = ", ".join(f"{key}={value!r}" for key, value in given.items()) or "no arguments"
        try:
            yours = answer(**deepcopy(given))
        except Exception as error:
            return f"✗ {name}: for {shown}, it raised {type(error).__name__}: {error}"
        if yours is ...:
            is_blank = True
        elif yours is None and case["answer"] is not None:
            return f"✗ {name}: it returned nothing. Is a `return` missing?"
        elif difference := _difference(yours, case["answer"], tolerance, "yours"):
            return f"✗ {name}: for {shown}, {difference}."
    if is_blank:
        return WAITING.format(name)
    return f"✓ {name} is right in {f'all {len(cases)} cases' if cases[1:] else 'its one case'}."


def _difference(yours: Any, right: Any, tolerance: float, place: str) -> str:
    """The first difference, in words, or "". Each number is compared with its own answer."""
    yours, right = _plain(yours), _plain(right)
    if isinstance(yours, list) and isinstance(right, list) and len(yours) == len(right):
        yours, right = dict(enumerate(yours)), dict(enumerate(right))
    if isinstance(yours, dict) and isinstance(right, dict) and yours.keys() == right.keys():
        parts = (_difference(yours[k], right[k], tolerance, f"{place}[{k!r}]") for k in right)
        return next(filter(None, parts), "")
    if _is_finite(yours) and _is_finite(right):
        allowed = Fraction(tolerance) * abs(Fraction(right)) or _NEARLY_ZERO * bool(tolerance)
        is_same = abs(Fraction(yours) - Fraction(right)) <= allowed
    else:
        is_same = (isinstance(yours, type(right)) or _is_finite(yours)) and yours == right
    return "" if is_same else f"{place} is {_text(yours)} and the answer is {_text(right)}"


def _plain(value: Any) -> Any:
    """As JSON would hold it: any sequence is a list, and a key is a string."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): each for key, each in value.items()}
    return list(value) if isinstance(value, tuple | range) else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, Real | Decimal) and math.isfinite(value))


def _text(value: Any) -> str:
    try:
        text = f"{value:,}" if type(value) in (int, float) else repr(value)
    except ValueError:  # Python refuses to write out a whole number of thousands of digits
        return "too large to show"
    return text if len(text) <= 200 else f"{text[:200]}…"
