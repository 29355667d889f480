"""A cell that starts `# lib/models/optim.py: SGD, Adam` must have the code of those definitions.

Docstrings and comments may differ: `lib` explains arguments, and a notebook has prose for that.
So may `@plain_numbers`, which is no part of any lesson.
"""

import ast
import difflib
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def _code(source: str) -> str:
    """`source` in one standard format, without its comments and docstrings."""
    tree = ast.parse(source.replace("@plain_numbers\n", ""))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body.pop(0)
    return ast.unparse(tree)


def difference_from_lib(source: str) -> str | None:
    """What is wrong with this cell as a copy of `lib`, or None."""
    first, _, body = source.strip().partition("\n")
    if not first.startswith("# lib/"):
        return _unannounced_copy(source)
    file, _, names = first.removeprefix("# ").partition(":")
    try:
        module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
        originals = [inspect.getsource(getattr(module, name.strip())) for name in names.split(",")]
    except (ImportError, AttributeError):
        return f"{file} does not define{names}"
    expected, found = (_code(text).splitlines() for text in ("\n".join(originals), body))
    diff = "\n".join(difflib.unified_diff(expected, found, file, "the cell", lineterm=""))
    return f"This teaching cell differs from {file}:\n{diff}" if diff else None


@cache
def _documented() -> dict[str, str]:
    """The file of each function and class that has a row in docs/lib.md's index."""
    index = (_ROOT / "docs/lib.md").read_text(encoding="utf-8")
    files = {}
    for module, row in re.findall(r"^\| `(lib\.[\w.]+)` \|(.*)", index, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", row):
            value = getattr(importlib.import_module(module), name)
            if inspect.isfunction(value) or inspect.isclass(value):
                files[name] = value.__module__.replace(".", "/") + ".py"
    return files


def _unannounced_copy(source: str) -> str | None:
    for name in re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE):
        if file := _documented().get(name):
            return f"{file} defines {name} too. Start the cell with `# {file}: {name}`, or rename."
    return None
