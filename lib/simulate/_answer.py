"""The verdict on a simulated run, as text and as JSON."""

from dataclasses import replace
from typing import Any

from lib._report import Report
from lib._units import si
from lib.predict._verdict import cards_text, memory_verdict
from lib.predict.plan import plan
from lib.simulate._advice import advice


class Answer:
    def __init__(self, report: Report, out_of_memory: str, failure: str) -> None:
        """`out_of_memory` says where a real card would stop. A `failure` ended the run early."""
        assert report.card
        self._report, self._card, self._out_of_memory = report, report.card, out_of_memory
        self._failure, self._doubt = failure, failure or report.doubt
        self._memory = memory_verdict(report, report.card, cards=1)
        self._plan = plan(report, steps=1)

    @property
    def verdict(self) -> str:
        if self._doubt:
            return "cannot tell"
        return "does not fit" if self._out_of_memory else self._memory.word

    def figures(self) -> dict[str, Any]:
        """A run that failed has no figures."""
        report = self._report
        figures = dict(
            parameters=report.parameters,
            flops=report.flops,
            floor_seconds=self._plan.least_seconds,
            peak_bytes=report.peak_bytes,
            at_peak=report.at_peak,
            reserved_bytes=report.reserved_bytes,
            sent_bytes=report.sent_bytes,
            sent_by_collective=report.sent_by_collective,
            needed_bytes=round(self._memory.needed_bytes),
        )
        return dict(
            verdict=self.verdict,
            reason=self._doubt or self._out_of_memory,
            card=self._card.name,
            cards=report.cards,
            total_bytes=self._memory.total_bytes,
            **(dict.fromkeys(figures) if self._failure else figures),
            steps=report.steps,
            placeholders=report.placeholders,
            notes=report.notes,
        )

    def __str__(self) -> str:
        report, memory = replace(self._report, doubt=""), self._memory
        heading = f"Verdict for {cards_text(self._card, report.cards)}: {self.verdict}"
        if self._failure:
            return "\n".join(filter(None, [heading, self._failure, self._out_of_memory]))
        needs = (
            f"It needs {si(memory.needed_bytes, 'B')} with the allocator and CUDA, and the card "
            f"has {si(memory.total_bytes, 'B')}."
        )
        if report.steps:
            needs += f"\nThat is up to step {report.steps}. A larger batch later would need more."
        floor = f"{'A step' if report.steps else 'The run'} takes at least"
        parts = [
            "\n".join(filter(None, [heading, self._doubt or needs, self._out_of_memory])),
            str(report),
            f"{floor} {si(self._plan.least_seconds, 's')}: its floor, computed from the datasheet.",
        ]
        if report.sent_bytes:
            parts[-1] += f"\nIts collectives alone take {si(self._plan.network_seconds, 's')}."
        if self.verdict in ("close", "does not fit"):
            parts.append("\n- ".join(["What to change", *advice(report, memory)]))
        return "\n\n".join(parts)
