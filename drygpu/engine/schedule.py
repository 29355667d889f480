"""Cut the stream of operators into steps, and choose the step that a report describes.

A step is all the work from the end of one update to the end of the next, so it includes a wait for
the loss and the copy of the next batch. Whatever follows the last update, such as saving the model,
belongs to no step.

The report describes the most common step, which leaves out an occasional evaluation and a last,
smaller batch. Among steps that are equally common it takes the one with the fewest operators, and
then the latest. The first step, which makes the optimizer's state, is used only if it is alone.
"""

from collections import Counter
from typing import NamedTuple

from drygpu.trace import TracedOperator


class _Rank(NamedTuple):
    """How good a step is to report. A larger one is better."""

    occurrences: int
    brevity: int


class Schedule:
    def __init__(self) -> None:
        self.operators: list[TracedOperator] = []  # since this step's first forward pass
        self.training_start: int | None = None  # where the run's first forward pass is among them
        self._lead_in: list[TracedOperator] = []  # between the last update and that forward pass
        self._update_end = 0  # where this step's last update ends among the operators
        self._updates = 0  # of optimizers, in this step
        self._updates_before = 0  # and in the step before
        self._whole_steps = 0
        self._occurrences: Counter[int] = Counter()  # of each kind of step, by its fingerprint
        self._best: list[TracedOperator] = []
        self._best_rank = _Rank(occurrences=0, brevity=0)

    def note_an_update(self, begins_a_step: bool) -> None:
        """Note that an optimizer has stepped. Several may do so in turn, in one training step."""
        if not (begins_a_step or self._updates):
            return
        if not (self._whole_steps or self._updates):
            del self.operators[: self.training_start or 0]  # such as building the model
        self._updates += 1
        self._update_end = len(self.operators)

    def note_a_forward_pass(self) -> None:
        """End the current step, if it has had its update."""
        if not self._updates:
            return
        step = self._current_step()
        rank = self._rank_of(step)
        if rank >= self._best_rank:
            self._best = step
            self._best_rank = rank
        if self._whole_steps:
            self._occurrences[_fingerprint(step)] += 1
        self._whole_steps += 1
        self._lead_in = self.operators[self._update_end :]
        self.operators = []
        self._updates_before = self._updates
        self._updates = 0

    def typical_step(self) -> tuple[TracedOperator, ...]:
        """The step to report or, if no optimizer has stepped, the whole run."""
        if not self._updates:
            return tuple(self._best if self._whole_steps else self.operators)
        step = self._current_step()
        is_whole = self._updates >= self._updates_before  # the run may have been cut between two
        is_better = is_whole and self._rank_of(step) >= self._best_rank
        return tuple(step if is_better else self._best)

    def _current_step(self) -> list[TracedOperator]:
        """Its operators, with the lead-in last, so that a trace starts with the forward pass."""
        return self.operators[: self._update_end] + self._lead_in

    def _rank_of(self, step: list[TracedOperator]) -> _Rank:
        if not self._whole_steps:
            return _Rank(occurrences=0, brevity=0)
        return _Rank(occurrences=self._occurrences[_fingerprint(step)] + 1, brevity=-len(step))


def _fingerprint(step: list[TracedOperator]) -> int:
    """Equal for steps that are alike, because the recorder keeps each operator only once."""
    return hash(tuple(map(id, step)))
