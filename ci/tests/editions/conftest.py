import shutil
import sys

import pytest

from ci.venvs import ROOT
from lib import host
from lib.editions import main


@pytest.fixture
def export(tmp_path, monkeypatch):
    """From a copy of the checkout, into a new folder."""
    for folder in ("notebooks", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.setattr(host, "course_folder", lambda: tmp_path)

    def run(*flags, folder="out"):
        monkeypatch.setattr(sys, "argv", ["lib", str(tmp_path / folder), *flags])
        main()
        return tmp_path / folder

    return run
