"""What a run has shown, what it has not, and whether that is enough for a verdict."""

import sys
from statistics import mean
from typing import Any
from weakref import WeakKeyDictionary

import torch

from drygpu import lines, patches
from drygpu.engine.ledger import parameters_of
from drygpu.engine.simulation import Simulation, current
from drygpu.engine.steps import Held, trains_on_the_card
from drygpu.script.job import FEWEST_STEPS
from drygpu.trace import Trace

_WAIT_FOR_AN_OPTIMIZER = 10  # further steps, for one that steps less often, as a GAN's may
_LEAK_BYTES = 2**20  # a step
_STEPS_FOR_A_TREND = 12
_MOST_CAUGHT = 20  # out-of-memory errors, for a script that tries smaller batches
_CATCHES_IT = {"OutOfMemoryError", "should_reduce_batch_size", "is_oom_error"}


class Evidence:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._steps = simulation.recorder.steps
        self.out_of_memory = ""  # where a real card would stop, if the run went on from there
        self.raised = ""  # the last such place where the script was given the error
        self.caught = ""  # the last exception that the script caught and printed
        self._times_raised = 0
        self._steps_when_raised = 0
        self._matmuls_when_raised = 0
        self._loaders: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # where each was made
        self._other_process = ""  # where the script started one that is no worker
        self._datasets_read: set[int] = set()
        for owner, name, method in [
            ("torch.utils.data:DataLoader", "__init__", self._make_a_loader),
            ("torch.utils.data:DataLoader", "__iter__", self._start_a_loader),
            ("traceback:TracebackException", "__init__", self._format_an_exception),
            ("multiprocessing.process:BaseProcess", "start", self._start_a_process),
        ]:
            patches.SIMULATION.replaces(owner, name, when=current)(method)

    def _make_a_loader(
        self, _: object, original: Any, loader: Any, /, *args: Any, **kw: Any
    ) -> None:
        original(loader, *args, **kw)
        self._loaders[loader] = lines.short_line()

    def _start_a_loader(self, _: object, original: Any, loader: Any) -> Any:
        """Note that a data set is read. A library may have made this loader from the user's."""
        self._datasets_read.add(id(loader.dataset))
        return original(loader)

    def _start_a_process(self, _: object, original: Any, process: Any) -> None:
        if not process.daemon:
            self._other_process = lines.short_line()
        original(process)

    def _format_an_exception(self, _: object, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _, error, caught_at = sys.exc_info()
        if caught_at and lines.is_the_users(caught_at.tb_frame.f_code.co_filename):
            self.caught = f"{type(error).__name__}: {error}"[:300]

    def when_full(self, message: str) -> None:
        """Go on, to find how much the run needs, unless the script is ready for the error."""
        codes = [frame.f_code for frame in lines.frames() if not lines.is_plumbing(frame)]
        texts = [
            constant for code in codes for constant in code.co_consts if isinstance(constant, str)
        ]
        is_expected = any(_CATCHES_IT & set(code.co_names) for code in codes)
        is_expected |= any("out of memory" in text and len(text) < 30 for text in texts)
        place = f"{lines.explain('would raise OutOfMemoryError')}\n{message}"
        if not is_expected or self._times_raised == _MOST_CAUGHT:
            self.out_of_memory = place
            return
        self._simulation.note("The script expects an out-of-memory error, and was given one.")
        self.raised = place
        self._times_raised = self._times_raised + 1
        self._steps_when_raised = self._steps.count
        self._matmuls_when_raised = self._simulation.recorder.matmuls
        raise torch.OutOfMemoryError(message)

    def has_recovered(self) -> bool:
        """Whether the script did any work after the last out-of-memory error that it was given."""
        if self._steps.first_optimizer:
            return self._steps.count > self._steps_when_raised
        return self._simulation.recorder.matmuls > self._matmuls_when_raised

    def has_taken(self, steps: int) -> bool:
        """Whether every optimizer has taken so many steps, or has been waited for long enough."""
        if self._steps.count < steps or self._steps.count >= steps + _WAIT_FOR_AN_OPTIMIZER:
            return self._steps.count >= steps
        optimizers = list(self._steps.optimizers.items())
        return all(
            x.count >= steps or not trains_on_the_card(optimizer) for optimizer, x in optimizers
        )

    def why_no_verdict(self, trace: Trace) -> str:
        """Why a run that ended with no error has not shown enough, or "" if it has."""
        steps = self._steps
        optimizer = self._steps.first_optimizer
        caught = self.caught and f" It caught {self.caught}"
        guessed = ", ".join(self._simulation.findings.guesses)
        if not trace.peak_bytes:
            cause = caught or " Does it need a flag to use CUDA?"
            return f"The script put nothing on the card.{cause}"
        if trace.cards > 1 and trace.steps and not trace.sent_bytes:
            return "The script sent nothing to the other cards. Does it use DDP or fully_shard?"
        if caught and steps.count and steps.count < FEWEST_STEPS:
            return f"The script ended after step {steps.count}.{caught}"
        if steps.count:
            return ""
        if optimizer and guessed:
            return (
                f"The script took no training step, perhaps because it tests a value at {guessed}."
            )
        if optimizer and not steps.backward_passes:
            return (
                f"The script made an optimizer at {optimizer.line}, but ran no backward pass on "
                f"the card.{caught or ' Has it resumed a finished run, or caught an error?'}"
            )
        if self._other_process and not trace.flops:
            return (
                f"The script starts a process at {self._other_process}, which cannot use the "
                "simulated card. Run that process's script, or call its function directly."
            )
        if trace.parameters and not (trace.flops or steps.backward_passes):
            return f"The script put a model on the card, but never ran it.{caught}"
        return caught and f"The script did not finish its work.{caught}"

    def never_ran(self) -> list[str]:
        optimizers = list(self._steps.optimizers.items())
        trained = {
            id(p) for optimizer, x in optimizers if x.count for p in parameters_of(optimizer)
        }
        idle = [
            x.line
            for optimizer, x in optimizers
            if trains_on_the_card(optimizer)
            and trained.isdisjoint(map(id, parameters_of(optimizer)))
        ]
        if self._steps.first_optimizer and not (self._steps.count or optimizers):
            idle = [self._steps.first_optimizer.line]
        loaders = self._loaders.items()
        unread = [line for loader, line in loaders if id(loader.dataset) not in self._datasets_read]
        return [
            *(
                f"The optimizer made at {x} never stepped, so its state is not counted."
                for x in dict.fromkeys(idle)
            ),
            *(f"The data loader made at {line} was never read." for line in dict.fromkeys(unread)),
        ]

    def leak(self) -> str:
        """A doubt, if each step leaves more behind on the card."""
        if (growth := _growth_per_step(self._steps.held)) < _LEAK_BYTES:
            return ""
        card = self._simulation.card
        peak = self._simulation.recorder.record.peak
        assert card
        steps = (card.total_bytes - card.context_bytes - peak) // growth + self._steps.count
        full = ""
        if not self.out_of_memory:
            full = f", so the card would be full after about {steps:,.0f} steps"
        return (
            f"Memory grows by {growth / 1e6:,.2f} MB with each step{full}. Does the script keep "
            "each step's outputs or loss?"
        )


def _growth_per_step(held: list[Held]) -> float:
    """The bytes that each step leaks, or 0.

    Batches of different sizes move the bytes up and down, so one rise is not yet a leak. It is one
    if the number of tensors rises too, or if the rises are equal, or if over many steps even the
    lowest points keep rising.
    """
    if len(held) >= _STEPS_FOR_A_TREND:
        third = len(held) // 4  # of the last three quarters, which leaves out a warm-up
        starts = len(held) - 3 * third, len(held) - 2 * third, len(held) - third
        lows = [
            min(after_a_step.nbytes for after_a_step in held[start : start + third])
            for start in starts
        ]
        rises = [(lows[1] - lows[0]) / third, (lows[2] - lows[1]) / third]
        return mean(rises) if min(rises) > max(rises) / 4 else 0
    if len(held) < 3:
        return 0
    first, second, last = held[-3:]
    rises = [second.nbytes - first.nbytes, last.nbytes - second.nbytes]
    are_equal = abs(rises[0] - rises[1]) <= rises[1] / 100
    keeps_tensors = first.tensors < second.tensors < last.tensors and min(rises) > 0
    return mean(rises) if are_equal or keeps_tensors else 0
