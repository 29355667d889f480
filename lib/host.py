"""What a page needs when it runs alone, as on Colab: the packages that we import, and our data.

It is imported before those packages are there, so it uses only what every kernel has.
"""

import importlib
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from lib import machine

DISTRIBUTION = "resource-accounting-lecture"


class HostError(RuntimeError):
    """The page cannot run in this kernel. A notebook shows the message, with no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def course_folder() -> Path:
    """The folder that has `notebooks/` and `data/`, in an installed wheel or in a checkout."""
    package = Path(__file__).parent
    in_a_wheel = package / "_course"
    return in_a_wheel if in_a_wheel.is_dir() else package.parent


def data_file(name: str) -> str:
    """The path of the course's data file `name`, such as "moby_dick.txt"."""
    return str(course_folder() / "data" / name)


def install_what_is_missing() -> None:
    """Install the packages that the course needs and this kernel lacks.

    A torch that is already there is never replaced, because a host's own build is the one that
    matches its GPU's driver. One that is too old stops the page instead.
    """
    missing = []
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        installed = _installed_version(requirement.name)
        if installed and requirement.name == "torch":
            _require_recent_torch(installed, requirement)
        elif not installed or not requirement.specifier.contains(installed, prereleases=True):
            missing.append(str(requirement))
    if not missing:
        return
    options = () if _installed_version("torch") else _options_for_torch()
    command = [sys.executable, "-m", "pip", "install", *options, *missing]
    pip = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if pip.returncode:
        raise HostError(f"pip could not install {', '.join(missing)}:\n{pip.stderr}")
    importlib.invalidate_caches()


def _options_for_torch() -> tuple[str, ...]:
    """Choose torch's build for a machine that has none, and say that it will take a while."""
    if why := machine.Machine.this_one().why_torch_cannot_run():
        raise HostError(why)
    choice = machine.choose_torch_for(sys.executable)
    print(f"Installing PyTorch, which takes a few minutes. {choice.explanation}", flush=True)
    return choice.pip_options


def _installed_version(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def _require_recent_torch(installed: Version, requirement: Requirement) -> None:
    oldest = next(bound.version for bound in requirement.specifier if bound.operator == ">=")
    if installed.release < Version(oldest).release:
        raise HostError(
            f"The course needs torch {oldest} or newer, and this kernel has {installed.public}, "
            "which we have left alone: open the page on Colab, or upgrade torch yourself."
        )
