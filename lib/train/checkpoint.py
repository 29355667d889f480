"""Save a training run so that it can resume exactly. docs/lib.md describes the format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lib.train._checkpoint_file import CheckpointError, FileInUseError, read, write
from lib.train._checkpoint_state import (
    collect,
    require_same_run,
    restore_all_but_the_weights,
    with_names_of,
)

__all__ = ["CheckpointError", "FileInUseError", "load", "save"]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    step: int,
    *,
    generators: Mapping[str, torch.Generator] | None = None,
    extras: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
) -> None:
    """Write everything that the next step depends on, with the global random states.

    Args:
        path: The file to write.
        model, optimizer: Whose `state_dict`s to save.
        step: The number of steps taken so far.
        generators: Your own `torch.Generator`s, by name.
        extras: Other things with a `state_dict`, such as a schedule or a GradScaler, by name.
        about: Plain values that identify the run. `load` can insist on them.

    The old file is replaced only once the new one is whole on disk, so a crash cannot lose both.
    """
    write(Path(path).expanduser(), collect(model, optimizer, step, generators, extras, about))


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    generators: Mapping[str, torch.Generator | None] | None = None,
    extras: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
) -> int:
    """Restore what `save` wrote, onto whatever device the model is on, and return the step.

    Args:
        path: The file to read.
        model, optimizer, generators, extras: What to restore, as they were given to `save`. To
            leave a saved generator or extra out, give None under its name.
        about: Values that must equal the saved ones.

    If the file is damaged or is from another run, it raises CheckpointError and changes nothing.
    """
    path = Path(path).expanduser()
    saved, generators, extras = read(path), generators or {}, extras or {}
    saved["model"] = with_names_of(model, saved["model"])
    require_same_run(path, saved, model, optimizer, generators, extras, about or {})
    restore_all_but_the_weights(path, saved, model, generators, extras)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return int(saved["step"])
