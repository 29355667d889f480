"""What CUDA's caching allocator would reserve. Notebook 11 explains its rules.

The sizes are torch's defaults, from c10/core/AllocatorConfig.h.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

_MIB = 2**20


class _Pool:
    """The free blocks in the segments that serve small requests, or those that serve large ones."""

    def __init__(self, smallest_remainder: int) -> None:
        self._smallest_remainder = smallest_remainder
        self._by_size: list[tuple[int, int]] = []  # (size, address), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """The start and end of the smallest free block that is large enough, if there is one."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        start, end = self._remove(self._by_size[index][1])
        if end - start - size < self._smallest_remainder:
            return start, end
        self.give(start + size, end)
        return start, start + size

    def give(self, start: int, end: int) -> None:
        """Free a block, and merge it with any free neighbour."""
        if start in self._start_of:
            start, _ = self._remove(self._start_of[start])
        if end in self._end_of:
            _, end = self._remove(end)
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return start, end


def reserved_bytes(requests: Iterable[tuple[int, int]]) -> int:
    """What CUDA's allocator reserves for these `requests`, on a card with room to spare.

    Each request is (a tensor's number, its bytes). 0 bytes frees that tensor.
    """
    small, large = _Pool(smallest_remainder=512), _Pool(smallest_remainder=_MIB + 1)
    in_use: dict[int, tuple[_Pool, tuple[int, int]]] = {}
    reserved = next_address = 0
    for tensor, nbytes in requests:
        old = in_use.pop(tensor := int(tensor), None)
        if nbytes:
            size = _round_up(int(nbytes), 512)
            pool = small if size <= _MIB else large
            while (block := pool.take(size)) is None:
                segment = _segment_for(size)
                pool.give(next_address, next_address + segment)
                reserved += segment
                next_address += segment + 1  # leave a gap: segments never merge
            in_use[tensor] = pool, block
        if old:  # freed, or copied to a larger block
            old[0].give(*old[1])
    return reserved


def _segment_for(size: int) -> int:
    if size <= _MIB:
        return 2 * _MIB
    return 20 * _MIB if size < 10 * _MIB else _round_up(size, 2 * _MIB)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
