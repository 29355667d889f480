"""A loader that was written for Linux, on a system that cannot fork."""

import multiprocessing
import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


@pytest.fixture(autouse=True)
def cannot_fork(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])


class Shards(IterableDataset):
    """Like many real ones, it works only in a worker that has been set up."""

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.opened[worker.id :: worker.num_workers])


@pytest.mark.parametrize("persistent", [False, True])
def test_this_process_gives_every_item_in_each_epoch(card, persistent):
    def open_the_shards(_):  # which cannot be pickled
        get_worker_info().dataset.opened = [(os.getpid(), n) for n in range(6)]

    settings = dict(num_workers=2, timeout=5, pin_memory=True, persistent_workers=persistent)
    loader = DataLoader(Shards(), batch_size=3, worker_init_fn=open_the_shards, **settings)
    for _ in range(2):
        pids, items = map(torch.cat, zip(*loader, strict=True))
        assert set(pids.tolist()) == {os.getpid()} and items.tolist() == [*range(6)]
    assert loader.num_workers == 2 and get_worker_info() is None


def test_a_dataset_that_uses_itself_up_is_whole_in_the_next_epoch(card):
    class Files(IterableDataset):
        def __iter__(self):
            while self.unread:
                yield self.unread.pop()

    files = Files()
    files.unread = [1, 2, 3]
    loader = DataLoader(files, batch_size=None, num_workers=1)
    assert [*loader] == [*loader] == [3, 2, 1] and files.unread == [1, 2, 3]
