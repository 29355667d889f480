"""The tracer leans on torch's private names. Only tracing may fail if one of them is missing."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_INSTRUMENTS, _TORCH = Path(__file__).parent, Path(torch.__file__).parent


class TraceError(RuntimeError):
    """This code cannot be traced. The message says why, and what to change."""


@contextmanager
def naming_the_version() -> Iterator[None]:
    """A name that our own code fails to find in torch is no fault of the reader's."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        files = (Path(each.filename) for each in traceback.extract_tb(error.__traceback__))
        *_, last = (each for each in files if not each.is_relative_to(_TORCH) or "nn" in each.parts)
        if not last.is_relative_to(_INSTRUMENTS):
            raise
        raise TraceError(
            f"lib cannot trace on torch {torch.__version__}: {error}. Your code is not at fault. "
            "Install the version in requirements.txt, or update lib."
        ) from error
