"""Refuse to save a simulated tensor after its block, before the save has touched a file.

Each of these functions empties or removes the old files first, and would fail only later, when it
reads the tensor. Theirs are the only stand-ins that stay in place between blocks.
"""

import pickle
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from drygpu.engine.context import LIVE_TOKENS, THREAD
from drygpu.engine.tensors import OUTSIDE, contents_of, parts_of
from drygpu.patches import LASTING
from drygpu.trace import TraceError


@cache
def guard_saves() -> None:
    LASTING.__enter__()


def _outside_a_block() -> bool | None:
    return True if LIVE_TOKENS and not THREAD.simulation else None


class _Inspector(pickle.Pickler):
    """Walks an object as pickling would, but writes nothing and reads no tensor."""

    def __init__(self) -> None:
        super().__init__(self, protocol=5, buffer_callback=lambda _: None)
        self.has_a_simulated_tensor = False

    def write(self, _: object) -> None:
        pass

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, torch.Tensor):
            self.has_a_simulated_tensor |= any(map(contents_of, parts_of(value)))
        return 0 if isinstance(value, torch.Tensor) or torch.is_storage(value) else None


def _require_real(value: object) -> None:
    inspector = _Inspector()
    with suppress(pickle.PicklingError, TypeError, AttributeError):  # the save itself will say so
        inspector.dump(value)
    if inspector.has_a_simulated_tensor:
        raise TraceError(f"{OUTSIDE} So it was not saved, and no file was changed.")


@LASTING.replaces("torch.serialization", "save", when=_outside_a_block)
def _save(_: object, original: Any, obj: object, *args: Any, **kwargs: Any) -> Any:
    _require_real(obj)
    return original(obj, *args, **kwargs)


@LASTING.replaces(
    "torch.distributed.checkpoint.state_dict_saver", "save async_save", when=_outside_a_block
)
def _save_shards(_: object, original: Any, state_dict: object, *args: Any, **kwargs: Any) -> Any:
    _require_real(state_dict)
    return original(state_dict, *args, **kwargs)


@LASTING.replaces("peft.peft_model:PeftModel", "save_pretrained", when=_outside_a_block)
@LASTING.replaces(
    "transformers.modeling_utils:PreTrainedModel", "save_pretrained", when=_outside_a_block
)
def _save_a_model(_: object, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    _require_real(list(model.parameters()))
    return original(model, *args, **kwargs)
