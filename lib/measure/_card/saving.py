"""Saving and loading. Nothing from the card is saved, and `files` guards against the rest."""

import importlib.util
import io
import os
import pickle
import sys
import zipfile
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed.checkpoint import state_dict_saver

from lib.measure._card import lines
from lib.measure._card.files import absolute
from lib.measure._card.replacements import THREAD, replaces
from lib.measure._card.tensors import OUTSIDE, storage_of
from lib.measure._errors import TraceError

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation


def _has_simulated_values(value: object) -> bool:
    class Search(pickle.Pickler):
        found = False

        def persistent_id(self, each: Any) -> int | None:
            if isinstance(each, torch.Tensor) and hasattr(each, "__tensor_flatten__"):
                each = getattr(each, each.__tensor_flatten__()[0][0])
            if not isinstance(each, torch.Tensor) and not torch.is_storage(each):
                return None
            is_a_tensor = isinstance(each, torch.Tensor)
            each = storage_of(each) if is_a_tensor else getattr(each, "_untyped_storage", each)
            self.found |= hasattr(each, "contents") or hasattr(each, "has_placeholders")
            return 0

    search = Search(io.BytesIO())
    with torch._C.DisableTorchFunction(), suppress(Exception):  # the real save will report that
        search.dump(value)
    return search.found


@replaces(torch, "save")
def _save(simulation: "Simulation", original: Any, *args: Any, **kwargs: Any) -> Any:
    """It also stands in for safetensors' functions, whose first two arguments are alike."""
    files, named = simulation.files, dict(zip("01", args, strict=False)) | kwargs
    value = next(
        (named[key] for key in ("0", "obj", "tensors", "tensor_dict") if key in named), None
    )
    path = next((named[key] for key in ("1", "f", "filename") if key in named), None)
    if _has_simulated_values(value):
        return files.skip_a_save(path)
    if isinstance(path, str | os.PathLike):
        if files.in_use and files.is_anothers(path):  # such as the state of a schedule
            return files.keep(path)
        files.made.update([] if os.path.lexists(path) else [absolute(path)])
    return original(*args, **kwargs)


if importlib.util.find_spec("safetensors"):
    import safetensors.numpy
    import safetensors.torch

    replaces(safetensors.torch, "save_file")(_save)
    replaces(safetensors.numpy, "save_file")(_save)
    replaces(safetensors.torch, "save")(lambda *args, **kwargs: _save(*args, **kwargs) or b"")


@replaces(torch.jit.ScriptModule, "save")
@replaces(torch.jit._script.RecursiveScriptModule, "save")
def _save_a_script(
    simulation: "Simulation", original: Any, module: Any, f: Any, **kwargs: Any
) -> None:
    _save(simulation, lambda *_: original(module, f, **kwargs), module.state_dict(), f)


@replaces(np, "savetxt")
def _save_text(
    simulation: "Simulation", original: Any, fname: Any, *args: Any, **kwargs: Any
) -> None:
    """It has kept an `open` of its own."""
    if simulation.files.frozen and isinstance(fname, str | os.PathLike) and os.path.exists(fname):
        return simulation.files.keep(fname)
    original(fname, *args, **kwargs)


@replaces(state_dict_saver, "save async_save")
def _save_distributed(simulation: "Simulation", original: Any, *_: Any, **__: Any) -> Any:
    simulation.files.skip_a_save()
    (done := Future[None]()).set_result(None)
    return done if original.__name__ == "async_save" else None


class NothingToLoad(TraceError):
    """The script loads what it has just saved, which was skipped."""


@replaces(torch, "load")
def _load(simulation: "Simulation", original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    if path and simulation.files.frozen and os.path.isfile(path) and not os.path.getsize(path):
        raise NothingToLoad(lines.explain("loads a file whose save was skipped"))
    if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f) and kwargs.get("mmap") is None:
        kwargs["mmap"] = True  # so that it takes no memory until its values are used
    return original(f, *args, **kwargs)


@replaces(torch.serialization, "default_restore_location")
def _restore(_: object, original: Any, storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return original(storage, location)
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=location).untyped_storage()


def _refuse_outside_the_block(module: Any, name: str, callers_argument: str) -> None:
    """These open the file before they find that a tensor has no values, so the check is lasting."""
    original = getattr(module, name)

    def checked(*args: Any, **kwargs: Any) -> Any:
        if _has_simulated_values(sys._getframe(1).f_locals.get(callers_argument)):
            if THREAD.simulation:  # through a reference that we could not replace
                THREAD.simulation.files.skip_a_save()
            raise TraceError(f"Nothing was saved. {OUTSIDE}")
        return original(*args, **kwargs)

    setattr(module, name, checked)


_refuse_outside_the_block(torch.serialization, "_check_save_filelike", "obj")
_refuse_outside_the_block(state_dict_saver, "_save_state_dict", "state_dict")
