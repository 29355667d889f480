from importlib.util import find_spec

import matplotlib
import pytest
import torch

from ci.tests.helpers.small_runs import TEXT
from ci.venvs import TEST_TOOLS
from lib.measure.mfu import Peak
from lib.train import _run

matplotlib.use("agg")


def pytest_configure(config):
    """requirements.txt has no test tools. With only that, `pytest --nbval` runs the notebooks."""
    if find_spec("hypothesis"):
        from hypothesis import settings

        quick = dict(derandomize=True, database=None, deadline=None, max_examples=25)
        settings.register_profile("quick", **quick)
        settings.load_profile("quick")
    if _runs_only_the_notebooks(config):
        config.args = ["notebooks"]


def pytest_report_header(config):
    if _runs_only_the_notebooks(config):
        return f"Only the notebooks will run. The other tests need: pip install -r {TEST_TOOLS}"


def _runs_only_the_notebooks(config):
    has_the_tools = all(map(find_spec, ["hypothesis", "lightning", "playwright", "transformers"]))
    return config.args_source == pytest.Config.ArgsSource.TESTPATHS and not has_the_tools


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LECTURE_DEVICE", "cpu")
    monkeypatch.setattr(_run, "find_peak", lambda *_: Peak(1e12, "supplied"))
    (tmp_path / "my text.txt").write_bytes(TEXT)
