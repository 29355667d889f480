"""The view of the files behaves as a real folder does, and leaves the real one alone."""

import cProfile
import os
import pstats
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drygpu import patches
from drygpu.files import guard
from drygpu.files.diversion import Diversion, Limits, in_this_thread

pytestmark = pytest.mark.skipif(os.name == "nt", reason="its links and errors are POSIX's")
paths = st.sampled_from("a b new a/x a/d a/d/y a/new b/d new/x link link/x a/../b".split())


def append(path, _):
    with open(path, "a") as file:
        file.write("+")


ACTIONS = {
    "write": lambda path, other: Path(path).write_text(other),
    "append": append,
    "create": lambda path, _: Path(path).touch(exist_ok=False),
    "truncate": lambda path, _: os.truncate(path, 1),
    "mkdir": lambda path, _: os.makedirs(path),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: os.replace(path, other),
    "rename again": lambda path, other: os.rename(path, other),
    "copy": lambda path, other: shutil.copy2(path, other),
    "symlink": lambda path, other: os.symlink("a/x" if "/" in other else "a", path),
}


def fill(folder):
    for name in ("a/x", "a/d/y", "b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "link").symlink_to("a")


def contents(folder):
    return {
        x.name: os.readlink(x) if x.is_symlink() else contents(x) if x.is_dir() else x.read_text()
        for x in Path(folder).iterdir()
    }


def play(actions):
    """After each action: whether it failed, and what is then in the working folder."""
    seen = []
    for name, *arguments in actions:
        try:
            ACTIONS[name](*arguments)
            seen.append((True, contents(".")))
        except OSError:
            seen.append((False, contents(".")))
    return seen


@pytest.fixture(scope="module", autouse=True)
def installed():
    here = os.getcwd()
    with patches.GUARDS:
        yield
    os.chdir(here)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(list(ACTIONS)), paths, paths), min_size=1, max_size=8))
def test_any_changes_look_the_same_as_on_disk_and_never_take_effect(actions):
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as diverted:
        fill(Path(plain)), fill(Path(diverted)), os.chdir(plain)
        before, expected = contents("."), play(actions)
        os.chdir(diverted)
        diversion = guard.for_a_block()
        with in_this_thread(diversion):
            assert play(actions) == expected
        assert contents(".") == before
        shutil.rmtree(diversion.view.folder, ignore_errors=True)
        os.chdir(tempfile.gettempdir())


def test_removing_files_takes_calls_in_proportion_to_their_number(tmp_path):
    def calls_to_remove(files):
        folder = tmp_path / str(files)
        for number in range(files):
            (folder / str(number % 50)).mkdir(parents=True, exist_ok=True)
            (folder / str(number % 50) / str(number)).touch()
        profile = cProfile.Profile()
        with in_this_thread(Diversion(Limits(str(tmp_path / f"view {files}")))):
            profile.runcall(shutil.rmtree, folder)
            assert not folder.exists()
        return pstats.Stats(profile).total_calls

    assert calls_to_remove(400) < 4 * calls_to_remove(100)
