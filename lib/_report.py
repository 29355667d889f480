"""What `account` and a simulated card return and `plan` reads, and how it prints."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from lib._units import si
from lib.datasheet import Card
from lib.kinds import ACTIVATIONS, OPTIMIZER_STATE, PARAMETERS, TEMPORARIES

if TYPE_CHECKING:
    import torch

_LARGEST = 5  # the groups of tensors that a report prints


@cache
def _component(module: str, fallback: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module) or fallback


class TracedTensor(NamedTuple):
    """One storage that is alive at the peak, with the shape that it was made for."""

    module: str  # a name from named_modules(). It is "" for the model itself, and for the loss
    shape: tuple[int, ...]
    dtype: "torch.dtype"
    kind: str
    nbytes: int
    operator: str  # the one that made it
    line: str = ""  # on a simulated card, the reader's file and line that made it

    @property
    def component(self) -> str:
        """`module`, with a * for each layer's number."""
        return _component(self.module, "(top level)")


class Collective(NamedTuple):
    """One exchange between ranks, as one of them sees it."""

    kind: str  # such as "all-gather"
    tensor_bytes: int  # of the whole tensor
    sent_bytes: int  # by this rank, in a ring
    ranks: int  # that take part
    machines: int  # of eight cards each, over which those are spread


class TracedOperator(NamedTuple):
    """One operator of a step. If it runs in several micro-batches, the counts cover all `calls`."""

    name: str
    module: str  # as in TracedTensor. Backward work belongs to the module of its forward work
    flops: int
    bytes_moved: int  # each input read once, and each output written once
    dtype: "torch.dtype | str | None"  # of its matmuls, or "tf32"
    phase: str  # "forward", "backward" or "update"
    calls: int = 1
    collective: Collective | None = None
    is_causal: bool = False  # then a fused kernel may skip half of its `flops`

    @property
    def component(self) -> str:
        """`module`, with a * for each layer's number."""
        return _component(self.module, "(optimizer)" if self.phase == "update" else "(top level)")


@dataclass(frozen=True, repr=False)
class Report:
    """The cost of one training step."""

    parameters: int  # the number of parameters. Tied weights count once
    flops: int  # all that one step executes, so with any recomputation. See Estimate.flops
    peak_bytes: int
    at_peak: dict[str, int]  # peak_bytes, split by kind
    timeline: dict[str, list[int]]  # as in Memory: over two steps, of which the second is typical
    phases: list[tuple[str, int]]
    kernels: str
    tensors: tuple[TracedTensor, ...]  # alive at the peak, the largest first
    operators: tuple[TracedOperator, ...]  # of one step, in order
    requests: tuple[tuple[int, int], ...]  # (a tensor's number, its bytes or 0 when freed)
    reserved_bytes: int | None  # by CUDA's caching allocator. None with CPU kernels
    needs_flash_attention: bool  # whether a card without it would store T x T scores
    uncounted: tuple[str, ...]  # operators that may do much arithmetic, and are not in `flops`
    card: Card | None = None  # the simulated one. None from `account`
    cards: int = 1  # that were simulated. The figures are those of one, but for `parameters`
    steps: int = 2  # the optimizer's. With none, `flops` and `operators` are the whole run's
    placeholders: int = 0  # values that the code read from the card, which has none
    notes: tuple[str, ...] = ()  # what the simulation assumed or left out
    doubt: str = ""  # why these figures may not be those of a real run, if there is a reason

    @property
    def sent_by_collective(self) -> dict[str, int]:
        """The bytes that this rank sends in a step, for each kind of collective."""
        sent: Counter[str] = Counter()
        for each in filter(None, (operator.collective for operator in self.operators)):
            sent[each.kind] += each.sent_bytes
        return dict(sent)

    @property
    def sent_bytes(self) -> int:
        return sum(self.sent_by_collective.values())

    @property
    def notes_text(self) -> str:
        count = self.placeholders
        reads = f"{count:,} value{'s' * (count > 1)} read from the card got a placeholder."
        return "\n".join(filter(None, [self.doubt, reads if count else "", *self.notes]))

    @property
    def uncounted_text(self) -> str:
        """A sentence that names the `uncounted` operators, or "" if there are none."""
        names = ", ".join(self.uncounted)
        return names and f"The count may be too low: no FLOP formula for {names}"

    def __repr__(self) -> str:
        lines = [f"{name:<18}{value:>16}  {note}".rstrip() for name, value, note in self._summary()]
        if len(rows := self._largest()) > 1:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines.append("largest tensors at the peak")
            for size, *rest in rows:
                padded = (text.ljust(width) for text, width in zip(rest, widths[1:], strict=True))
                lines.append(f"  {size:>{widths[0]}}  {'  '.join(padded)}".rstrip())
        return "\n".join([*lines, self.notes_text]).rstrip()

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(line)}</p>" for line in self.notes_text.splitlines())
        return _table(self._summary(), numbers=1) + _table(self._largest(), numbers=0) + notes

    def _summary(self) -> list[tuple[str, ...]]:
        how = "an estimate for CUDA" if self.kernels == "cuda" else "with CPU kernels"
        which = f"rank 0 of {self.cards:,} ×" if self.cards > 1 else "one"
        how = f"simulated, on {which} {self.card.name}" if self.card else how
        period = "a step" if self.steps else "in all"
        recomputed = "with any recomputation" + ", on this rank" * (self.cards > 1)
        rows: list[tuple[str, ...]] = [
            ("parameter count", f"{self.parameters:,}", ""),
            (f"FLOPs {period}", f"{self.flops:.4g}", self.uncounted_text or recomputed),
            ("peak memory", si(self.peak_bytes, "B"), how),
        ]
        for kind, nbytes in self.at_peak.items():
            share = f"{nbytes / (self.peak_bytes or 1):>4.0%}"
            dtypes = self._dtypes(kind) if kind in (PARAMETERS, OPTIMIZER_STATE) else ""
            rows.append((f"  {kind}", si(nbytes, "B"), f"{share}  {dtypes}"))
        if self.reserved_bytes is not None:
            rows.append(("reserved", si(self.reserved_bytes, "B"), "by CUDA's caching allocator"))
        if self.sent_bytes:
            rows.append((f"sent {period}", si(self.sent_bytes, "B"), "by this rank, in a ring"))
            rows += [(f"  {x}", si(n, "B"), "") for x, n in self.sent_by_collective.items()]
        return rows

    def _dtypes(self, kind: str) -> str:
        """Those that hold over 1% of its bytes, which leaves out step counters."""
        sizes: Counter[torch.dtype] = Counter()
        for each in self.tensors:
            sizes[each.dtype] += each.nbytes if each.kind == kind else 0
        used = [dtype_name(dtype) for dtype, n in sizes.most_common() if n > 0.01 * sizes.total()]
        return " and ".join(used)

    def _largest(self) -> list[tuple[str, ...]]:
        """Tensors that differ only in their layer's number are grouped."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for each in self.tensors:
            origin = each.operator if each.kind in (ACTIVATIONS, TEMPORARIES) else each.kind
            shape = " × ".join(f"{size:,}" for size in each.shape)
            key = each.component, origin.removeprefix("aten::"), shape, dtype_name(each.dtype)
            groups.setdefault((*key, each.line) if self.card else key, []).append(each.nbytes)
        largest = sorted(groups, key=lambda key: -sum(groups[key]))[:_LARGEST]
        heading = ("in all", "tensors", "module", "made by", "shape", "dtype", "line")
        return [heading if self.card else heading[:-1]] + [
            (si(sum(groups[key]), "B"), str(len(groups[key])), *key) for key in largest
        ]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _table(rows: list[tuple[str, ...]], numbers: int) -> str:
    """The column `numbers` is aligned to the right."""

    def cell(column: int, text: str) -> str:
        side = "right" if column == numbers else "left"
        return f'<td style="text-align:{side};white-space:pre;padding:0 .5em">{escape(text)}</td>'

    body = "".join(f"<tr>{''.join(cell(*each) for each in enumerate(row))}</tr>" for row in rows)
    return f'<table style="margin:0 0 .5em">{body}</table>'
