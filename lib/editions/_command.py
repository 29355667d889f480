"""Write the lecture's notebooks and their data to a folder. No existing file is ever replaced."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from lib.editions import _students as students
from lib.editions._class import assemble

_CLASS = Path("lecture.ipynb")


def main() -> None:
    """Run `python -m lib`."""
    options = _parse()
    folder, files, revealing = options.folder.expanduser(), dict(_files(options)), []
    for name, content in files.items():
        target = folder / name
        try:
            print(f"{_write_new(target, content):>10}  {name}")
            if options.without_solutions and b"<summary>Solution" in target.read_bytes():
                revealing.append(name.name)
        except OSError as error:
            sys.exit(f"Cannot write {target}: {error.strerror}")
    if revealing:
        sys.exit(f"Already there, with solutions: {', '.join(revealing)}. Use an empty folder.")
    first = folder / (_CLASS if options.with_class else "notebooks")
    print(f'Start with: jupyter lab "{first}"')


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m lib", description=__doc__)
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="created if it does not exist")
    add("--workbook", action="store_true", help="blank the predictions, and fold the explanations")
    add("--class", action="store_true", dest="with_class", help=f"add {_CLASS}, to present")
    add("--without-solutions", action="store_true", help="leave out the exercises' solutions")
    return parser.parse_args()


def _files(options: argparse.Namespace) -> Iterator[tuple[Path, bytes]]:
    """The path within the folder, and the contents, of each file to write."""
    package = Path(__file__).parents[1]
    course = package / "_course" if (package / "_course").is_dir() else package.parent  # a wheel's
    pages = sorted(course.glob("notebooks/*.ipynb"))
    for_students = options.workbook or options.without_solutions
    for source in [*pages, *sorted(course.glob("data/*.*"))]:
        edited = for_students and source in pages
        content = _bytes(_edition(source, options)) if edited else source.read_bytes()
        yield source.relative_to(course), content
    if options.with_class:
        yield _CLASS, _bytes(assemble([_edition(source, options) for source in pages]))


def _edition(source: Path, options: argparse.Namespace) -> NotebookNode:
    try:
        notebook = nbformat.reads(source.read_text("utf-8-sig"), 4)
        students.reset_exercises(notebook)
        students.remove_traces_of_use(notebook)
        if options.without_solutions:
            students.remove_solutions(notebook)
        if options.workbook:
            students.make_workbook(notebook)
    except (ValueError, SyntaxError) as error:
        sys.exit(f"Cannot use {source}, so nothing was written: {error}")
    return notebook


def _bytes(notebook: NotebookNode) -> bytes:
    return f"{nbformat.writes(notebook)}\n".encode()


def _write_new(target: Path, content: bytes) -> str:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = target.open("xb")
    except FileExistsError:
        return "unchanged" if target.read_bytes() == content else "kept yours"
    try:
        with file:
            file.write(content)
    except BaseException:
        target.unlink()  # or the next run would keep half a file as the reader's work
        raise
    return "wrote"
