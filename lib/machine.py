"""Whether PyTorch runs on this machine, and which build to install. Standard library only."""

import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from urllib.parse import unquote

PYTORCH_INDEX = "https://download.pytorch.org/whl"
_NEWEST_PYTHON = (3, 15)  # that the pinned packages have wheels for
_DARWIN_OF_MACOS_14 = 23
_OLDEST_GLIBC = (2, 28)
_PIPS_OWN_SOURCES = re.compile(r"(?m)^\S*\.(index-url|extra-index-url|find-links|no-index)=")
_COLAB = "use the course on Colab instead"


@dataclass(frozen=True)
class Machine:
    wheel_platform: str  # such as linux-x86_64, win-amd64 or macosx-11.0-arm64
    processor: str  # as this Python sees it, which under Rosetta is Intel's
    kernel_version: str
    glibc: str  # "" on a system that has none
    python: tuple[int, int]

    @classmethod
    def this_one(cls) -> "Machine":
        return cls(
            wheel_platform=sysconfig.get_platform(),
            processor=platform.machine(),
            kernel_version=platform.release(),
            glibc=platform.libc_ver()[1],
            python=sys.version_info[:2],
        )

    def why_torch_cannot_run(self) -> str | None:
        """One sentence with the cause, for a machine on which pip would find no wheel of torch."""
        if self.wheel_platform.startswith("macosx"):
            if self.processor != "arm64":
                return (
                    f"PyTorch has no build for an Intel Mac, so {_COLAB}, or on Apple silicon "
                    "run this with an arm64 Python."
                )
            if _numbers(self.kernel_version)[0] < _DARWIN_OF_MACOS_14:
                return f"PyTorch needs macOS 14 or newer, so update macOS or {_COLAB}."
        if self.wheel_platform == "win-arm64":
            return f"PyTorch has no build on PyPI for Windows on Arm, so {_COLAB}."
        if self.wheel_platform == "win32":
            return f"PyTorch has no 32-bit build, so install a 64-bit Python or {_COLAB}."
        if self.wheel_platform.startswith("linux") and _numbers(self.glibc) < _OLDEST_GLIBC:
            return f"PyTorch needs a Linux with glibc 2.28 or newer, so {_COLAB}."
        if self.python > _NEWEST_PYTHON:
            return (
                f"No PyTorch that we have tested has a build for Python 3.{self.python[1]}, so "
                f"run this with Python 3.11 to 3.{_NEWEST_PYTHON[1]}, or {_COLAB}."
            )
        return None


@dataclass(frozen=True)
class Gpu:
    driver: int
    compute_capability: float


@dataclass(frozen=True)
class Choice:
    explanation: str
    pip_options: tuple[str, ...] = ()


def choose_torch_for(python: str, version: str = "") -> Choice:
    """Choose a build of torch for this machine, which the pip of `python` is to install."""
    ask = [python, "-m", "pip", "config", "list"]
    pip_settings = subprocess.run(ask, capture_output=True, text=True, errors="replace").stdout
    return choose_torch(version, Machine.this_one(), _nvidia_gpu(), pip_settings)


def _nvidia_gpu() -> Gpu | None:
    """The first GPU, if there is a driver that works."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    query = ["--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    answer = subprocess.run([program, *query], capture_output=True, text=True, errors="replace")
    found = re.match(r"(\d+)[\d.]*, (\d+\.\d+)", answer.stdout)
    return Gpu(driver=int(found[1]), compute_capability=float(found[2])) if found else None


def choose_torch(
    version: str, machine: Machine, gpu: Gpu | None, pip_settings: str, index: str = PYTORCH_INDEX
) -> Choice:
    """Choose a build of torch `version`, or of any. `pip_settings` is from `pip config list`.

    PyPI's build has 4 GB of CUDA's libraries on Linux, and no CUDA on Windows. PyTorch's own index
    has the other builds. pip gets only its page for torch, so nothing else comes from there.
    """
    if _PIPS_OWN_SOURCES.search(pip_settings):
        return Choice("pip has its own index or links, so torch comes from there.")
    if machine.wheel_platform.startswith("linux") and not gpu:
        builds = ["cpu"]
        reason = "There is no NVIDIA driver"
    elif machine.wheel_platform.startswith("win") and gpu:
        builds = _cuda_builds(gpu)
        reason = f"NVIDIA's driver {gpu.driver} is installed"
    else:
        return Choice("PyPI's build of torch suits this machine.")
    for build in builds:
        page = f"{index}/{build}/torch/"
        if _lists_a_wheel(page, version, build, machine):
            explanation = f"{reason}, so torch's {build} build comes from {index}."
            return Choice(explanation, ("--find-links", page))
    drawback = "has no CUDA" if gpu else "is 4 GB larger"
    return Choice(
        f"{index} does not answer, or has no {builds[0]} build of torch for this machine. "
        f"So we use PyPI's build, which {drawback}."
    )


def _cuda_builds(gpu: Gpu) -> list[str]:
    """Those that can run on it, the best first."""
    if gpu.driver >= 580 and gpu.compute_capability >= 7.5:  # what CUDA 13 needs
        return ["cu130", "cu132"]
    return ["cu128"] if gpu.compute_capability >= 10 else ["cu126"]  # 12.6 has no Blackwell


def _lists_a_wheel(page: str, version: str, build: str, machine: Machine) -> bool:
    try:
        with urllib.request.urlopen(page, timeout=20) as response:
            listing = unquote(response.read().decode())
    except (OSError, HTTPException):
        return False
    python = "cp{}{}".format(*machine.python)
    processor = machine.wheel_platform.partition("-")[2]
    name = rf"torch-{re.escape(version)}[\d.]*\+{build}"
    return bool(re.search(rf"{name}-{python}-\w+-[\w.]*{processor}\.whl", listing))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
