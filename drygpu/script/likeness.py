"""What makes two calls of a model alike: its settings, however nested, and its inputs."""

import random
from collections import OrderedDict, deque
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from drygpu import lines
from drygpu.bypass import undisguised, unsimulated
from drygpu.engine import values
from drygpu.engine.tensors import Contents, Layout, contents_of

_PLAIN = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_MAPPINGS = {dict, OrderedDict}
_COLLECTIONS = {list, tuple, set, frozenset, deque}
_CODE = type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, Enum
_HOOKS = "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks".split()
_MOST_ITEMS = 4096  # in a collection of settings. A vocabulary, say, counts only by its size
_MOST_LEVELS = 8  # of settings inside other settings


class Signature(NamedTuple):
    key: Any  # equal for calls that are alike, but for the values of their inputs
    inputs: list[Contents]  # of the tensors among the arguments
    gradients: int  # how many the model has
    modules: int


def random_state() -> tuple[Any, ...]:
    """A call that draws a number on the host may do something else the next time."""
    with undisguised(), unsimulated():
        torchs = torch.get_rng_state().numpy().tobytes()
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(keys), rest, torchs  # type: ignore[arg-type]


def signature_of(model: nn.Module, args: Any, kwargs: Any) -> Signature | None:
    """The signature of a call, or None if two calls might differ in a way that we cannot see."""
    leaves, structure = tree_flatten((args, kwargs))
    parts: list[Any] = [id(model), str(structure), torch.is_grad_enabled()]
    parts += [torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda")]
    parts += [torch.get_autocast_dtype("cuda")]
    inputs = []
    gradients = 0
    seen = set[int]()
    with undisguised(), unsimulated():
        for x in leaves:
            if (contents := contents_of(x)) and contents.on_card and not x.requires_grad:
                inputs.append(contents)
                parts += [Layout.of(x), values.is_known(x)]
            elif type(x) in _PLAIN:
                parts.append(x)
            else:
                return None
        modules = list(model.modules())
        settings = list[Any]()
        for module in modules:
            own = vars(module)
            if any(own[name] and any(map(_is_the_users, own[name].values())) for name in _HOOKS):
                return None  # the hook must be called
            for p in own["_parameters"].values():
                if p is not None:
                    settings.append(p.requires_grad)
                    gradients += p.is_leaf and p.grad is not None
            settings += _switches_of_fsdp(module)
            attributes = [value for name, value in own.items() if name != "_parameters"]
            _add_settings(settings, attributes, seen, _MOST_LEVELS)
    return Signature((*parts, hash(tuple(settings))), inputs, gradients, len(modules))


def _is_the_users(hook: object) -> bool:
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return code is None or lines.is_the_users(code.co_filename)


def _add_settings(settings: list[Any], items: Any, seen: set[int], levels: int) -> None:
    """Add what can be hashed of `items`, and of all that they hold. It runs for every call."""
    for value in items:
        kind = type(value)
        if kind in _PLAIN:
            settings.append(value)
        elif kind in _MAPPINGS or kind in _COLLECTIONS:
            settings.append(size := len(value))
            if 0 < size <= _MOST_ITEMS and levels:
                inner = value.values() if kind in _MAPPINGS else value
                _add_settings(settings, inner, seen, levels - 1)
        else:
            settings.append(address := id(value))
            if address not in seen and not isinstance(value, nn.Module):
                seen.add(address)
                _add_settings(settings, _inside(value) if levels else [], seen, levels - 1)


def _inside(value: Any) -> list[Any]:
    """What an object holds that could steer a call. On the card, `values.Reads` follows that."""
    if isinstance(value, Tensor):
        is_small = not contents_of(value) and type(value) is Tensor and value.numel() <= _MOST_ITEMS
        return [value.tolist()] if is_small and value.is_cpu else []
    if isinstance(value, np.ndarray | np.generic):
        return [value.tobytes()] if value.size <= _MOST_ITEMS else []
    if isinstance(value, random.Random):
        return [value.getstate()]
    if isinstance(value, np.random.Generator | np.random.RandomState | torch.Generator):
        state = getattr(value, "get_state", None)
        return [state() if state else value.bit_generator.state]  # type: ignore[union-attr]
    if isinstance(value, _CODE) or type(value).__module__.startswith("torch."):
        return []
    held = [getattr(value, "__dict__", None)]
    held += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    if isinstance(value, dict | list | tuple):  # a subclass of one
        held.append(dict(value) if isinstance(value, dict) else list(value))
    return held


def _switches_of_fsdp(module: Any) -> list[bool]:
    """FSDP2's switches for a module, such as the one that `set_requires_gradient_sync` sets."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state: Any = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [
        x
        for holder in (state._state_ctx, *groups)
        for x in vars(holder).values()
        if type(x) is bool
    ]
