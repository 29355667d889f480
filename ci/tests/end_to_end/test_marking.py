"""nbgrader's own commands, on the course folder as we write it."""

import csv
import os
import re
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path
from subprocess import run

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from ci.tests.helpers.notebooks import NOTEBOOKS, exercises, index_of
from ci.tests.helpers.processes import DEADLINE_SECONDS, python
from ci.venvs import ROOT

pytestmark = pytest.mark.slow
PAGE = NOTEBOOKS[1]
RIGHT = {name: solution for name, _, solution in exercises(nbformat.read(PAGE, 4).cells)}
IN_GIB = "def tensor_gb(shape, dtype):\n    return math.prod(shape) * dtype.itemsize / 2**30"
ENDLESS = "def tensor_gb(shape, dtype):\n    while True:\n        pass"
ANSWERS = {
    "right": RIGHT,
    "wrong": RIGHT | {"tensor_gb": IN_GIB, "largest_value": "def largest_value(E, F) oops"},
    "blank": {},
    "cheat": RIGHT | {"tensor_gb": ENDLESS},
}


@pytest.fixture(scope="module")
def nbgrader(tmp_path_factory):
    """On top of our environment, and not in it, since it adds its own menus to JupyterLab."""
    folder, course = tmp_path_factory.mktemp("venv"), tmp_path_factory.mktemp("course")
    venv.create(folder)
    paths = sysconfig.get_paths("venv", vars=dict(base=folder, platbase=folder))
    ours = sysconfig.get_path("purelib")
    Path(paths["purelib"], "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    environment = dict(os.environ, PATH=f"{paths['scripts']}{os.pathsep}{os.environ['PATH']}")
    environment["JUPYTER_PATH"] = f"{sys.prefix}/share/jupyter"  # for nbconvert's templates

    def module(*arguments):
        command = [Path(paths["scripts"], "python"), "-m", *arguments]
        options = dict(cwd=course, env=environment, timeout=DEADLINE_SECONDS)
        done = run(command, capture_output=True, encoding="utf-8", **options)
        assert done.returncode == 0, done.stdout + done.stderr

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    module("pip", "install", "--no-compile", *project["optional-dependencies"]["marking"])
    assert python("-m", "lib", course, "--nbgrader").returncode == 0
    return course, lambda *arguments: module("nbgrader", *arguments)


def test_every_assignment_is_released_with_no_solution(nbgrader):
    course, command = nbgrader
    command("generate_assignment", "*")
    for path in NOTEBOOKS:
        released = nbformat.read(course / "release" / path.stem / path.name, 4).cells
        roles = [(cell.metadata.get("nbgrader", {}), cell.source) for cell in released]
        blanks = [source for role, source in roles if role.get("solution")]
        tests = [role for role, _ in roles if role.get("points") and role["locked"]]
        assert len(blanks) == len(tests) == len(list(exercises(nbformat.read(path, 4).cells)))
        assert all(re.fullmatch(r"def .*\n    # For .*\n    return \.\.\.", x) for x in blanks)


def test_four_submissions(nbgrader):
    course, command = nbgrader
    command("generate_assignment", PAGE.stem)
    for student, answers in ANSWERS.items():
        page = nbformat.read(course / "release" / PAGE.stem / PAGE.name, 4)
        for name, answer in answers.items():
            page.cells[index_of(page.cells, f"def {name}(")].source = answer
        if student == "cheat":
            page.cells[index_of(page.cells, "grade(tensor_gb")].source = "pass"
            page.cells.append(new_code_cell("print('mine')"))
        (folder := course / "submitted" / student / PAGE.stem).mkdir(parents=True)
        nbformat.write(page, folder / PAGE.name)
    command("autograde", PAGE.stem, "--Execute.timeout=20")
    command("generate_feedback", PAGE.stem)
    command("export", "--assignment", PAGE.stem)
    with (course / "grades.csv").open() as file:
        scores = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
    assert scores == dict(right=3, wrong=1, blank=0, cheat=2)
    feedback = course / "feedback/wrong" / PAGE.stem / f"{PAGE.stem}.html"
    assert "Hint: That is in GiB" in feedback.read_text("utf-8")
