"""Warnings that a result is incomplete."""

import sys
import warnings


def warn_every_time(message: str, stacklevel: int) -> None:
    """`warnings.warn` speaks once for each line of code, so a second result would look complete."""
    caller = sys._getframe(stacklevel)
    warnings.warn_explicit(message, UserWarning, caller.f_code.co_filename, caller.f_lineno)
