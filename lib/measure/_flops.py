"""FLOPs, counted as the operators run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from drygpu.instruments import SharedSetting, operator_flops, watch
from lib._warnings import warn_every_time


class Flops:
    """What `count_flops` saw."""

    def __init__(self) -> None:
        self._total = 0
        self._uncounted = set[str]()

    @property
    def total(self) -> int:
        """The FLOPs so far, or in the whole block."""
        return self._total

    @property
    def uncounted(self) -> tuple[str, ...]:
        """The operators that may do much arithmetic, and are not in `total`."""
        return tuple(sorted(self._uncounted))


@contextmanager
def count_flops() -> Iterator[Flops]:
    """Count two FLOPs for each multiply-add of a matmul, attention, convolution or recurrence.

    Elementwise work is left out, and so are biases. Masked attention is counted in full.

    >>> with count_flops() as flops:
    ...     y = torch.ones(2, 3) @ torch.ones(3, 4)
    >>> flops.total
    48
    """

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if (count := operator_flops(op, args, kwargs, result)) is None:
            flops._uncounted.add(op.name())
        else:
            flops._total += count
        return result

    flops = Flops()
    with watch(run), _NO_FAST_PATH:
        yield flops
    if names := ", ".join(flops.uncounted):
        warn_every_time(f"The count may be too low: no FLOP formula for {names}", stacklevel=3)


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """nn.Transformer's inference path skips padding, so the count would depend on the path."""
    before = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


_NO_FAST_PATH = SharedSetting(_without_fast_path)
