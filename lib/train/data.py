"""Tokens on disk: mapped, never loaded whole, and cut into batches."""

import codecs
import mmap
import os
import re
import struct
import sys
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from drygpu.numbers import plain_numbers
from lib._warnings import warn_every_time

# llm.c's files start with 256 int32: a magic number, a version and the number of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_WINDOWS_MAP_PAST_THE_END = 8  # the error "not enough memory"
_PACKED = ".gz .bz2 .xz .zst .zip .7z .npz .parquet .pdf .docx .epub".split()
_PACKED_STARTS = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x80\x02\x8a\x0a")  # zip, gzip, an old .pt
_NOT_IN_A_LIST_OF_IDS = re.compile(rb"[^][{}\s,;:.\d]")
_LABELS_AND_EXPONENTS = re.compile(rb'\A\D{,40}|"\w*"?|(?<=\d)e\+?')
_SAMPLE_BYTES = 2**14


def open_tokens(
    path: str | os.PathLike[str], dtype: DTypeLike | None = None, *, read_ahead: bool = False
) -> NDArray[Any]:
    """Map the file at `path` as a read-only 1-D array of tokens.

    A real .npy and llm.c's .bin say what they hold. Other raw tokens need `dtype`. Any other file
    is text, whose tokens are its bytes. Ask for `read_ahead` to read long stretches quickly.
    A file that seems to hold something else is a ValueError.
    """
    try:
        tokens = _map(Path(path).expanduser(), None if dtype is None else np.dtype(dtype))
        if tokens.dtype.kind not in "iu":
            raise ValueError(f"tokens must be integers, not {tokens.dtype.name}")
        if dtype is not None and tokens.dtype.name != np.dtype(dtype).name:
            raise ValueError(f"its header says {tokens.dtype.name}, not {np.dtype(dtype).name}")
        if tokens.ndim != 1 or len(tokens) == 0:
            raise ValueError(f"tokens must be one non-empty row, not of shape {tokens.shape}")
    except (ValueError, TypeError, SyntaxError) as error:  # np.dtype raises all three
        raise ValueError(f"{path}: {error}") from None
    if sys.platform != "win32" and not read_ahead and isinstance(tokens.base, mmap.mmap):
        tokens.base.madvise(mmap.MADV_RANDOM)  # or each small window would fetch its neighbours too
    return tokens


def _map(path: Path, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    size = path.stat().st_size
    if size == 0:
        raise ValueError("the file is empty")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, TokenError) as error:
            raise ValueError(f"the contents do not fit the .npy header ({error})") from None
        except OSError as error:
            if getattr(error, "winerror", None) != _WINDOWS_MAP_PAST_THE_END:
                raise
            raise ValueError("the contents do not fit the .npy header (it is cut off)") from None
        if extra := size - array.offset - array.nbytes:
            raise ValueError(f"{extra:,} bytes at the end do not fit the .npy header")
        return array
    if any(head[:4] == start[:4] for start in _LLMC_DTYPES):
        if head[:8] not in _LLMC_DTYPES:
            raise ValueError("it has an llm.c header of an unknown version")
        dtype, count = np.dtype(_LLMC_DTYPES[head[:8]]), int.from_bytes(head[8:12], "little")
        if size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
            raise ValueError(f"{size:,} bytes do not fit the header's {count:,} {dtype} tokens")
        return np.memmap(path, dtype, mode="r", offset=_LLMC_HEADER_BYTES)
    # NumPy would map any of the files that are refused below, and the run would train on garbage.
    if head.startswith(_PACKED_STARTS) or path.suffix.lower() in _PACKED:
        raise ValueError("it is compressed or packed: extract its text, or np.save its tokens")
    if dtype != np.uint8 and _is_a_list_of_ids(head):
        raise ValueError(
            "it is a list of numbers, which would be read as digits. If they are token ids, save "
            "them with np.save. To read its bytes, give the dtype uint8"
        )
    if dtype is None:
        _require_text(path, head)
        return np.memmap(path, np.uint8, mode="r")
    if size % dtype.itemsize:
        raise ValueError(f"{size:,} bytes are not a whole number of {dtype} tokens")
    _require_wide_enough(head, dtype)
    return np.memmap(path, dtype, mode="r")


def _is_a_list_of_ids(head: bytes) -> bool:
    """As JSON, a CSV file or np.savetxt writes them."""
    rest = _LABELS_AND_EXPONENTS.sub(b"", head)
    return not _NOT_IN_A_LIST_OF_IDS.search(rest) and len(re.findall(rb"\d[\s,;]", rest)) >= 8


def _require_text(path: Path, head: bytes) -> None:
    if path.suffix.lower() in (".bin", ".npy"):
        raise ValueError("raw tokens have no header, so give their dtype, such as uint16")
    text, decoded = codecs.utf_8_decode(head, "ignore", False)  # `head` may end inside a character
    if len(text.encode()) < decoded or head.count(0) > len(head) // 100:
        advice = "Save it as UTF-8, or give the dtype of its tokens (uint8, for its bytes)"
        if path.suffix.lower() != ".txt":
            raise ValueError(f"it is not UTF-8 text. {advice}")
        warn_every_time(f"{path} is not UTF-8 text, but is read as bytes. {advice}", stacklevel=4)


def _require_wide_enough(head: bytes, dtype: np.dtype[Any]) -> None:
    """If the real tokens are 2 or 4 times as wide, every fourth one here is the top part of one."""
    sample = np.frombuffer(head, f"u{dtype.itemsize}") if dtype.kind in "iu" else np.zeros(0)
    if len(sample) >= 64 and (top := int(sample[3::4].max())) < min(16, sample[::4].max() / 4):
        raise ValueError(
            f"it seems to have a wider dtype than {dtype}: every fourth token is at most {top}. "
            "If the dtype is right, save the tokens with np.save, which records it"
        )


@plain_numbers
def get_batch(
    tokens: NDArray[Any], batch_size: int, context: int, generator: torch.Generator
) -> tuple[Int[Tensor, "batch context"], Int[Tensor, "batch context"]]:
    """Inputs and targets: random windows of `tokens`, and the same windows one token later.

    There are `batch_size` windows of `context` tokens, and `generator` picks where they start.
    """
    if len(tokens) <= context:
        raise ValueError(f"{len(tokens)} tokens are too few for one window of {context} + 1")
    starts = torch.randint(len(tokens) - context, (batch_size,), generator=generator).tolist()
    windows = np.stack([tokens[start : start + context + 1] for start in starts])
    batch = torch.from_numpy(windows.astype(np.int64))
    return batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
