"""Swap functions of torch, Python and other libraries for stand-ins, and put them back.

A stand-in names its function in a string, such as "torch.nn:Module", so registering one imports
nothing. It is swapped in once that module has been imported, and only while `INSTALLED` is entered.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, reduce, wraps
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Setting = Callable[[], AbstractContextManager[object]]


class SharedSetting:
    """A setting of the whole process, which holds while any thread is in a `with` block of it."""

    def __init__(self, setting: _Setting) -> None:
        self._setting, self._undo = setting, ExitStack()
        self._lock, self._blocks = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._blocks == 0:
                self._undo.enter_context(self._setting())
            self._blocks += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo.close()


class _StandIn(NamedTuple):
    path: str  # from its module, such as "Module.__call__"
    function: Callable[..., Any]
    when: Callable[[], Any]


_STAND_INS: dict[str, list[_StandIn]] = defaultdict(list)  # by the module that they patch
_installation: "_Installation | None" = None
# The first function that each file of stand-ins could not find, by that file's module name.
MISSING: dict[str, str] = {}
# These get the name of each top-level package that is about to be imported.
BEFORE_IMPORT: list[Callable[[str], object]] = []
# Other changes to the whole process, which last as long as the stand-ins do. Add them first.
WHILE_INSTALLED: list[_Setting] = []


def replaces(owner: str, names: str, when: Callable[[], Any]) -> Callable[[_Function], _Function]:
    """Decorate a stand-in for the functions `names` of `owner`: a "module" or a "module:Class".

    Each call first asks `when()`. If that is None, as in a thread that simulates nothing, the
    original runs. Otherwise the stand-in gets that answer, the original, and then the arguments.
    """
    module, _, inner = owner.partition(":")

    def register(function: _Function) -> _Function:
        for name in names.split():
            stand_in = _StandIn(f"{inner}.{name}".lstrip("."), function, when)
            _STAND_INS[module].append(stand_in)
            if _installation and module in _installation.patched:
                _installation.rebind(_installation.patch(module, [stand_in]))
            elif _installation and _has_been_imported(module):
                _installation.rebind(_installation.patch(module, _STAND_INS[module]))
        return function

    return register


def _has_been_imported(name: str) -> bool:
    """A module is in `sys.modules` from before its first line runs, with nothing to patch yet."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return sys.modules.get(name) is not None and not getattr(spec, "_initializing", False)


@cache
def _either(original: Callable[..., Any], stand_in: _StandIn) -> Callable[..., Any]:
    _, function, when = stand_in

    @wraps(original, updated=[] if isinstance(original, type) else ["__dict__"])
    def either(*args: Any, **kwargs: Any) -> Any:
        subject = when()
        if subject is None:
            return original(*args, **kwargs)
        return function(subject, original, *args, **kwargs)

    return either


class _Installation:
    """It is also a finder on `sys.meta_path`, so that it hears of each import."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self.patched = undo, set[str]()
        self.originals: dict[Any, Any] = {}  # of the modules' functions, by what replaced them

    def patch(self, module: str, stand_ins: list[_StandIn]) -> dict[Any, Any]:
        """It returns what now stands for each function that other modules may have imported."""
        self.patched.add(module)
        swaps: dict[Any, Any] = {}
        for stand_in in stand_ins:
            *classes, name = stand_in.path.split(".")
            try:
                owner = reduce(getattr, classes, sys.modules[module])
                original = getattr(owner, name)
                if type(original).__name__ == "instancemethod":  # pybind11's, which has no hash
                    original = original.__func__
                either = _either(original, stand_in)
                self._undo.enter_context(attribute(owner, name, either))
            except (AttributeError, TypeError):  # it is gone, or its class cannot be changed
                MISSING.setdefault(stand_in.function.__module__, f"{module}.{stand_in.path}")
                continue
            if not classes:
                first = self.originals[either] = self.originals.get(original, original)
                swaps[original] = swaps[first] = either
        return swaps

    def rebind(self, swaps: dict[Any, Any]) -> None:
        """Change the names that `from torch.cuda import ...` has made, in a module or notebook."""
        kinds = {FunctionType, BuiltinFunctionType, type, type(_either)}  # which hash by their identity
        for name, module in list(sys.modules.items()) if swaps else []:
            names = vars(module) if type(module) is ModuleType else {}
            if name == "__main__" or str(names.get("__file__")).endswith(".py"):
                for key, value in list(names.items()):
                    if type(value) in kinds and value in swaps:
                        names[key] = swaps[value]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if "." in name and name not in _STAND_INS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec and spec.has_location and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module with its own loader, and then swaps in the stand-ins for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        for callback in list(BEFORE_IMPORT) if "." not in name else []:
            callback(name)
        self._loader.exec_module(module)
        if _installation and name in _STAND_INS:
            _installation.patch(name, _STAND_INS[name])


@contextmanager
def _installed() -> Iterator[None]:
    global _installation
    MISSING.clear()
    with ExitStack() as undo:
        installation, swaps = _Installation(undo), dict[Any, Any]()
        undo.callback(installation.rebind, installation.originals)
        for module, stand_ins in _STAND_INS.items():
            if _has_been_imported(module):
                swaps |= installation.patch(module, stand_ins)
        installation.rebind(swaps)
        for setting in WHILE_INSTALLED:
            undo.enter_context(setting())
        sys.meta_path.insert(0, installation)
        try:
            _installation = installation
            yield
        finally:
            _installation = None
            sys.meta_path.remove(installation)


INSTALLED = SharedSetting(_installed)


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    own = vars(owner).get(name)  # None if a class inherits it
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


@contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
