"""The glossary. A cell that earns a term has its definition, in the metadata "terms"."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from nbformat import NotebookNode


def _label(cell: NotebookNode) -> str:
    return "about-" + re.sub(r"\W+", "-", next(iter(cell.metadata.terms)).lower())


def mark_terms(notebook: NotebookNode) -> None:
    """Give each such cell a target for links."""
    for cell in notebook.cells:
        if cell.metadata.get("terms"):
            cell.source = f"({_label(cell)})=\n{cell.source}"


def write_glossary(pages: Mapping[str, NotebookNode], source: Path) -> None:
    entries, places = [], {}
    for name, page in pages.items():
        title = re.findall(r"^# (.*)", page.cells[0].source, re.MULTILINE)[0]
        for cell in page.cells:
            for term, meaning in cell.metadata.get("terms", {}).items():
                entries.append(f"{term}\n  {meaning} See {{ref}}`{title} <{_label(cell)}>`.\n")
                places[term.lower()] = f"notebooks/{name}", _label(cell)
    body = "\n".join(sorted(entries, key=str.casefold))
    (source / "glossary.md").write_text(f"# Glossary\n\n```{{glossary}}\n{body}```\n", "utf-8")
    (source / "for_search").mkdir()
    (source / "for_search/glossary.js").write_text(f"GLOSSARY = {json.dumps(places)};", "utf-8")
