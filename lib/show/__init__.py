"""What the reader sees: units, checks and, in `plots` and `diagrams`, figures."""

from drygpu.units import si
from lib._marks import here
from lib.show._causes import likely_cause
from lib.show._check import check, check_same, compare_guess, needs_sizes, wait_for
from lib.show._folded import run_folded

__all__ = [
    "check",
    "check_same",
    "compare_guess",
    "here",
    "likely_cause",
    "needs_sizes",
    "run_folded",
    "si",
    "wait_for",
]
