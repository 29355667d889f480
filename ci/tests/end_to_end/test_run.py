"""ci/run.py's set-up, with a real .venv and real pip, on a project of one small local wheel."""

import shutil
import zipfile

import pytest

from ci.tests.helpers.processes import python
from ci.venvs import ROOT

pytestmark = pytest.mark.slow
WHEEL = {
    "jupyterlab.py": "import sys; print('opened', *sys.argv[1:])",
    "pretend-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: pretend\nVersion: 1\n",
    "pretend-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "pretend-1.dist-info/RECORD": "",
}
TORCH = 'torch==2.13.0; python_version >= "3.11"'


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "a checkout"
    for folder in ("ci", "drygpu", "lib/show", "lib/editions/presenter"):
        (root / folder).mkdir(parents=True)
    for name in ("run", "venvs", "gpu_host"):
        shutil.copy(ROOT / f"ci/{name}.py", root / "ci")
    shutil.copy(ROOT / "lib/machine.py", root / "lib")
    (root / "pyproject.toml").touch()
    (root / "lib/show/plots.py").touch()
    (root / "lib/editions/presenter/package.json").touch()
    (root / "drygpu/__init__.py").write_text("__version__ = '1'")
    (root / "ci/requirements.txt").write_text(f"a-test-tool==1\n{TORCH}")
    (root / "requirements.txt").write_text("--no-index\n./pretend-1-py3-none-any.whl\n")
    with zipfile.ZipFile(root / "pretend-1-py3-none-any.whl", "w") as wheel:
        for name, content in WHEEL.items():
            wheel.writestr(name, content)
    return root


def lab(project):
    command = [project / "ci/run.py", "lab", "--no-browser"]
    return python("-I", "-S", *command, cwd=project.parent, PIP_NO_INDEX=1)


def test_with_no_gpu_the_gpu_command_stops_in_one_line_before_it_installs(project):
    run = python("-I", "-S", project / "ci/run.py", "gpu", PATH="")
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert run.stderr.startswith("No GPU: ") and not list(project.glob(".venv*"))


def test_an_install_is_repaired_then_skipped_then_redone_when_it_changes(project):
    (project / ".venv").mkdir()  # the user's own
    (project / ".venv/mine.txt").write_text("mine")
    (ours := project / ".venv-lecture-1").mkdir()  # interrupted before there was a Python
    (project / "lib/show/plots.py").write_text("raise SystemExit(3)")  # and again, at the very end
    assert lab(project).returncode == 3
    (ours / "added.txt").write_text("mine")
    for part in list(ours.glob("**/site-packages/pip*")):
        shutil.rmtree(part)
    next(ours.glob("**/jupyterlab.py")).unlink()  # pip still takes it for installed
    (project / "lib/show/plots.py").write_text("")

    repaired, skipped = lab(project), lab(project)
    for run in (repaired, skipped):
        assert run.returncode == 0, run.stderr
        assert run.stdout.splitlines()[-1].endswith("00_napkin_math.ipynb --no-browser")
        assert "default_url=/lab/tree/" in run.stdout and f"settings_dir={project}" in run.stdout
    assert "pip has its own index" in repaired.stdout
    assert "pip install" in repaired.stdout and "pip install" not in skipped.stdout
    assert [path.name for path in (project / ".venv").iterdir()] == ["mine.txt"]
    assert (ours / "added.txt").read_text() == "mine"

    tests = python("-I", "-S", project / "ci/run.py", "quick", PIP_NO_INDEX=1)
    assert tests.returncode and "a-test-tool" in tests.stderr
    assert "pip install" not in lab(project).stdout

    (project / "pyproject.toml").write_text("# changed")
    assert "--no-compile -r requirements.txt" in lab(project).stdout
