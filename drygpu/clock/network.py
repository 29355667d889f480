"""The seconds of one collective, in machines of eight cards."""

from collections.abc import Iterable

from drygpu.cards import Card
from drygpu.clock import speeds
from drygpu.trace import Collective


def sending_seconds(
    collective: Collective, link_bytes_per_sec: float, network_bytes_per_sec: float
) -> tuple[float, float]:
    """How long its bytes take on this card's link inside its machine, and on the one out of it.

    In a ring, the cards of a machine share what crosses their links to the others, and pass it on
    inside. In an all-to-all, each card's bytes are its own, and must cross its own link.
    """
    neighbours = collective.ranks / collective.machines
    leaves = 1 - 1 / collective.machines
    if collective.kind == "all-to-all":
        between = collective.tensor_bytes * leaves
        inside = collective.sent_bytes - between
    elif collective.kind in ("broadcast", "reduce"):  # each GPU passes all of the tensor on
        inside = collective.tensor_bytes if neighbours > 1 else 0
        between = collective.tensor_bytes / neighbours if collective.machines > 1 else 0
    else:
        laps = 2 if collective.kind == "all-reduce" else 1
        inside = laps * collective.tensor_bytes * (1 - 1 / neighbours)
        between = laps * collective.tensor_bytes * leaves / neighbours
    return max(0, inside) / link_bytes_per_sec, between / network_bytes_per_sec


def least_seconds(collectives: Iterable[Collective], card: Card) -> float:
    """The seconds of these collectives at the datasheet's rates, with both links busy at once."""
    rates = card.link_bytes_per_sec, card.network_bytes_per_sec
    each_takes = [(0.0, 0.0), *(sending_seconds(collective, *rates) for collective in collectives)]
    return max(map(sum, zip(*each_takes, strict=True)))


def collective_seconds(collective: Collective, card: Card) -> float:
    """The seconds of a collective at the rates that NCCL reaches, with each hop's latency."""
    share = speeds.NVLINK_SHARE if card.has_nvlink else speeds.PCIE_RING_SHARE
    link = card.link_bytes_per_sec * share
    sending = sending_seconds(collective, link, card.network_bytes_per_sec * speeds.NETWORK_SHARE)
    hop = speeds.NETWORK_HOP_SECONDS if collective.machines > 1 else speeds.HOP_SECONDS
    return max(sending) + hop * (collective.ranks - 1)
