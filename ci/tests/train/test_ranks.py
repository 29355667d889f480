"""`on_ranks` and `count_traffic`, on real processes."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from ci.tests.helpers.small_runs import posix_only
from lib.measure import count_traffic
from lib.train.ranks import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert multiprocessing.active_children() == [] and list(tmp_path.iterdir()) == []


def test_three_ranks_send_what_a_ring_would_and_only_over_loopback():
    def program(elements):
        whole, seen = torch.ones(elements), {}
        for name, collective in {
            "all-reduce": lambda: dist.all_reduce(whole),
            "all-gather": lambda: dist.all_gather(list(whole.chunk(3)), torch.ones(elements // 3)),
        }.items():
            with count_traffic() as seen[name]:
                collective()
                dist.barrier()
        result = dist.get_rank(), seen, {c.laddr.ip for c in psutil.Process().net_connections()}
        dist.barrier()
        dist.destroy_process_group()  # as the tutorials do
        return result

    for number, (rank, seen, addresses) in enumerate(on_ranks(program, 300_000, ranks=3)):
        assert rank == number and addresses == {"127.0.0.1"}
        for name, sent in {"all-reduce": 1_600_000, "all-gather": 800_000}.items():
            assert seen[name].tensor_bytes == {name: 1_200_000} and seen[name].sent_bytes == sent
            if sys.platform == "linux":
                assert seen[name].written_bytes == pytest.approx(sent, rel=0.01)


def test_an_error_in_one_rank_comes_back_with_its_message():
    def program():
        if dist.get_rank() == 1:
            raise ValueError("rank 1 fell over")
        dist.barrier()

    with pytest.raises(RuntimeError, match="(?s)Rank 1 failed.*ValueError: rank 1 fell over"):
        on_ranks(program)


@posix_only
def test_an_interrupt_stops_ranks_that_ignore_it():
    def program():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        on_ranks(program)
    signal.signal(signal.SIGINT, before)


def test_no_ranks_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        on_ranks(print, ranks=0)
