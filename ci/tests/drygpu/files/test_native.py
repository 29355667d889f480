"""The real libraries that write in native code are diverted, wherever the system does not do it."""

from pathlib import Path

import pytest

from ci.tests.helpers.children import everything_in
from ci.tests.helpers.libraries import with_the_libraries
from ci.tests.helpers.processes import python
from drygpu.cards import find
from drygpu.cli.child import Child
from drygpu.script.job import PROTECTIONS, Job

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("native_writers.py")
FILES = """data.h5 image.png video.avi table.parquet table.csv table.arrow vocab.json tokenizer.json
    package.pt""".split()


def run(code, project):
    done = python("-c", code, cwd=project, interpreter=with_the_libraries(), TMPDIR=project.parent)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def real_work(project):
    for name in FILES:
        (project / name).write_text("real work")
    code = """import lmdb
with lmdb.open("features") as database, database.begin(write=True) as transaction:
    transaction.put(b"real", b"work")"""
    run(code, project)
    return everything_in(project)


def test_in_a_block(project, real_work):
    code = f"""import drygpu, runpy
with drygpu.simulated_card() as card:
    runpy.run_path({str(SCRIPT)!r})
print([note for note in card.report().notes if "This version" in note])"""
    assert run(code, project).split("\n") == ["all were written", "[]", ""]
    assert everything_in(project) == real_work


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_under_the_command(project, real_work, protection):
    child = Child(str(with_the_libraries()), protections=(protection,))
    outcome = child.run(Job(find("T4"), None, [str(SCRIPT)], steps=3))
    if "could not be protected" in outcome.failure:
        pytest.skip(f"this system does not allow {protection}")
    assert outcome.reached_the_end and everything_in(project) == real_work, outcome.failure


def test_a_writer_that_was_open_before_a_block_is_refused(project):
    code = """import drygpu, h5py, pyarrow, pyarrow.parquet
from torch.utils.tensorboard import SummaryWriter
table = pyarrow.table({"loss": [1.0]})
hdf5 = h5py.File("data.h5", "w")
hdf5["loss"] = [1.0]
parquet = pyarrow.parquet.ParquetWriter("table.parquet", table.schema)
board = SummaryWriter("board")
with drygpu.simulated_card():
    SummaryWriter("another board").add_scalar("loss", 0)
    for write in (
        lambda: hdf5["loss"].__setitem__(0, 0),
        lambda: hdf5.create_dataset("more", data=[0]),
        lambda: hdf5.attrs.__setitem__("step", 0),
        lambda: parquet.write_table(table),
        lambda: board.add_scalar("loss", 0),
    ):
        try:
            write()
        except PermissionError:
            print("refused")
print(hdf5["loss"][0])"""
    assert run(code, project).split() == 5 * ["refused"] + ["1.0"]
    assert not (project / "another board").exists()
