"""NumPy's and torch's integers overflow in silence, at 9.2e18 or sooner. Python's never do."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def plain(value: Any) -> Any:
    """A NumPy or torch number as Python's, and an array of them in float64."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    if not hasattr(value, "ndim"):
        return value
    if value.ndim == 0:
        return value.item()
    return value.double() if hasattr(value, "double") else value.astype(float)


def plain_numbers(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make the arguments of `function` plain, except those that it declares to be arrays."""
    parameters = signature(function).parameters
    arrays = {name for name, parameter in parameters.items() if "ndarray" in str(parameter).lower()}

    def convert(name: str, value: Any) -> Any:
        return value if name in arrays else plain(value)

    @wraps(function)
    def with_plain_numbers(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        in_order: Any = (*map(convert, parameters, args), *args[len(parameters) :])
        return function(*in_order, **{name: convert(name, x) for name, x in kwargs.items()})

    return with_plain_numbers
