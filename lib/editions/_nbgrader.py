"""Turn a workbook into the source of an nbgrader assignment."""

import ast
import re
import textwrap

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from lib.editions._exercises import call_of, code_in, has_tag, head_of, name_of, with_their_exercise

CONFIG = b"""c = get_config()  # noqa: F821
c.CourseDirectory.course_id = "resource-accounting"
c.ClearSolutions.code_stub = {"python": "return ..."}
c.OverwriteCells.add_missing_cells = True  # a test cell that a student has deleted
c.Execute.timeout = 120  # seconds for each cell. Then it is interrupted, and the next one runs
"""


def make_assignment(notebook: NotebookNode) -> None:
    """It stands alone in its folder, so it has no links to other pages, and its own data."""
    paired = list(with_their_exercise(notebook.cells))
    solutions = {name_of(x): code_in(cell) for cell, x in paired if x and has_tag(cell, "solution")}
    set_up = next(cell for cell in notebook.cells if cell.cell_type == "code")
    _mark(set_up, "set-up", locked=True)
    notebook.cells = []
    for cell, about in paired:
        if has_tag(cell, "solution"):
            continue
        cell.source = re.sub(r"\[([^\]]*)\]\(\w+\.ipynb\)", r"\1", cell.source)
        cell.source = cell.source.replace('"../data/', '"data/')
        notebook.cells.append(cell)
        if about and cell.cell_type == "code":
            name = name_of(about)
            if not solutions.get(name):
                raise ValueError(f"the exercise {name} has no solution, which nbgrader needs")
            cell.source = head_of(about) + _solution_region(solutions[name], name)
            call = call_of(about, ", must_pass=True")
            test = new_code_cell(
                f"from lib.exercises import grade\n\n{call}", id=f"test-{cell.id[:50]}"
            )
            _mark(cell, name, solution=True)
            _mark(test, f"{name}-test", grade=True, locked=True, points=about.get("points", 1))
            notebook.cells.append(test)


def _solution_region(code: str, name: str) -> str:
    """The function's body, after whatever the solution has before the function."""
    lines, tree = code.splitlines(), ast.parse(code)
    function = next(each for each in tree.body if getattr(each, "name", "") == name)
    assert isinstance(function, ast.FunctionDef)
    before = textwrap.indent("\n".join(lines[: function.lineno - 1]).strip(), "    ")
    body = lines[function.body[0].lineno - 1 : function.end_lineno]
    return "\n".join(
        filter(None, ["    ### BEGIN SOLUTION", before, *body, "    ### END SOLUTION"])
    )


def _mark(cell: NotebookNode, grade_id: str, **roles: object) -> None:
    nothing = dict(grade=False, locked=False, solution=False, task=False)
    cell.metadata.nbgrader = nothing | dict(grade_id=grade_id, schema_version=3) | roles
