"""Which line of the reader's code is running."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_PLUMBING, _LIBRARY, _READER = range(3)
_OURS = (
    Path(torch.__file__).parent,
    Path(__file__).parents[1],
    Path(__file__).parents[2] / "simulate",
)
_PYTHON = Path(sysconfig.get_path("stdlib"))
COMPILED_FOLDER = "simulated-compilation"


@cache
def _whose(filename: str) -> int:
    path = Path(filename)
    if any(map(path.is_relative_to, _OURS)) or COMPILED_FOLDER in filename:
        return _PLUMBING
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _LIBRARY
    generated = filename.startswith(("<frozen", "<eval_with_key"))
    return _PLUMBING if generated or path.is_relative_to(_PYTHON) else _READER


def frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is torch's, Python's or ours."""
    return _whose(frame.f_code.co_filename) == _PLUMBING


def is_the_readers(function: object) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is None or _whose(code.co_filename) == _READER


def readers_frame(or_a_librarys: bool = False) -> FrameType:
    """The innermost frame of the reader's own files, or else the innermost outside torch."""
    first = None
    frame: FrameType | None = sys._getframe(1)
    while frame:  # it runs for every allocation, and a generator would double its time
        if whose := _whose(frame.f_code.co_filename):
            if whose == _READER or or_a_librarys:
                return frame
            first = first or frame
        frame = frame.f_back
    return first or sys._getframe(1)


def source(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def short_line() -> str:
    """Such as "model.py:42"."""
    frame = readers_frame()
    return _short(frame.f_code.co_filename, frame.f_lineno)


@cache
def _short(filename: str, line: int) -> str:
    in_a_cell = "ipykernel" in filename or filename.startswith("<ipython")
    return f"{'cell' if in_a_cell else os.path.basename(filename)}:{line}"


def explain(what: str) -> str:
    """The line that did `what`, with its source. For a library's line, the reader's too."""
    inner, readers = readers_frame(or_a_librarys=True), readers_frame()
    text = f"{inner.f_code.co_filename}, line {inner.f_lineno}, {what}:\n    {source(inner)}"
    if inner is readers:
        return text
    return f"{text}\nIt was called from {readers.f_code.co_filename}, line {readers.f_lineno}."
