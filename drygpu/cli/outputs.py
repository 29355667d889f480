"""The files that --json, --html, --trace and --snapshot write. Each replaces only one of ours.

A file of ours is known by how it starts, so that those of earlier releases are known too.
"""

import os
import re
from pathlib import Path

from drygpu.script.job import SNAPSHOT_MARK

_STARTS = {
    "json": rb'\A[\[\s]*\{\s*"verdict": "[a-z ]+",\s*"reason": ',
    "html": rb"\A<!doctype html>.*<title>Verdict for ",
    "trace": rb'\A\{"traceEvents": \[[^\]]*"host \(forecast\)"',
    "snapshot": rb"\A\x80[\x00-\xff]{0,20}" + SNAPSHOT_MARK.encode(),
}
OPTIONS = tuple(_STARTS)
_START_BYTES = 1024


def require_writable(option: str, path: Path) -> None:
    """Raise ValueError if the `option` could not write `path`, or would replace another's file."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}")
    if not path.is_file():  # it is new, or something like /dev/stdout
        return
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start and not re.search(_STARTS[option], start):
        raise ValueError(
            f"--{option} takes a file to write, and would overwrite {path}, which it did not write"
        )


def write(option: str, path: Path, content: bytes) -> None:
    """Write the file. It is checked again, because another may have appeared during the run."""
    require_writable(option, path)
    path.write_bytes(content)
