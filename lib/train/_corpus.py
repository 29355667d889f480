"""A token file for a training run: split in two, checked, and hashed to recognise it later."""

import hashlib
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lib.train.data import open_tokens

_BLOCK, _BLOCKS = 2**18, 256  # so we check at most 67 million tokens


class Corpus:
    """The first 90% of the tokens train, and the rest validate."""

    def __init__(self, path: Path, dtype: str | None, vocab: int, context: int) -> None:
        self.path, self.dtype, self.vocab = path, dtype, vocab
        self.version = self._version()
        with warnings.catch_warnings(record=True, action="always") as doubts:
            self.length = len(open_tokens(path, dtype))
        for doubt in doubts:
            print(f"warning: {doubt.message}", file=sys.stderr)
        self.split = self.length * 9 // 10
        if self.split <= context or self.length - self.split < 2:
            raise ValueError(
                f"{path}: {self.length} tokens are too short for a window of {context} + 1 "
                "with 10% left to validate"
            )
        self.fingerprint = self._check_and_hash()

    def require_ids_for_a_large_vocabulary(self) -> None:
        if self.vocab > 256 and self.dtype is None and self._tokens().itemsize == 1:
            raise ValueError(
                f"{self.path} is read as bytes, so --vocab {self.vocab} does not suit it. If it "
                "holds token ids, save them with np.save. If you do mean bytes, add --dtype uint8"
            )

    def _version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _tokens(self, read_ahead: bool = False) -> NDArray[Any]:
        if self._version() != self.version:
            raise ValueError(f"{self.path} changed during the run")
        # A fresh map for each use: a kept one would count every page it ever touched as our memory.
        with warnings.catch_warnings(action="ignore"):
            return open_tokens(self.path, self.dtype, read_ahead=read_ahead)

    def training(self) -> NDArray[Any]:
        return self._tokens()[: self.split]

    def validation(self) -> NDArray[Any]:
        return self._tokens()[self.split :]

    def _check_and_hash(self) -> str:
        """Check and hash the tokens: all of them or, in a huge file, evenly spaced blocks."""
        digest = hashlib.sha256()
        blocks = min(_BLOCKS, -(-self.length // _BLOCK))
        for start in np.linspace(0, max(0, self.length - _BLOCK), blocks, dtype=np.int64):
            block = np.array(self._tokens(read_ahead=True)[start : start + _BLOCK])
            self.check(block)
            digest.update(block.astype("<u4").data)  # in any dtype, the same tokens hash the same
        return f"{self.length:,} tokens, hash {digest.hexdigest()[:16]}"

    def check(self, tokens: Any) -> None:
        for token in (int(tokens.min()), int(tokens.max())):
            if not 0 <= token < self.vocab:
                raise ValueError(
                    f"{self.path}: token {token} is outside the vocabulary of {self.vocab}. "
                    "Check --vocab and --dtype"
                )
