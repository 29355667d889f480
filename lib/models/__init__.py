"""The things that we account for: `cruncher`, `gpt2`, `transformer` with its parts, and `optim`."""

from lib.models.cruncher import Cruncher, Linear

__all__ = ["Cruncher", "Linear"]
