"""Controls for `lib.predict.estimate`."""

from collections.abc import Iterable
from functools import partial
from html import escape
from inspect import signature
from typing import Any

import ipywidgets as widgets

from lib import datasheet
from lib._numbers import plain_numbers
from lib._units import si
from lib.predict.estimate import OPTIMIZERS, RECIPES, estimate
from lib.shape import PRESETS, Shape
from lib.show._panel import Panel
from lib.show.plots import COLORS

_MARKS = {"fits": "✓", "close": "△", "does not fit": "✗"}
_STAGES = {
    "none (DDP)": 0,
    "ZeRO 1: optimizer state": 1,
    "ZeRO 2: and gradients": 2,
    "ZeRO 3: and parameters (FSDP2)": 3,
}


@plain_numbers
def calculator(model: str | Shape = "llama-3-70b", **settings: Any) -> Panel:
    """Controls for `estimate`, which start at `model` and the other `settings` that it takes.

    Give a `stage` to get a control for sharding too.
    """
    settings["model"] = model
    first = estimate(**settings)  # a bad setting is explained there
    start = {name: each.default for name, each in signature(estimate).parameters.items()} | settings

    def menu(name: str, label: str, options: Iterable[Any]) -> Any:
        return widgets.Dropdown(description=label, options=options, value=start[name])

    def slider(name: str, label: str, values: Iterable[float], form: str = ",") -> Any:
        options = [(format(value, form), value) for value in sorted({*values, start[name]})]
        return widgets.SelectionSlider(description=label, options=options, value=start[name])

    own = {} if isinstance(start["model"], str) else {"your own": start["model"]}
    cards = {name: name for name in datasheet.names()}
    cards[datasheet.find(start["card"]).name] = start["card"]
    tokens = [digits * 10.0**power for power in range(8, 14) for digits in (1, 1.5, 2, 3, 5)]
    controls = {
        "model": menu("model", "model", {name: name for name in PRESETS} | own),
        "tokens": slider("tokens", "tokens", tokens, ".3g"),
        "card": menu("card", "card", cards),
        "cards": slider("cards", "cards", [2**power for power in range(15)]),
        "recipe": menu("recipe", "precision", list(RECIPES)),
        "batch": slider("batch", "batch a card", [2**power for power in range(9)]),
        "optimizer": menu("optimizer", "optimizer", list(OPTIMIZERS)),
        "context": slider("context", "context", [2**power for power in range(7, 18)]),
        "checkpointed": menu("checkpointed", "checkpointing", {"off": False, "every block": True}),
        "mfu": slider("mfu", "MFU, or HFU", [percent / 100 for percent in range(5, 101, 5)], "g"),
    }
    if "stage" in settings:
        controls["stage"] = menu("stage", "sharding", _STAGES)
    ledger = (f"{kind:>17}  {si(nbytes, 'B')}" for kind, nbytes in first.ledger.items())
    still = "\n".join([repr(first), *ledger])
    return Panel(controls, partial(_html, attention=start["attention"]), still)


def _html(**settings: Any) -> str:
    try:
        result = estimate(**settings)
    except LookupError as error:  # a card of the reader's own may lack a dtype
        return escape(str(error))
    card_bytes = datasheet.total_memory_bytes(settings["card"])
    widest = 1.02 * max(sum(result.ledger.values()), card_bytes)
    bar = "".join(
        f'<div style="width:{nbytes / widest:.2%};background:{COLORS[kind]}"></div>'
        for kind, nbytes in result.ledger.items()
    )
    legend = "".join(
        f'<div><span style="color:{COLORS[kind]}">■</span> {kind} {si(nbytes, "B")}</div>'
        for kind, nbytes in result.ledger.items()
    )
    edge = f"left:{card_bytes / widest:.2%};top:-0.3em;bottom:-0.3em"
    return f"""
        <div style="line-height:1.4;font-size:1.1em;margin-top:0.6em">{result.time_text}<br>
        <b>{_MARKS[result.verdict]} {result.memory_text}</b></div>
        <div style="line-height:1.4;margin-bottom:0.6em">{result.assumptions}</div>
        <div style="position:relative;display:flex;height:2.2em;background:#8882">{bar}
        <div style="position:absolute;{edge};border-left:3px dashed"></div></div>
        <div style="display:flex;flex-wrap:wrap;column-gap:1.2em;margin-top:0.5em">{legend}
        <div>┇ the card's memory</div></div>"""
