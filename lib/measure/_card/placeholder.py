"""What code gets when it reads a value that the card does not have."""

import math
import struct
from functools import partialmethod
from typing import Any

import numpy as np

from lib.measure._card import lines
from lib.measure._card.replacements import THREAD, replaces
from lib.measure._errors import TraceError

TEXT = "<simulated>"
TESTS_AS = 1.0  # so a loss is positive, better than none yet, and neither tiny nor huge
# A NaN with bits of our own, which survive float(), arithmetic and float32.
_BITS = 0x7FFD_5A5A_0000_0000
NAN: float = struct.unpack("d", struct.pack("Q", _BITS))[0]
_ADVICE = (
    "The simulated card has shapes, but no values. Use torch.where in place of a branch or a "
    "boolean mask. Or run a smaller copy for real, under count_flops() and track_memory()."
)


def needs_values() -> TraceError:
    """The error to raise when a value decides what runs next."""
    what = "needs a value from the card"
    if THREAD.simulation:
        return THREAD.simulation.refusal(what, _ADVICE)
    return TraceError(f"{lines.explain(what)}\n{_ADVICE}")


def branch(guess: bool = False) -> bool:
    """The truth of a test of an unknown value. Inside a model, a `guess` could change the cost."""
    line, simulation = lines.source(lines.readers_frame(or_a_librarys=True)), THREAD.simulation
    if line.startswith("assert "):
        return not line.startswith("assert not ")
    if simulation and simulation.modules.in_forward:
        raise needs_values()
    if simulation:
        simulation.guesses[lines.short_line()] = None
    return guess


class Placeholder(float):
    """A NaN that prints as <simulated>, and stays itself in arithmetic."""

    def __new__(cls) -> "Placeholder":
        return super().__new__(cls, NAN)

    def __repr__(self) -> str:
        return TEXT

    def __format__(self, _: str) -> str:
        return TEXT

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (NAN,)

    def __bool__(self) -> bool:
        in_a_scaler = any("grad_scaler" in each.f_code.co_filename for each in lines.frames())
        return False if in_a_scaler else branch(True)  # which asks if a gradient overflowed

    def __int__(self) -> int:
        raise needs_values()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc in (np.isnan, np.isfinite):
            return np.bool_(ufunc is np.isfinite)
        return getattr(ufunc, method)(*(NAN if x is self else x for x in inputs), **kwargs)

    __hash__ = float.__hash__


def _stay(self: Placeholder, other: object = 0) -> Any:
    return self if isinstance(other, int | float | None) else NotImplemented


def _compare(_: Placeholder, name: str, other: object) -> Any:
    if not isinstance(other, int | float):
        return NotImplemented
    return branch(getattr(TESTS_AS, name)(TESTS_AS if other != other else other))


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Placeholder, f"__{_name}__", _stay)
    setattr(Placeholder, f"__r{_name}__", _stay)
for _name in "neg pos abs round floor ceil".split():
    setattr(Placeholder, f"__{_name}__", _stay)
for _name in "lt le gt ge".split():
    setattr(Placeholder, f"__{_name}__", partialmethod(_compare, f"__{_name}__"))


@replaces(math, "isnan isfinite")
def _taken_to_be_finite(_: object, original: Any, x: Any) -> bool:
    """Many loops stop if their loss is not."""
    return original(0.0 if hasattr(x, "__float__") and is_ours(float(x)) else x)


@replaces(math, "exp")
def _perplexity(_: object, original: Any, x: Any) -> float:
    return x if isinstance(x, Placeholder) else original(x)


def is_ours(number: float) -> bool:
    return number != number and struct.pack("d", abs(number)) == struct.pack("Q", _BITS)
