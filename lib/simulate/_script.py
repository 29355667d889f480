"""Run a script on the card, as `python` would, until it has taken enough steps."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from lib._report import Report
from lib._units import si
from lib.datasheet import Card
from lib.measure._errors import TraceError, naming_the_version
from lib.predict._verdict import cards_text
from lib.simulate._answer import Answer

with naming_the_version():
    from lib.measure._card import lines
    from lib.measure._card.repeats import Repeats
    from lib.measure._card.saving import NothingToLoad
    from lib.measure._card.simulation import Simulation

_OURS = Path(__file__).parents[1]
_WAIT_FOR_AN_OPTIMIZER = 10  # further steps, for one that steps less often, as a GAN's may
_MOST_CAUGHT = 20  # out-of-memory errors, for a script that tries smaller batches
_CATCHES_IT = {"OutOfMemoryError", "should_reduce_batch_size", "is_oom_error"}


class _Enough(BaseException):
    """Not an Exception, so that a script is unlikely to catch it."""


class _Run:
    def __init__(self, card: Card, cards: int | None, steps: int) -> None:
        self.simulation, self._steps = Simulation(card, cards), steps
        self.simulation.modules.repeats = Repeats(self.simulation)
        self.simulation.recorder.after_an_update = self._stop_if_enough
        assert self.simulation.memory
        self.simulation.memory.when_full = self._when_full
        self.report: Report | None = None
        self.out_of_memory = self.failure = self._last_raised = ""
        self._raised = 0

    def _stop_if_enough(self) -> None:
        recorder = self.simulation.recorder
        first = next(iter(recorder.steps.values()), 0)
        fewest = min([first, *(recorder.steps[id(each)] for each in recorder.optimizers)])
        if fewest >= self._steps or first >= self._steps + _WAIT_FOR_AN_OPTIMIZER:
            self.simulation.doubt = self.simulation.doubt or self._growth()
            self.report = self.report or self.simulation.report()
            raise _Enough

    def _growth(self) -> str:
        """A doubt, if each step leaves as many more tensors behind."""
        memory, held = self.simulation.memory, self.simulation.recorder.held_after_steps[-3:]
        if len(held) < 3 or not memory or self.out_of_memory:
            return ""
        if (growth := held[2] - held[1]) < 2**20 or abs(held[1] - held[0] - growth) > growth / 100:
            return ""
        steps = (memory.capacity - self.simulation.recorder.record.peak) // growth + self._steps
        return (
            f"Memory grows by {si(growth, 'B')} with each step, so the card would be full after "
            f"about {steps:,.0f} steps. Does the script keep each step's outputs or loss?"
        )

    def _when_full(self, message: str) -> None:
        """Go on, to find how much the run needs, unless the script is ready for the error."""
        codes = [each.f_code for each in lines.frames() if not lines.is_plumbing(each)]
        texts = [each for code in codes for each in code.co_consts if isinstance(each, str)]
        is_caught = any(_CATCHES_IT & set(code.co_names) for code in codes)
        is_caught |= any("out of memory" in each and len(each) < 30 for each in texts)
        self.out_of_memory = f"{lines.explain('would raise OutOfMemoryError')}\n{message}"
        if is_caught and self._raised < _MOST_CAUGHT:
            self._raised += 1
            self.simulation.note("The script expects an out-of-memory error, and was given one.")
            self._last_raised, self.out_of_memory = self.out_of_memory, ""
            raise torch.OutOfMemoryError(message)

    def go(self, program: list[str]) -> None:
        try:
            _as_python_would(program)
        except _Enough:
            pass
        except SystemExit as stop:
            if stop.code and not self.report:
                self.failure = f"The script stopped early, with {stop.code!r}."
        except TraceError as error:
            if isinstance(error, NothingToLoad) and self.simulation.recorder.backward_passes > 1:
                self.simulation.note("The run ended where it loads its own checkpoint.")
            else:
                self.failure = str(error)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and self._last_raised:
                self.out_of_memory = f"{self._last_raised}\nThe script ended there, and needs more."
            elif not self.report:
                _print_the_scripts_traceback(error)
                self.failure = (
                    f"The script raised {traceback.format_exception_only(error)[0].strip():.300}"
                )
        self.report = self.report or self.simulation.report()


def run(
    card: Card, cards: int | None, steps: int, program: list[str], at_exit: Callable[[], None]
) -> Answer:
    """`at_exit` is called on the card, since what a script does at its exit may be to save."""
    print(
        f"Simulating {cards_text(card, cards or 1)}. It has no values, and any time or speed that "
        "the script prints is not a GPU's.\n",
        flush=True,
    )
    script = _Run(card, cards, steps)
    with redirect_stdout(sys.stdout), script.simulation:  # which restores it afterwards
        try:
            script.go(program)
        finally:
            at_exit()
    assert script.report
    recorder = script.simulation.recorder
    trained_blindly = script.simulation.guesses and not (
        recorder.backward_passes and recorder.steps
    )
    if not script.failure and not script.report.peak_bytes and not script.out_of_memory:
        script.failure = "The script put nothing on the card. Does it need a flag to use CUDA?"
    elif (
        not script.failure
        and script.report.cards > 1
        and script.report.steps
        and not script.report.sent_bytes
    ):
        script.failure = (
            "The script sent nothing to the other cards. Does it use DDP or fully_shard?"
        )
    elif not script.failure and recorder.has_an_optimizer and trained_blindly:
        script.failure = "The script took no training step, perhaps because it tests a value."
    return Answer(script.report, script.out_of_memory, script.failure)


def _as_python_would(program: list[str]) -> None:
    is_a_module = program[0] == "-m"
    folder = os.getcwd() if is_a_module else os.path.dirname(os.path.realpath(program[0]))
    sys.path[0] = folder
    theirs = PathFinder.find_spec("lib", [folder])
    if theirs and not Path(theirs.origin or folder).is_relative_to(_OURS):  # a `lib` of its own
        for name in [name for name in sys.modules if name.partition(".")[0] == "lib"]:
            del sys.modules[name]
    sys.argv = program[is_a_module:]
    if is_a_module:
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")


def _print_the_scripts_traceback(error: Exception) -> None:
    shown = traceback.TracebackException.from_exception(error)
    ours = "<frozen runpy>", str(_OURS / "simulate"), str(_OURS / "measure")
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(ours)]
    print(*shown.format(), sep="", end="", file=sys.stderr)
