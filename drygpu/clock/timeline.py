"""The clocks of the host, of each stream, of PCIe and of the network.

A launch advances the host's clock. A kernel starts once it has been launched and its stream is
free. A wait brings the host's clock up to a stream's. The overhead of small kernels, a timing that
forgets to synchronise, and the overlap of sending with computing all follow from that.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from drygpu import trace
from drygpu.cards import Card
from drygpu.clock import speeds
from drygpu.clock.kernels import copy_seconds, kernel_seconds
from drygpu.clock.network import collective_seconds
from drygpu.trace import TracedOperator

# What a piece of work runs on, besides the two directions of PCIe.
KERNELS = "kernels"
NETWORK = "network"


class Cost(NamedTuple):
    operator: TracedOperator
    host_seconds: float
    seconds: float  # on the card, or on a link
    runs_on: str  # "" if it runs on the host alone


class Span(NamedTuple):
    """When an operator ran: on the host, and then on the card."""

    operator: TracedOperator
    called: float
    returned: float
    start: float
    end: float  # the same as `start` if it launched nothing


def cost_of(operator: TracedOperator, card: Card) -> Cost:
    work = operator.work
    calls = operator.calls
    if work.kind in trace.RANGES:
        return Cost(operator, 0, 0, "")
    if work.kind in trace.MARKS:
        host = work.sizes[0] if work.kind == trace.SLEEP else speeds.VIEW_SECONDS
        return Cost(operator, host, 0, "")
    if work.kind == trace.NO_KERNEL:
        return Cost(operator, calls * speeds.VIEW_SECONDS, 0, "")
    call = speeds.COMPILED_SECONDS if work.kind == "compiled" else speeds.OPERATOR_SECONDS
    host = calls * (call + work.launches * speeds.LAUNCH_SECONDS)
    if operator.collective:
        return Cost(operator, host, collective_seconds(operator.collective, card), NETWORK)
    if work.kind in trace.COPIES:
        seconds = calls * copy_seconds(operator, card)
        is_pinned = work.sizes[1]  # if not, the host does the copying, and is busy for as long
        return Cost(operator, host if is_pinned else host + seconds, seconds, work.kind)
    return Cost(operator, host, calls * kernel_seconds(operator, card), KERNELS)


class Timeline:
    def __init__(self, card: Card, free: Iterable[str] = ()) -> None:
        """Work that runs on one of `free`, such as the network, is taken to need no time."""
        self._card = card
        self._free = set(free)
        self.host = 0.0
        self.streams: dict[int, float] = defaultdict(float)  # when each has finished its work
        self.events: list[float] = []  # the time of each that has been recorded
        self.spans: list[Span] | None = None  # set it to a list, to keep them
        self._links: dict[str, float] = defaultdict(float)
        self._queue = deque([0.0] * speeds.QUEUE_LENGTH, speeds.QUEUE_LENGTH)  # the kernels' ends
        self._costs: dict[int, Cost] = {}  # by the operator's id, which its Cost keeps unique

    @property
    def end(self) -> float:
        """When all that has been launched has finished."""
        return max([self.host, *self.streams.values()])

    def cost(self, operator: TracedOperator) -> Cost:
        if (cost := self._costs.get(id(operator))) is None:
            cost = cost_of(operator, self._card)
            if cost.runs_on in self._free:
                cost = cost._replace(host_seconds=speeds.OPERATOR_SECONDS, seconds=0)
            self._costs[id(operator)] = cost
        return cost

    def run(self, operators: Iterable[TracedOperator]) -> None:
        costs = self._costs
        streams = self.streams
        queue = self._queue
        for operator in operators:
            _, host_seconds, seconds, runs_on = costs.get(id(operator)) or self.cost(operator)
            called = self.host
            start = end = self.host = called + host_seconds
            if runs_on:
                if queue[0] > start:
                    start = self.host = queue[0]
                stream = operator.stream
                if runs_on != KERNELS:
                    start = self._take_a_link(operator, runs_on, seconds, called)
                elif streams[stream] > start:
                    start = streams[stream]
                streams[stream] = end = start + seconds
                queue.append(end)
                if stream and runs_on == KERNELS and streams[0] > start:
                    streams[0] += seconds  # kernels of two streams share the multiprocessors
            elif operator.work.kind != trace.NO_KERNEL:
                self._mark(operator)
            if self.spans is not None:
                self.spans.append(Span(operator, called, self.host, start, end))

    def _take_a_link(
        self, operator: TracedOperator, link: str, seconds: float, called: float
    ) -> float:
        """Reserve a link, and return when the transfer starts.

        A link carries one thing at a time, whichever stream that is from.
        """
        launched = (
            self.host - seconds if link != NETWORK and not operator.work.sizes[1] else self.host
        )
        start = max(launched, called, self.streams[operator.stream], self._links[link])
        self._links[link] = start + seconds
        return start

    def _mark(self, operator: TracedOperator) -> None:
        kind = operator.work.kind
        stream = operator.stream
        if kind == trace.RECORD_EVENT:
            self.events.append(max(self.host, self.streams[stream]))
        elif kind == trace.WAIT_FOR_THE_STREAM:
            self.host = max(self.host, self.streams[stream])
        elif kind == trace.WAIT_FOR_THE_CARD:
            self.host = self.end
        elif kind in (trace.WAIT_FOR_AN_EVENT, trace.STREAM_WAITS):
            back = int(operator.work.sizes[0])
            event = self.events[-back] if back <= len(self.events) else 0
            if kind == trace.STREAM_WAITS:
                self.streams[stream] = max(self.streams[stream], event)
            else:
                self.host = max(self.host, event)
