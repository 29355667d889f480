"""`grade`, the one checker for every exercise, and `check`, for the predictions.

No answers are kept here. Each exercise says how to measure the right value on real PyTorch, and how
to recognise the usual mistakes.
"""

from collections.abc import Callable
from typing import Any

from lib.exercises import (
    _01_tensors,
    _02_views,
    _03_einops,
    _04_flops,
    _05_gradients,
    _06_optimizers,
    _07_training,
    _08_transformer,
    _09_sharding,
    _10_time,
    _11_fit,
    _12_serving,
)
from lib.exercises._checker import verdict
from lib.exercises._predictions import check

__all__ = ["check", "grade"]

_EXERCISES = {
    **_01_tensors.EXERCISES,
    **_02_views.EXERCISES,
    **_03_einops.EXERCISES,
    **_04_flops.EXERCISES,
    **_05_gradients.EXERCISES,
    **_06_optimizers.EXERCISES,
    **_07_training.EXERCISES,
    **_08_transformer.EXERCISES,
    **_09_sharding.EXERCISES,
    **_10_time.EXERCISES,
    **_11_fit.EXERCISES,
    **_12_serving.EXERCISES,
}


def grade(answer: Callable[..., Any]) -> None:
    """Try the function `answer` on the exercise of its name, and print ✓, ✗ or, for a blank, ○.

    A wrong answer raises nothing, so the rest of the notebook still runs.
    """
    name = getattr(answer, "__name__", None)
    if not callable(answer) or name is None:
        raise TypeError("Hand over the function itself, without calling it, as in grade(tensor_gb)")
    if name not in _EXERCISES:
        raise LookupError(f"No exercise is called {name}. Keep the name that the cell gave it")
    print(verdict(name, answer, _EXERCISES[name]))
