"""Find a notebook's exercises, refuse any that is marked wrongly, and make their cells blank.

An exercise starts at a heading, whose metadata has "exercise", the function's signature. It may
also have an "example", its "points" and, for a teacher's own exercise, its "cases".
"""

import ast
import difflib
import re
from collections.abc import Iterator
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_output

from lib.exercises import EXERCISES

_KEYS = "exercise", "example", "points", "cases"
_HEADING = re.compile(r"\s*#+\s*Exercise\b(?!s)", re.IGNORECASE)
_SOLUTION = re.compile(r"<summary>\s*Solution|^\W*Solution\b", re.IGNORECASE)


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def name_of(about: NotebookNode) -> str:
    return about.exercise.partition("(")[0].strip()


def with_their_exercise(cells: list[NotebookNode]) -> Iterator[tuple[NotebookNode, Any]]:
    """Each cell, with the metadata of the exercise that it belongs to, or None."""
    about = None
    for cell in cells:
        if "exercise" in cell.metadata:
            about = cell.metadata
        elif cell.cell_type == "markdown" and cell.source.lstrip().startswith("#"):
            about = None
        yield cell, about


def require_marked(notebook: NotebookNode) -> None:
    """Raise ValueError for anything that could let an answer through to the students."""
    for cell, about in with_their_exercise(notebook.cells):
        if problem := _problem(cell, about):
            raise ValueError(f"the cell that starts {cell.source.strip()[:40]!r} {problem}")


def _problem(cell: NotebookNode, about: Any) -> str:
    for key in cell.metadata.keys() - set(_KEYS):
        if meant := difflib.get_close_matches(key.lower(), _KEYS, cutoff=0.7):
            return f'has "{key}" in its metadata. Is that "{meant[0]}"?'
    for tag in set(cell.metadata.get("tags", [])) - {"solution"}:
        if difflib.get_close_matches(tag.lower(), ["solution"], cutoff=0.75):
            return f'has the tag "{tag}". Is that "solution"?'
    if about is cell.metadata:
        return _problem_with(about)
    if cell.cell_type == "code":
        is_graded = re.search(r"^grade\(", cell.source, re.MULTILINE)
        return 'has no heading with "exercise" in its metadata' if is_graded and not about else ""
    if _HEADING.match(cell.source):
        return 'needs "exercise" in its metadata, with the signature, such as "cube(x: int) -> int"'
    if _SOLUTION.search(cell.source) and not has_tag(cell, "solution"):
        return 'needs the tag "solution"'
    code = code_in(cell) if about and has_tag(cell, "solution") else ""
    if code and f"def {name_of(about)}(" not in code:
        return f"does not define {name_of(about)}, which its exercise's metadata names"
    return ""


def _problem_with(about: NotebookNode) -> str:
    try:
        ast.parse(f"def {about.exercise}: pass")
    except SyntaxError:
        return f'has {about.exercise!r} for "exercise", and not a signature such as "cube(x)"'
    if not (type(points := about.get("points", 1)) in (int, float) and points >= 0):
        return f'has {points!r} for "points", and not a number'
    if name_of(about) in EXERCISES and "cases" not in about:
        return ""
    cases = about.get("cases")
    if not (cases and all(isinstance(case, dict) and "answer" in case for case in cases)):
        return 'needs "cases" such as [{"x": 2, "answer": 8}]'
    return ""


def code_in(solution: NotebookNode) -> str:
    found = re.search(r"```python\n(.*?)```", solution.source, re.DOTALL)
    return solution.source if solution.cell_type == "code" else found[1] if found else ""


def head_of(about: NotebookNode) -> str:
    example = f"    # For example, {about.example}\n" if "example" in about else ""
    return f"def {about.exercise}:\n{example}"


def call_of(about: NotebookNode, options: str = "") -> str:
    cases = f", cases={about.cases}" if "cases" in about else ""
    return f"grade({name_of(about)}{cases}{options})"


def blank_for(about: NotebookNode) -> NotebookNode:
    waiting = f"○ {name_of(about)} is waiting for you. Replace the ... and run this cell again.\n"
    source = f"{head_of(about)}    return ...\n\n\n{call_of(about)}"
    return new_code_cell(source, outputs=[new_output("stream", text=waiting)])


def reset_exercises(notebook: NotebookNode) -> None:
    """Put one blank in place of all the code under each exercise's heading."""
    cells: list[NotebookNode] = []
    for cell, about in with_their_exercise(notebook.cells):
        if about is cell.metadata:
            cells += [cell, blank := blank_for(about)]
            blank.id = f"{cell.id[:50]}-blank"
        elif about and cell.cell_type == "code" and not has_tag(cell, "solution"):
            blank.update({key: cell[key] for key in ("id", "metadata", "execution_count")})
        else:
            cells.append(cell)
    notebook.cells = cells
