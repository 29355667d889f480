"""safetensors would read memory that the simulated GPU does not have.

A tensor with no values is saved as one element, and its shape goes into the file's metadata.
"""

import json
from typing import Any

import torch
from torch import Tensor

from drygpu.engine import values
from drygpu.engine.context import THREAD
from drygpu.engine.simulation import Simulation, replaces
from drygpu.engine.tensors import contents_of
from drygpu.standins.saving import one_element, placeholder_tensor

_SHAPES = "simulated_shapes"


@replaces("safetensors.torch", "save_file")
def _save_file(_: object, original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
    tensors, metadata = _to_save(tensors, metadata)
    original(tensors, filename, metadata)


@replaces("safetensors.torch", "save")
def _save(_: object, original: Any, tensors: Any, metadata: Any = None) -> bytes:
    return original(*_to_save(tensors, metadata))


def _to_save(tensors: dict[str, Tensor], metadata: Any) -> tuple[Any, Any]:
    saved = dict(tensors)
    shapes = {}
    for name, x in tensors.items():
        if contents_of(x) and values.is_known(x) and not values.is_assumed(x):
            saved[name] = values.real(x).clone()
        elif contents_of(x):
            saved[name] = one_element(x.dtype)
            shapes[name] = list(x.shape)
    if shapes:
        metadata = (metadata or {}) | {_SHAPES: json.dumps(shapes)}
    return saved, metadata


@replaces("safetensors.torch", "load")
def _load(simulation: Simulation, original: Any, data: bytes) -> dict[str, Tensor]:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    tensors = original(data)
    for name, shape in json.loads(header.get("__metadata__", {}).get(_SHAPES, "{}")).items():
        tensors[name] = placeholder_tensor(simulation, shape, tensors[name].dtype, "cpu")
    return tensors


@replaces("safetensors", "safe_open")
def _open(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    shapes = (file.metadata() or {}).get(_SHAPES)
    return _File(file, json.loads(shapes)) if shapes else file


class _File:
    """A file that a simulation saved."""

    def __init__(self, file: Any, shapes: dict[str, list[int]]) -> None:
        self._file = file
        self._shapes = shapes
        self._simulation = THREAD.simulation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._file.__exit__(*exception)

    def get_tensor(self, name: str) -> Any:
        x = self._file.get_tensor(name)
        if name not in self._shapes or not isinstance(x, torch.Tensor):
            return x
        return placeholder_tensor(self._simulation, self._shapes[name], x.dtype, x.device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_slice(self, name: str) -> Any:
        saved = self._file.get_slice(name)
        return _Slice(self, name, self._shapes[name], saved) if name in self._shapes else saved


class _Slice:
    def __init__(self, file: _File, name: str, shape: list[int], saved: Any) -> None:
        self._file = file
        self._name = name
        self.get_shape = shape.copy
        self.get_dtype = saved.get_dtype

    def __getitem__(self, index: Any) -> Any:
        return self._file.get_tensor(self._name)[index]
