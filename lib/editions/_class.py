"""Assemble the 80-minute class from the sections that are tagged for it.

class          On a heading: its whole section. On a title: its question, and the first guess.
class-setup    A cell from another section that the class needs. It runs, but has no slide.
class-ending   The last slide.
A heading's metadata may have a "bridge": what to say in place of the sections before it.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell, new_notebook

from lib.editions._exercises import has_tag
from lib.editions._students import remove_traces_of_use

CLASS = Path("lecture.ipynb")


def assemble(pages: Sequence[NotebookNode]) -> NotebookNode:
    """One notebook, for the folder above the `pages`. It takes over their cells."""
    cells = [cell for page in pages for cell in _for_class(page.cells)]
    cells += [cell for page in pages for cell in page.cells if has_tag(cell, "class-ending")]
    for number, cell in enumerate(cells):
        cell.id = f"class-{number}"
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"\]\((\w+\.ipynb)", r"](notebooks/\1", cell.source)
    ran = [cell for cell in cells if cell.get("execution_count")]
    for count, cell in enumerate(ran, start=1):
        for each in [cell, *(output for output in cell.outputs if "execution_count" in output)]:
            each.execution_count = count
    return new_notebook(cells=cells, metadata=pages[0].metadata)


def start_clean(theirs: NotebookNode, ours: NotebookNode) -> None:
    """Undo what a class did to a teacher's edited copy: its guesses, errors and lost outputs."""
    originals = {cell.id: cell for cell in ours.cells}
    for cell in theirs.cells:
        original = originals.get(cell.get("id"))
        if not (original and cell.cell_type == original.cell_type == "code"):
            continue
        if has_tag(original, "prediction") or cell.source == original.source:
            cell.update({key: original[key] for key in ("source", "outputs", "execution_count")})
    remove_traces_of_use(theirs)


def _for_class(cells: list[NotebookNode]) -> Iterator[NotebookNode]:
    if not any(has_tag(cell, "class") for cell in cells):
        return
    opening, *sections = _sections(cells)
    if has_tag(opening[0], "class"):
        title, question = opening[0].source.split("\n\n")[:2]
        yield _slide(f"# {title.rpartition(' · ')[2]}\n\n{question}")
    for before, cell in zip(opening, opening[1:], strict=False):
        if cell.cell_type == "code" and not has_tag(cell, "prediction"):
            yield _as(cell, "skip")  # the set-up cell
        elif cell.cell_type == "code" and has_tag(opening[0], "class"):
            yield _as(new_markdown_cell(before.source.rpartition("\n\n")[2]), "fragment")
            yield _as(cell, "fragment")
    for section in sections:
        if has_tag(section[0], "class"):
            if bridge := section[0].metadata.get("bridge"):
                yield _slide(bridge)
            yield from section
        else:
            yield from (_as(cell, "skip") for cell in section if has_tag(cell, "class-setup"))


def _sections(cells: list[NotebookNode]) -> list[list[NotebookNode]]:
    sections: list[list[NotebookNode]] = [[]]
    for cell in cells:
        if cell.cell_type == "markdown" and cell.source.startswith("## ") and sections[0]:
            sections.append([])
        sections[-1].append(cell)
    return sections


def _slide(markdown: str) -> NotebookNode:
    return _as(new_markdown_cell(markdown), "slide")


def _as(cell: NotebookNode, slide_type: str) -> NotebookNode:
    cell.metadata.slideshow = {"slide_type": slide_type}
    return cell
