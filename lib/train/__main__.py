"""`python -m lib.train`, or under torchrun `-m lib.train`. The loop itself is in `_run`."""

import sys

import lib.train._signals  # noqa: F401  (before torch, to note our parent process)

# isort: split
import torch

from lib.measure import DeviceError
from lib.train import _parallel as parallel
from lib.train._options import parse
from lib.train._run import train


def main(arguments: list[str] | None = None) -> None:
    """Train as the command-line `arguments` say. An error that the user can fix is one line."""
    try:
        train(parse(arguments))
    except (ValueError, OSError, DeviceError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not (on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        full = "GPU" if on_gpu else "machine"
        sys.exit(f"error: the {full} is out of memory. Raise --accumulate, or use a smaller model")
    except KeyboardInterrupt:  # before the first step or after the last: there is nothing to save
        sys.exit(130)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with parallel.torchrun():
        main()
