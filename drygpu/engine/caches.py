"""Recognise a KV cache, by the name of its class, argument or attribute."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_CACHE = re.compile(r"(^|_)((k|v|kv|key|value)_caches?|cache_[kv]|past_key_values)$|^caches?$")


def cached_tensors(value: Any, in_a_cache: bool = False, depth: int = 6) -> Iterator[Tensor]:
    """The tensors of a KV cache among a call's arguments and results."""
    if isinstance(value, Tensor):
        if in_a_cache and value.is_floating_point():
            yield value
    elif not depth or isinstance(value, nn.Module):
        return
    elif isinstance(value, list | tuple):
        for item in value:
            yield from cached_tensors(item, in_a_cache, depth - 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from cached_tensors(item, in_a_cache or names_a_cache(name), depth - 1)
    elif in_a_cache or type(value).__name__.endswith("Cache"):
        yield from cached_tensors(getattr(value, "__dict__", {}), True, depth)


def names_a_cache(name: object) -> bool:
    return bool(_CACHE.search(str(name)))
