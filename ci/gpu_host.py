"""`python ci/run.py gpu` and `wheels`: prove the lecture on a GPU host. Standard library only."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from ci.venvs import ROOT, Venv, pins

# What the notebooks, the GPU tests and the benchmarks import, apart from what comes with torch.
_PACKAGES = """beartype cloudpickle einops hypothesis ipywidgets jaxtyping matplotlib nbclient
    nbformat nbval psutil pytest tqdm""".split()
_OLDEST_TORCH = (2, 10)


def _pinned(*names: str) -> list[str]:
    return [pin for pin in pins() if pin.partition("==")[0] in names]


def _has_usable_torch() -> bool:
    try:
        major, minor = re.findall(r"\d+", metadata.version("torch"))[:2]
    except metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= _OLDEST_TORCH


def _why_no_gpu(has_torch: bool) -> str | None:
    if has_torch:
        ask = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
        why = f"torch {metadata.version('torch')} finds no CUDA device"
    else:
        ask, why = ["nvidia-smi", "--list-gpus"], "nvidia-smi is missing, or lists none"
    found = shutil.which(ask[0]) and not subprocess.run(ask, capture_output=True).returncode
    return None if found else why


def without_forced_tf32() -> None:
    """NVIDIA's containers switch TF32 on for every float32 matmul, so exact checks fail."""
    for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):
        os.environ.pop(name, None)


def gpu(arguments: list[str]) -> None:
    """Run the notebooks and the GPU tests with LECTURE_DEVICE=cuda, and then the benchmarks."""
    parser = argparse.ArgumentParser(prog="python ci/run.py gpu", description=gpu.__doc__)
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="install from here, offline")
    parser.add_argument("--rehearse", action="store_true", help="do it all on the CPU instead")
    options = parser.parse_args(arguments)
    if options.wheels and not options.wheels.is_dir():
        sys.exit(f"{options.wheels} is not a folder. Fill one with: python ci/run.py wheels DIR")
    has_torch = _has_usable_torch()
    if not options.rehearse and (why := _why_no_gpu(has_torch)):
        sys.exit(f"No GPU: {why}. To try this command on the CPU, add --rehearse.")

    offline = ["--no-index", f"--find-links={options.wheels.resolve()}"] if options.wheels else []
    packages = _pinned(*_PACKAGES, *([] if has_torch else ["torch", "numpy"]))
    host_folders = [each for each in sys.path if each.endswith("-packages")] if has_torch else []
    environment = Venv(".venv-gpu")
    environment.install([*offline, *packages], also_import_from=[str(ROOT), *host_folders])

    os.environ["LECTURE_DEVICE"] = "cpu" if options.rehearse else "cuda"
    without_forced_tf32()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a container brings plugins of its own
    nbval = ["-p", "nbval.plugin", "-W", "ignore::pytest.PytestAssertRewriteWarning", "--nbval"]
    environment.run("pytest", *nbval, "notebooks", "ci/tests/gpu")
    print("\nRows for docs/measurements.md:\n", flush=True)
    environment.run("ci.benchmarks.device")
    environment.run("ci.benchmarks.clock.live")
    environment.run("ci.benchmarks.notebooks")


def wheels(arguments: list[str]) -> None:
    """Download what `gpu --wheels DIR` needs on a host that has torch."""
    parser = argparse.ArgumentParser(
        prog="python ci/run.py wheels",
        description=wheels.__doc__,
        epilog="Other arguments go to pip download, such as --python-version 3.12.",
    )
    parser.add_argument("folder", metavar="DIR")
    options, for_pip = parser.parse_known_args(arguments)
    download = ["download", "--only-binary=:all:", f"--dest={options.folder}", *for_pip]
    sys.exit(subprocess.call([sys.executable, "-m", "pip", *download, *_pinned(*_PACKAGES)]))
