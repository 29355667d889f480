"""Run a script on several GPUs, or with several values, and put the answers in one table."""

from collections.abc import Iterable
from typing import Any

from drygpu.cli.answer import Answer
from drygpu.report import CANNOT_TELL
from drygpu.units import cards_text, dollars_text, duration, si


def compare(runs: Iterable[tuple[str | None, Answer]]) -> list[dict[str, Any]]:
    """Print a table of these runs, each with its value of {}, and return their figures."""
    rows = []
    all_figures = []
    reasons = []
    notes: dict[str, None] = {}
    for value, answer in runs:
        figures: dict[str, Any] = answer.figures() | {"value": value}
        where = cards_text(answer.card, answer.cards)
        name = where if value is None else f"{where} with {value}"
        print(f"{name}: {answer.verdict}", flush=True)
        rows.append({"card": where, "value": value or "", **_cells(figures)})
        all_figures.append(figures)
        if answer.verdict == CANNOT_TELL:
            reasons.append(f"{name}: {answer.printed}{figures['reason']}")
        notes |= dict.fromkeys(figures["notes"])
    print(f"\n{_table(rows)}\n\nMemory is simulated, and times are forecasts.")
    print(*notes, *reasons, sep="\n")
    return all_figures


def _table(rows: list[dict[str, str]]) -> str:
    """The rows under their headings, without any column that is empty in all of them."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = [headings, *([row[heading] or "-" for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _cells(figures: dict[str, Any]) -> dict[str, str]:
    needed = figures["needed_bytes"]
    seconds = figures["step_seconds"]
    return {
        "verdict": figures["verdict"],
        "needs": si(needed, "B") if needed else "",
        "has": si(figures["total_bytes"], "B"),
        "a step": si(seconds, "s") if seconds else "",
        "range": " to ".join(si(end, "s") for end in figures["step_seconds_range"] or []),
        "MFU": f"{figures['mfu']:.0%}" if seconds else "",
        "the run": duration(figures["days"]) if figures["days"] else "",
        "dollars": dollars_text(figures["dollars"]) if figures["dollars"] else "",
    }
