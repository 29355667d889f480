"""Which machines can install the course, with which build of torch, and where."""

import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from ci.tests.helpers.servers import serving
from ci.venvs import folder_for
from lib.machine import Gpu, Machine, choose_torch

LINUX = Machine("linux-x86_64", "x86_64", "6.8.0", "2.39", (3, 12))
WINDOWS = Machine("win-amd64", "AMD64", "11", "", (3, 12))
MAC = Machine("macosx-10.13-universal2", "arm64", "23.1.0", "", (3, 12))
BUILDS = {"cpu": "manylinux_2_28_x86_64", "cu126": "win_amd64", "cu130": "win_amd64"}


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (replace(MAC, processor="x86_64"), "Intel Mac"),
        (replace(MAC, kernel_version="22.6.0"), "macOS 14"),
        (replace(WINDOWS, wheel_platform="win-arm64"), "Windows on Arm"),
        (replace(WINDOWS, wheel_platform="win32"), "64-bit"),
        (replace(LINUX, glibc="2.17"), "glibc 2.28"),
        (replace(LINUX, glibc=""), "glibc 2.28"),
        (replace(LINUX, python=(3, 16)), "Python 3.16"),
    ],
)
def test_a_machine_with_no_torch_gets_the_cause_and_a_way_in(machine, cause):
    why = machine.why_torch_cannot_run()
    assert cause in why and "Colab" in why and ". " not in why


def test_the_usual_machines_pass():
    emulated = replace(WINDOWS, processor="ARM64")  # an x64 Python on Windows on Arm
    for machine in (LINUX, WINDOWS, MAC, emulated, replace(LINUX, python=(3, 15))):
        assert machine.why_torch_cannot_run() is None
    assert Machine.this_one().why_torch_cannot_run() is None


@pytest.fixture
def index(tmp_path):
    """Laid out like PyTorch's."""
    for build, platform in BUILDS.items():
        (page := tmp_path / build / "torch").mkdir(parents=True)
        (page / f"torch-2.13.0+{build}-cp312-cp312-{platform}.whl").touch()
    with serving(tmp_path) as url:
        yield url


@pytest.mark.parametrize(
    ("machine", "gpu", "build"),
    [
        (LINUX, None, "cpu"),
        (LINUX, Gpu(580, 8.9), None),
        (WINDOWS, Gpu(581, 8.9), "cu130"),
        (WINDOWS, Gpu(566, 8.9), "cu126"),
        (WINDOWS, Gpu(581, 6.1), "cu126"),
        (WINDOWS, None, None),
        (MAC, None, None),
    ],
)
def test_the_build_suits_the_machine(index, machine, gpu, build):
    choice = choose_torch("2.13.0", machine, gpu, ":env:.cert='a.pem'", index)
    assert choose_torch("", machine, gpu, "", index) == choice
    assert choice.pip_options == (("--find-links", f"{index}/{build}/torch/") if build else ())
    assert (f"{build} build" if build else "PyPI") in choice.explanation


@pytest.mark.parametrize("setting", ["global.index-url", ":env:.find-links", "install.no-index"])
def test_pips_own_sources_are_left_alone(index, setting):
    assert choose_torch("2.13.0", LINUX, None, f"a.b='c'\n{setting}='x'", index).pip_options == ()


def test_without_a_wheel_or_an_answer_it_says_that_it_takes_pypis(index):
    for version, url in [("2.16.0", index), ("2.13.0", f"{index}/gone")]:
        choice = choose_torch(version, LINUX, None, "", url)
        assert choice.pip_options == () and "PyPI's build" in choice.explanation


@pytest.mark.slow
def test_pip_prefers_the_chosen_build_to_pypis(tmp_path):
    for folder, version in {"cpu/torch": "2.13.0+cpu", "simple/torch": "2.13.0"}.items():
        (tmp_path / folder).mkdir(parents=True)
        name = f"torch-{version}-cp312-cp312-manylinux_2_28_x86_64.whl"
        with zipfile.ZipFile(tmp_path / folder / name, "w") as wheel:
            about = f"torch-{version}.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Name: torch\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\n")
    for_linux = "--python-version=3.12 --platform=manylinux_2_28_x86_64 --no-deps".split()
    with serving(tmp_path) as url:
        options = choose_torch("2.13.0", LINUX, None, "", url).pip_options
        pip = [sys.executable, "-m", "pip", "--isolated", "download", f"--index-url={url}/simple"]
        subprocess.run([*pip, *options, *for_linux, "torch==2.13.0"], cwd=tmp_path, check=True)
    assert [wheel.name.split("-")[1] for wheel in tmp_path.glob("*.whl")] == ["2.13.0+cpu"]


def test_a_deep_windows_checkout_gets_a_short_folder_of_its_own(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/Users/a student"))
    deep = Path("/Users/a student/OneDrive - A University/Documents/Courses/lecture")
    names = [(".venv", deep), (".venv-site", deep), (".venv", deep / "another")]
    folders = {folder_for(name, checkout, is_windows=True) for name, checkout in names}
    assert len(folders) == 3 and max(len(str(folder)) for folder in folders) + 186 <= 259
    assert folder_for(".venv", deep, is_windows=False) == deep / ".venv"
    assert folder_for(".venv", Path("/lecture"), is_windows=True) == Path("/lecture/.venv")
