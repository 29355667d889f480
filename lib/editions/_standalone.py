"""Make a page work alone in an empty folder, as it must on Colab."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from drygpu import __version__
from lib.host import DISTRIBUTION

_WHEEL_NAME = f"{DISTRIBUTION.replace('-', '_')}-{__version__}-"
_ARCHIVES = (".whl", ".zip", ".tar.gz")
_LINK_TO_A_PAGE = re.compile(r"\[([^\]]*)\]\(\w+\.ipynb(#[^)]*)?\)")
_DATA_FILE = re.compile(r"""(["'])\.\./data/([^"'{}]+)\1""")

_INSTALL = """\
#@title {title}
import importlib
import subprocess
import sys
from importlib import metadata

from packaging.version import Version

package_source = {source!r}
installed = metadata.distributions(name="{distribution}")
if not any(Version(package.version) >= Version("{version}") for package in installed):
{look_for_the_wheel}\
    # Without its dependencies, so that pip leaves this machine's torch alone.
    command = [sys.executable, "-m", "pip", "install", "--no-deps", package_source]
    pip = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if pip.returncode:
        raise RuntimeError(f"pip could not install the course:\\n{{pip.stderr}}")
    importlib.invalidate_caches()

from lib.host import data_file, install_what_is_missing

install_what_is_missing()"""

_LOOK_FOR_THE_WHEEL = """\
    from pathlib import Path

    if not Path(package_source).exists():
        raise FileNotFoundError(
            f"Put {package_source}, which came with this page, in {Path.cwd()} and run this "
            "cell again. On Colab, open Files (the folder icon on the left) and drag it there."
        )
"""


@dataclass(frozen=True)
class Source:
    """Where a page gets the package from."""

    requirement: str  # what pip is given: a URL, or the name of a wheel beside the page
    wheel: Path | None = None  # the teacher's copy of that wheel


def source_from(text: str) -> Source:
    """Understand the argument of --install-from, or raise ValueError."""
    if "://" not in text:
        wheel = Path(text).expanduser()
        if wheel.suffix != ".whl" or not wheel.is_file():
            raise ValueError(
                f"{text} is neither a URL nor a wheel on this computer. "
                "To make a wheel, run: pip wheel --no-deps ."
            )
        _require_fit_to_hand_out(wheel)
        return Source(wheel.name, wheel)
    url = urlsplit(text)
    if url.password or (url.username and "http" in url.scheme):
        raise ValueError("the URL has a user name or a password, which every student would see")
    if url.scheme.startswith("git+") or url.path.endswith(_ARCHIVES):
        return Source(text)
    if url.path.partition("@")[0].endswith(".git"):
        return Source(f"git+{text}")
    raise ValueError(
        f"{text} does not name a wheel or an archive. For a repository, write git+{text}"
    )


def _require_fit_to_hand_out(wheel: Path) -> None:
    if not (wheel.name.startswith(_WHEEL_NAME) and zipfile.is_zipfile(wheel)):
        raise ValueError(
            f"these pages need {_WHEEL_NAME}*.whl, and {wheel.name} is not that. "
            "To make it, run: pip wheel --no-deps ."
        )
    with zipfile.ZipFile(wheel) as files:
        for name in files.namelist():
            if name.endswith(".ipynb") and b'"hidden_cases"' in files.read(name):
                raise ValueError(
                    f"{wheel.name} has the hidden cases of {Path(name).name}, which students could "
                    "read. Build it from a clone without your own exercises: pages need none of "
                    "them from the package"
                )


def remove_links_to_pages(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK_TO_A_PAGE.sub(r"\1", cell.source)


def take_data_from_the_package(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        cell.source = _DATA_FILE.sub(r'data_file("\2")', cell.source)


def add_install_cell(notebook: NotebookNode, source: Source) -> None:
    """Start the page with a cell that installs the package. It prints nothing unless it fails."""
    title = "Run this cell first. It installs the course, if that is missing"
    if source.wheel:
        title = "Put the course's .whl file beside this page, and run this cell first"
    code = _INSTALL.format(
        title=title,
        source=source.requirement,
        distribution=DISTRIBUTION,
        version=__version__,
        look_for_the_wheel=_LOOK_FOR_THE_WHEEL if source.wheel else "",
    )
    cell = new_code_cell(code, id="install")
    cell.metadata.update(
        cellView="form",
        jupyter={"source_hidden": True},
        tags=["hide-input"],
        slideshow={"slide_type": "skip"},
    )
    if any(other.get("execution_count") for other in notebook.cells):
        cell.execution_count = 0  # nbval takes a cell with no count for one that nobody has run
    notebook.cells.insert(0, cell)
