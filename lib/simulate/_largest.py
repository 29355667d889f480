"""Find the largest number with which a script fits, in a few runs."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lib._units import si
from lib.datasheet import Card
from lib.predict._verdict import cards_text

Figures = dict[str, Any]
_BY_THE_LINE_ALONE = 7  # trials. After that, every other one halves the range


def largest(
    card: Card, cards: int | None, steps: int, program: list[str], low: int, high: int
) -> Figures:
    """Print each trial and the result. It returns the figures of the run that decides it."""
    runs: dict[int, tuple[Figures, str]] = {}
    options = [f"--card={card.name}", f"--steps={steps}", *([f"--cards={cards}"] if cards else [])]

    def trial(number: int) -> Figures:
        figures, _ = runs[number] = _simulate(options, program, number)
        needs = f", needs {si(figures['needed_bytes'], 'B')}" if figures.get("needed_bytes") else ""
        print(f"{number:>6}: {figures['verdict']}{needs}", flush=True)
        return figures

    number = search(trial, low, high)
    figures, printed = runs[number]
    fits = figures["verdict"] == "fits"
    print(f"\n{printed.strip()}\n")
    if fits:
        where = cards_text(card, cards or 1)
        print(f"The largest number from {low} to {high} that fits on {where} is {number}.")
    else:
        print(f"With {number}, the verdict is: {figures['verdict']}. No largest number was found.")
    return figures | {"largest": number if fits else None, "runs": len(runs)}


def search(trial: Callable[[int], Figures], low: int, high: int) -> int:
    """The largest number that fits, or else the one that shows why there is no answer.

    Memory grows almost in a straight line, so the two nearest trials say where to try next.
    """
    good, bad, needs = low - 1, high + 1, dict[int, float]()
    number = low
    while bad - good > 1:
        figures = trial(number)
        if figures["verdict"] == "cannot tell":
            return number
        good, bad = (number, bad) if figures["verdict"] == "fits" else (good, number)
        needs[number] = figures["needed_bytes"] - figures["total_bytes"]
        number = high if len(needs) == 1 else (good + bad) // 2
        if 1 < len(needs) < _BY_THE_LINE_ALONE or len(needs) % 2 == 0:
            (a, over_a), (b, over_b) = sorted(needs.items(), key=lambda each: abs(each[1]))[:2]
            if over_a != over_b:
                number = int(a - over_a * (b - a) / (over_b - over_a))
        number = min(max(number, good + 1), bad - 1)
    return max(good, low)


def _simulate(options: list[str], program: list[str], number: int) -> tuple[Figures, str]:
    """Each run needs a process of its own, since a script changes global state."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        options = [*options, f"--json={path}"]
        filled = [each.replace("{}", str(number)) for each in program]
        run = subprocess.run(
            [sys.executable, "-X", "utf8", "-m", "lib.simulate", *options, *filled],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        figures = json.loads(path.read_bytes()) if path.exists() else {"verdict": "cannot tell"}
    _, heading, answer = run.stdout.rpartition("Verdict for")
    return figures, run.stdout if figures["verdict"] == "cannot tell" else heading + answer
