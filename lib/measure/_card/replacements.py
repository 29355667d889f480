"""Stand-ins for functions of torch and of Python. Other threads still get the originals."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from torch._dynamo.eval_frame import skip_code

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation

_Function = TypeVar("_Function", bound=Callable[..., Any])
_STAND_INS: list[tuple[Any, str, Callable[..., Any]]] = []


class _Thread(threading.local):
    simulation: "Simulation | None" = None
    in_the_compiler = False  # which must see the real machine


THREAD = _Thread()


def replaces(owner: Any, names: str) -> Callable[[_Function], _Function]:
    """Decorate a stand-in. It gets the simulation and the original, and then the arguments."""

    def register(stand_in: _Function) -> _Function:
        _STAND_INS.extend((owner, name, stand_in) for name in names.split())
        return stand_in

    return register


def answer(owner: Any, names: str, value: Any = None) -> None:
    """These functions do nothing, and return `value`."""
    replaces(owner, names)(lambda *_, **__: value)


@cache
def _either(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    compiler_needs_it = stand_in.__module__.endswith((".autocast", ".compiler"))

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        simulation = THREAD.simulation
        if simulation is None or (THREAD.in_the_compiler and not compiler_needs_it):
            return original(*args, **kwargs)
        return stand_in(simulation, original, *args, **kwargs)

    skip_code(either.__code__)  # type: ignore[attr-defined]
    return either


@contextmanager
def installed() -> Iterator[None]:
    swaps: dict[int, Any] = {}
    back: dict[int, Any] = {}
    with ExitStack() as undo:
        for owner, name, stand_in in _STAND_INS:
            original = getattr(owner, name)
            either = _either(original, stand_in)
            undo.enter_context(attribute(owner, name, either))
            if isinstance(owner, ModuleType):
                swaps[id(original)], back[id(either)] = either, original
        undo.callback(_rebind, back)
        _rebind(swaps)
        yield


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)  # None if a class inherits it
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def _rebind(swaps: dict[int, Any]) -> None:
    """Reach the names that `from torch.cuda import ...` has made, in any module or notebook."""
    ids = swaps.keys()
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is ModuleType else {}
        is_python = name == "__main__" or str(names.get("__file__")).endswith(".py")
        if is_python and not ids.isdisjoint(map(id, names.values())):
            names.update({key: swaps[id(x)] for key, x in list(names.items()) if id(x) in ids})
