"""A GPU that has shapes and bytes but no values, on which unmodified CUDA code runs."""

from typing import TYPE_CHECKING, Any

from lib import datasheet
from lib._numbers import plain_numbers
from lib._report import Report
from lib.datasheet import Card
from lib.measure._errors import naming_the_version

if TYPE_CHECKING:
    from lib.measure._card.simulation import Simulation


class SimulatedCard:
    """What `simulated_card` returns. Enter it with `with`, as often as you like."""

    def __init__(self, _simulation: "Simulation") -> None:
        self._simulation = _simulation

    def __enter__(self) -> "SimulatedCard":
        with naming_the_version():
            self._simulation.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._simulation.__exit__(*exception)

    def report(self) -> Report:
        """The peak of all that has run on the card, and the FLOPs of its last step."""
        return self._simulation.report()

    def __repr__(self) -> str:
        name, cards = getattr(self._simulation.card, "name", "CPU"), self._simulation.ranks.cards
        return f"a simulated {name}" + f", rank 0 of {cards:,}" * (cards > 1)


@plain_numbers
def simulated_card(card: str | Card = datasheet.H100, cards: int | None = None) -> SimulatedCard:
    """Inside its `with` block, torch behaves as on a machine with that `card`.

    With `cards`, the block runs as rank 0 of that many, as if torchrun had started it.
    Nothing is computed there, so it needs no GPU and hardly any memory.

    >>> import torch
    >>> with simulated_card("H100") as card:
    ...     x = torch.zeros(32, 32, device="cuda")
    ...     print(x.device, torch.cuda.memory_allocated())
    cuda:0 4096
    >>> card.report().peak_bytes
    4096
    """
    with naming_the_version():
        from lib.measure._card.simulation import Simulation

        return SimulatedCard(Simulation(datasheet.find(card), cards))
