"""Where the lecture's memory lessons run: on the reader's GPU, or else on a simulated one."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from drygpu import simulated_card
from lib._marks import here
from lib.measure._device import get_device


@contextmanager
def cuda_or_simulated(needs_bytes: float = 2e9) -> Iterator[str]:
    """Run the block on your CUDA GPU if it has `needs_bytes` free, and else on a simulated H100.

    It gives the word for a figure from there, "measured" or "simulated", marked as by `here`.
    cuBLAS has its workspaces by then, so that the block's first matmul does not add them.

    >>> with cuda_or_simulated() as how:
    ...     print(torch.zeros(3, device="cuda").device)
    cuda:0
    """
    card, how = _choose(needs_bytes)
    with card:
        _start_cublas()
        torch.cuda.empty_cache()
        yield here(how)


def _choose(needs_bytes: float) -> tuple[AbstractContextManager[object], str]:
    if get_device().type == "cuda":
        gc.collect()  # or an earlier cell's tensors could be freed in the middle of the block
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] >= needs_bytes:
            return nullcontext(), "measured"
    return simulated_card(), "simulated"


def _start_cublas() -> None:
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.addmm(x[0], x @ x, x).sum().backward()
