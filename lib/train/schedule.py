"""The learning rate at each step."""

from lib._numbers import plain_numbers


@plain_numbers
def lr_factor(step: int, steps: int) -> float:
    """The share of the highest learning rate to use at `step`, in a run of `steps`.

    It warms up over the first fifth of the run, and decays to zero over the second half.
    """
    return min((step + 1) / (0.2 * steps), 1, 2 * (1 - step / steps))
