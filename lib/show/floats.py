"""What each floating-point dtype makes of a number: `table` to read, `explorer` to play with."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import MAX_EMAX, Decimal, localcontext
from html import escape

import ipywidgets as widgets
import torch

from lib.show._panel import Panel

_EXPONENT_BITS = {
    torch.float64: 11,
    torch.float32: 8,
    torch.float16: 5,
    torch.bfloat16: 8,
    torch.float8_e5m2: 5,
    torch.float8_e4m3fn: 4,
}
_OPERATORS: dict[type, Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: Decimal,
    ast.USub: Decimal.copy_negate,
}
_UNSIGNED = {8: torch.uint64, 4: torch.uint32, 2: torch.uint16, 1: torch.uint8}


def table(number: str | float) -> str:
    """Each dtype's value to ten digits, relative error and bits, for a `number` such as "1/3"."""
    exact = _parse(number) if isinstance(number, str) else Decimal(float(number))
    lines = [f"{'dtype':<14}{'stores':<17}{'error':<10}sign, exponent, fraction"]
    for dtype, E in _EXPONENT_BITS.items():
        stored = torch.tensor(float(exact), dtype=torch.float64).to(dtype)
        bits = f"{stored.view(_UNSIGNED[dtype.itemsize]).item():0{8 * dtype.itemsize}b}"
        name, error = str(dtype).removeprefix("torch."), _error(exact, stored.item(), dtype)
        fields = f"{bits[0]} {bits[1 : 1 + E]} {bits[1 + E :]}"
        lines.append(f"{name:<14}{stored.item():<16.10g} {error:<10}{fields}")
    return "\n".join(lines)


def explorer(number: str | float = "0.1") -> Panel:
    """A box to type into, which starts at `number`, above its `table`."""
    box = widgets.Text(str(number), description="type a number")
    return Panel({"number": box}, _html, still=f"{box.value} in each dtype:\n{_text(box.value)}")


def _parse(text: str) -> Decimal:
    """Exactly what was typed, so that float64 has an error too."""
    if "," in text:
        raise ValueError(f"In {text!r}, the comma could mean two things. Write 70000, or 0.5.")
    source = text.strip().replace("−", "-").replace("^", "**")
    try:
        with localcontext(prec=800, Emax=MAX_EMAX):  # every digit of every float64
            is_plain = re.fullmatch(r"[-+]?[\w.]+", source)  # such as inf, or 007
            exact = (
                Decimal(source) if is_plain else _value(ast.parse(source, mode="eval").body, source)
            )
        float(exact)  # refuses a signalling NaN
    except (ArithmeticError, ValueError, SyntaxError, KeyError, RecursionError, MemoryError):
        raise ValueError(
            f"Cannot read {text!r} as a number. Try 0.1, 1e-8, 1/3 or 1+2^-10."
        ) from None
    return exact


def _value(node: ast.expr, source: str) -> Decimal:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, source), _value(node.right, source))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_value(node.operand, source))
    return Decimal(str(ast.get_source_segment(source, node)))


def _error(exact: Decimal, stored: float, dtype: torch.dtype) -> str:
    if exact.is_nan():
        return ""
    if Decimal(stored) == exact:
        return "exact"
    # E4M3 has no infinity: past 464, some versions of torch give NaN and some stay at 448.
    if not math.isfinite(stored) or (dtype == torch.float8_e4m3fn and exact.copy_abs() > 464):
        return "overflow"
    return f"{float(abs((Decimal(stored) - exact) / exact)):.2g}" if stored else "underflow"


def _text(number: str) -> str:
    try:
        return table(number)
    except ValueError as problem:
        return str(problem)


def _html(number: str) -> str:
    font = "font-family:var(--jp-code-font-family,monospace);line-height:1.4"
    return f'<pre style="{font};white-space:pre;overflow-x:auto">{escape(_text(number))}</pre>'
