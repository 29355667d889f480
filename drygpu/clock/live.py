"""The clocks as the simulated code reads them. They catch up only when they are read."""

from collections.abc import Iterable

from drygpu.cards import Card
from drygpu.clock.timeline import Timeline
from drygpu.trace import TracedOperator

_MOST_PENDING = 10**7
_TICK_SECONDS = 2**-21  # twice the finest step of a date in a float


class LiveClock:
    def __init__(self, card: Card) -> None:
        self._timeline = Timeline(card)
        self._pending = list[TracedOperator]()
        self._last_read = -1.0
        self.add = self._pending.append

    def extend(self, operators: Iterable[TracedOperator]) -> None:
        self._pending.extend(operators)
        if len(self._pending) > _MOST_PENDING:
            self.timeline()

    def timeline(self) -> Timeline:
        """The clocks, brought up to date with all the work so far."""
        count = len(self._pending)  # another thread may be adding more
        self._timeline.run(self._pending[:count])
        del self._pending[:count]
        return self._timeline

    def now(self) -> float:
        """The host's time. Two readings always differ, since code divides by their difference."""
        timeline = self.timeline()
        if timeline.host == self._last_read:
            timeline.host += _TICK_SECONDS
        self._last_read = timeline.host
        return timeline.host
