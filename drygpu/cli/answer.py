"""The verdict on a simulated run, as text and as JSON."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from drygpu.cards import Card
from drygpu.cli.memory_advice import memory_advice
from drygpu.cli.page import page
from drygpu.cli.time_advice import time_advice
from drygpu.clock.forecast import Forecast
from drygpu.report import (
    CANNOT_TELL,
    CLOSE,
    DOES_NOT_FIT,
    FITS,
    Floor,
    MemoryVerdict,
    Report,
    floor_of,
    memory_verdict,
)
from drygpu.script.job import Outcome
from drygpu.units import SECONDS_PER_DAY, cards_text, dollars_text, duration, si


class Budget(NamedTuple):
    steps: float | None = None  # of the real run
    dollars_an_hour: float | None = None  # for one GPU


class Answer:
    def __init__(
        self, outcome: Outcome, card: Card, cards: int, budget: Budget | None = None
    ) -> None:
        self._outcome = outcome
        self._budget = budget or Budget()
        self.card = card
        self.cards = cards
        self.printed = ""  # by the script, if that has been kept back
        self.report: Report | None = None
        self._doubt = outcome.failure
        if outcome.trace:
            self._doubt = outcome.trace.doubt
            # The heading gives the doubt, so the report need not.
            self.report = replace(Report(**vars(outcome.trace), card=card), doubt="")
            if self.verdict not in (FITS, CLOSE):  # a run that would stop has no time
                self.report = replace(self.report, schedule=())

    @cached_property
    def _memory(self) -> MemoryVerdict:
        assert self.report
        return memory_verdict(self.report, self.card)

    @cached_property
    def _floor(self) -> Floor:
        assert self.report
        return floor_of(self.report.operators, self.card)

    @property
    def _forecast(self) -> Forecast | None:
        return self.report.forecast if self.report else None

    @property
    def _days(self) -> float | None:
        """The time of the whole real run, if we have its number of steps and a step's time."""
        if not (self._budget.steps and self._forecast and self._outcome.steps):
            return None
        return self._budget.steps * self._forecast.seconds / SECONDS_PER_DAY

    @property
    def _dollars(self) -> float | None:
        if not (self._days and self._budget.dollars_an_hour):
            return None
        return 24 * self._days * self.cards * self._budget.dollars_an_hour

    @property
    def verdict(self) -> str:
        if self._doubt:
            return CANNOT_TELL
        return DOES_NOT_FIT if self._outcome.out_of_memory else self._memory.word

    def figures(self) -> dict[str, Any]:
        """What --json writes. A run that failed has None for each figure."""
        report = self.report
        times = self._forecast
        outcome = self._outcome
        notes = [*outcome.unseen, *(report.all_notes if report else [])]
        if outcome.files:
            notes.append(outcome.files)
        return dict(
            verdict=self.verdict,
            reason=self._doubt or outcome.out_of_memory,
            card=self.card.name,
            cards=self.cards,
            total_bytes=self.card.total_bytes,
            parameters=report and report.parameters,
            flops=report and report.flops,
            floor_seconds=report and self._floor.seconds,
            least_seconds=report and self._floor.least_seconds,
            peak_bytes=report and report.peak_bytes,
            at_peak=report and report.at_peak,
            reserved_bytes=report and report.reserved_bytes,
            sent_bytes=report and report.sent_bytes,
            sent_by_collective=report and report.sent_by_collective,
            needed_bytes=report and round(self._memory.needed_bytes),
            host_bytes=report and report.host_bytes,
            step_seconds=times and times.seconds,
            step_seconds_range=times and times.range_seconds,
            mfu=times and times.mfu,
            seconds_by_phase=times and times.by_phase,
            seconds_by_kind=times and times.by_kind,
            days=self._days,
            dollars=self._dollars,
            steps=outcome.steps,
            reached_the_end=outcome.reached_the_end,
            placeholders=report.placeholders if report else 0,
            notes=notes,
        )

    def __str__(self) -> str:
        parts = [self._opening]
        if self.report:
            parts += [str(self.report), self._floor_text(self.report)]
        parts += ["\n- ".join([title, *lines]) for title, lines in self._advice.items()]
        if self._outcome.files:
            parts.append(self._outcome.files)
        return "\n\n".join(parts)

    def html(self) -> str:
        return page(self._opening, self.report, self._advice)

    @property
    def _opening(self) -> str:
        outcome = self._outcome
        where = cards_text(self.card, self.cards)
        heading = f"Verdict for {where}: {self.verdict} ({self._how_far()})"
        if not self.report:
            return "\n".join(filter(None, [heading, outcome.failure, outcome.out_of_memory]))
        lines = [heading, self._doubt or self._needs(), outcome.out_of_memory]
        if self.verdict == FITS and not outcome.reached_the_end:
            lines.append("A larger batch or a new stage after that could need more.")
        return "\n".join(filter(None, [*lines, *outcome.unseen, self._cost()]))

    @cached_property
    def _advice(self) -> dict[str, list[str]]:
        """The pieces of advice, under each title that has any."""
        report = self.report
        advice = {}
        if report and self.verdict in (CLOSE, DOES_NOT_FIT):
            advice["What to change"] = list(memory_advice(report, self._memory))
        if report and report.forecast:
            faster = time_advice(report.schedule, self.card, report.forecast, report.steps > 0)
            advice["What would make it faster"] = list(faster)
        return {title: lines for title, lines in advice.items() if lines}

    def _cost(self) -> str:
        if not self._budget.steps:
            return ""
        days = self._days
        if not (days and self._forecast):
            return "There is no step's time to multiply by --total-steps."
        low, high = (seconds / self._forecast.seconds for seconds in self._forecast.range_seconds)
        text = (
            f"Forecast for {self._budget.steps:,.0f} steps: {duration(days)} "
            f"({duration(low * days)} to {duration(high * days)})"
        )
        if dollars := self._dollars:
            text += (
                f", and {dollars_text(dollars)} dollars ({dollars_text(low * dollars)} to "
                f"{dollars_text(high * dollars)}) at {self._budget.dollars_an_hour:g} a card-hour"
            )
        return f"{text}. That leaves out evaluation, checkpoints and restarts."

    def _how_far(self) -> str:
        steps = self._outcome.steps
        if not self._outcome.reached_the_end:
            return f"ran up to step {steps:,}" if steps else "stopped before a first step"
        if steps:
            return f"ran to the script's end, after step {steps:,}"
        return "ran to the script's end"

    def _needs(self) -> str:
        memory = self._memory
        has = f"the card has {si(memory.total_bytes, 'B')}"
        if self.verdict == CLOSE:
            return (
                f"It needs {memory.range_text}, depending on what the allocator holds, and {has}."
            )
        if self.verdict == DOES_NOT_FIT and memory.needed_bytes <= memory.total_bytes:
            return f"It ran out of memory, so it needs more than the figures below, and {has}."
        return f"It needs {si(memory.needed_bytes, 'B')} with the allocator and CUDA, and {has}."

    def _floor_text(self, report: Report) -> str:
        text = (
            f"{'A step' if report.steps else 'The run'} takes at least "
            f"{si(self._floor.least_seconds, 's')}: its floor, computed from the datasheet."
        )
        if report.sent_bytes:
            text += f"\nIts collectives alone take {si(self._floor.network_seconds, 's')}."
        return text
