"""The state of one simulated card, and what entering and leaving it does to torch."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from lib._report import Report
from lib.datasheet import Card
from lib.measure._card import (
    autocast,
    compiler,
    cuda_api,
    decoding,  # noqa: F401  (for its stand-ins)
    kernels,
    lines,
    recorder,
    replacements,
    saving,  # noqa: F401  (for its stand-ins)
)
from lib.measure._card.files import Files
from lib.measure._card.functions import CudaMode
from lib.measure._card.host import Host
from lib.measure._card.memory import CardMemory
from lib.measure._card.modules import Modules
from lib.measure._card.operators import CardMode
from lib.measure._card.originals import Originals
from lib.measure._card.ranks import Ranks
from lib.measure._card.recorder import Recorder
from lib.measure._card.replacements import THREAD, replaces
from lib.measure._card.settings import Settings
from lib.measure._card.tensors import NO_VALUES, contents_of
from lib.measure._card.values import Values
from lib.measure._errors import TraceError
from lib.measure._interrupts import safe_interrupts
from lib.measure._watch import SEEING_RESIZES, SharedSetting

# Otherwise transformers would load weights in other threads, and download kernels for a real GPU.
_ENVIRONMENT = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "USE_HUB_KERNELS": "NO"}


class Simulation:
    def __init__(
        self, card: Card | None, cards: int | None = None, for_account: bool = False
    ) -> None:
        """With no `card`, tensors that have no values follow the CPU's kernels."""
        if card and not card.capability:
            raise ValueError(f"Only NVIDIA's cards can be simulated, and {card.name} is not one")
        self.card, self.for_account, self.token = card, for_account, object()
        self.one_device = False  # whether every tensor goes on the card, as in `account`'s step
        self.memory = CardMemory(card) if card and not for_account else None
        self.host, self.values, self.modules = Host(self), Values(self), Modules(self)
        self.recorder, self.originals, self.files = Recorder(self), Originals(), Files(self)
        self.ranks, self.placeholders = Ranks(self, cards), 0
        self.stream: Any = None  # the current one, unless that is the default
        self.effects = 0  # copies to the host, and shapes that followed from values
        self.needs_flash_attention = self.has_compiler_garbage = False
        self.guesses: Counter[str] = Counter()  # by the line that tested a value
        self.doubt = self.refused = ""  # the last lasts only until the card is entered again
        self.compiled: set[CodeType] = set()
        self._notes: dict[str, None] = {}
        self._function_mode, self._settings = CudaMode(self), Settings()
        self._undo = ExitStack()

    def __enter__(self) -> None:
        if THREAD.simulation:
            raise TraceError("A simulated card is in use already. Leave its block first.")
        self.refused = ""
        with ExitStack() as undo:
            undo.enter_context(safe_interrupts())
            undo.enter_context(_IN_EVERY_THREAD)
            undo.enter_context(torch._C._ExcludeDispatchKeyGuard(NO_VALUES))
            undo.enter_context(self.originals.swapped())
            undo.enter_context(self._settings.swapped())
            undo.callback(compiler.forget, self.compiled)
            undo.callback(setattr, THREAD, "simulation", None)
            THREAD.simulation = self
            undo.enter_context(self.ranks.swapped())
            undo.enter_context(self.files.guarding())
            undo.enter_context(SEEING_RESIZES)
            undo.enter_context(CardMode(self))
            undo.enter_context(self._function_mode)
            self._undo = undo.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._undo.close()

    def call_back(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inside its own functions torch switches our mode off, but the reader's hooks need it."""
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        is_on = self._function_mode in torch.overrides._get_current_function_mode_stack()
        with torch._C._EnableTorchFunction(), nullcontext() if is_on else self._function_mode:
            return function(*args, **kwargs)

    def owns(self, x: Tensor) -> bool:
        contents = contents_of(x)
        return contents is not None and contents.on_card and contents.owner is self.token

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def refusal(self, what: str, advice: str = "") -> TraceError:
        """An error for the line that did `what`. The report has it, even if the code catches it."""
        self.refused = f"{lines.explain(what)}\n{advice}".rstrip()
        return TraceError(self.refused)

    def report(self) -> Report:
        notes = list(self._notes)
        if self.guesses:
            notes.append(
                f"The code tests a value at {', '.join(self.guesses)}. It was taken for 1."
            )
        return replace(
            self.recorder.report(),
            card=None if self.for_account else self.card,
            cards=self.ranks.cards,
            needs_flash_attention=self.needs_flash_attention,
            placeholders=self.placeholders,
            notes=tuple(notes),
            doubt=self.refused or self.doubt,
        )


@replaces(torch.autograd.graph, "_engine_run_backward")
def _backward(simulation: Simulation, original: Any, *args: Any, **kwargs: Any) -> Any:
    return simulation.call_back(original, *args, **kwargs)


@replaces(torch.autograd.graph.saved_tensors_hooks, "__init__")
def _hooks(
    simulation: Simulation, original: Any, self: Any, pack_hook: Any, unpack_hook: Any
) -> None:
    original(self, partial(simulation.call_back, pack_hook), unpack_hook)


@contextmanager
def _in_every_thread() -> Iterator[None]:
    """All of this passes another thread's calls on unchanged."""
    _forget_whether_there_is_a_gpu()
    with ExitStack() as undo:
        undo.callback(_forget_whether_there_is_a_gpu)
        for registered in (
            kernels.registered,
            autocast.registered,
            recorder.registered,
            replacements.installed,
        ):
            undo.enter_context(registered())
        undo.enter_context(cuda_api.replaced_classes())
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            undo.callback(os.environ.pop, name, None)
        yield


def _forget_whether_there_is_a_gpu() -> None:
    """transformers asks once, and keeps the answer."""
    names = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    for name, function in list(names.items()):
        if name.startswith("is_torch_") and hasattr(function, "cache_clear"):
            function.cache_clear()


_IN_EVERY_THREAD = SharedSetting(_in_every_thread)
compiler.never_compile_this_package()
