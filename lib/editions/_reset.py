"""Undo what a class did to a teacher's copy: its guesses, its errors and its outputs.

A class types over the cells that are tagged `prediction` or `try-it`. Any other change to a cell
is the teacher's, and stays.
"""

from collections.abc import Iterator

from nbformat import NotebookNode

from lib.editions._exercises import has_tag
from lib.editions._students import remove_traces_of_use

_Pairs = Iterator[tuple[NotebookNode, NotebookNode]]  # a cell of theirs, and its clean version


def start_clean(theirs: NotebookNode, original: NotebookNode, latest: NotebookNode) -> None:
    """Reset `theirs`, which was `original` when we wrote it. `latest` is what we write today."""
    for cell, clean in list(_by_id(theirs, original, latest)):
        if _is_typed_over(clean) or cell.source == clean.source:
            cell.update({key: clean[key] for key in ("source", "outputs", "execution_count")})
    remove_traces_of_use(theirs)


def _is_typed_over(cell: NotebookNode) -> bool:
    return has_tag(cell, "prediction") or has_tag(cell, "try-it")


def _by_id(theirs: NotebookNode, original: NotebookNode, latest: NotebookNode) -> _Pairs:
    """Take today's predictions only if no other code has changed, or they may not fit theirs."""
    mine, clean, today = (
        {cell.id: cell for cell in each.cells if cell.cell_type == "code" and "id" in cell}
        for each in (theirs, original, latest)
    )
    changed = [x for key, x in today.items() if key in clean and x.source != clean[key].source]
    if changed and all(map(_is_typed_over, changed)):
        clean |= today
    return ((cell, clean[key]) for key, cell in mine.items() if key in clean)
