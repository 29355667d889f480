"""The import rules of docs/contributing.md."""

import ast

import pytest

from ci.tests.helpers.processes import python
from ci.venvs import ROOT
from lib.kinds import KINDS

FACTS = {"datasheet", "shape", "kinds", "_units", "_config", "_numbers", "_warnings", "_report"}
MIDDLE = {"predict", "measure", "models"}
MAY_IMPORT = {  # besides its own group
    **dict.fromkeys(FACTS | MIDDLE, FACTS),
    **dict.fromkeys(["train", "simulate", "show"], FACTS | MIDDLE),
    "exercises": FACTS | MIDDLE | {"train", "show"},
    "editions": {"exercises"},
    "__init__": set(),
    "__main__": {"editions"},
}
SOURCES = {
    path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for path in sorted(ROOT.glob("lib/**/*.py"))
}
every_source = pytest.mark.parametrize("source", SOURCES)


def group_of(source):
    return source.split("/")[1].removesuffix(".py")


def imports(source):
    for node in SOURCES[source]:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would hide from this test"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@every_source
def test_imports_point_one_way(source):
    group = group_of(source)
    for package, *parts in imports(source):
        if package == "lib":
            assert parts[0] in MAY_IMPORT[group] | {group}
        elif package == "torch" and group != "measure":
            assert not any(part.startswith("_") for part in parts), "torch's private modules"


@every_source
def test_no_module_uses_anothers_private_names(source):
    for *path, name in (each for each in imports(source) if each[0] == "lib"):
        is_module = any(ROOT.joinpath(*path).glob(f"{name}*"))
        assert is_module or not name.startswith("_")


@every_source
def test_the_kinds_of_memory_are_spelled_in_one_place(source):
    strings = {node.value for node in SOURCES[source] if isinstance(node, ast.Constant)}
    assert source == "lib/kinds.py" or strings.isdisjoint(KINDS)


@pytest.mark.slow
def test_facts_and_formulas_load_neither_torch_nor_matplotlib():
    program = """
import sys, lib.predict.estimate, lib.predict.plan
print(lib.predict.estimate.estimate(), *sys.modules)
"""
    printed = python("-c", program).stdout.split()
    assert "days," in printed and not {"torch", "matplotlib", "numpy"} & set(printed)
