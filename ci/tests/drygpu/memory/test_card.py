"""torch.cuda's statistics, running out of memory, and snapshots."""

import pickle
import re
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ci.tests.helpers.pretrained import write_llama
from ci.tests.helpers.processes import python
from lib.measure import reserved_bytes, simulated_card

MIB, GIB = 2**20, 2**30


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def test_the_statistics_follow_the_code(card):
    free, total = torch.cuda.mem_get_info()
    small, large = empty(1), empty(11 * MIB)
    assert torch.cuda.memory_allocated() == 512 + 12 * MIB  # a remainder of 1 MiB is not split off
    assert torch.cuda.mem_get_info() == (free - 14 * MIB, total)
    del large
    stats = torch.cuda.memory_stats()
    assert (stats["allocated_bytes.all.current"], stats["reserved_bytes.all.current"]) == (
        512,
        14 * MIB,
    )
    assert (stats["requested_bytes.all.peak"], stats["allocation.large_pool.freed"]) == (
        11 * MIB + 1,
        1,
    )
    assert stats["inactive_split_bytes.all.current"] == 2 * MIB - 512
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (2 * MIB, 14 * MIB)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 512 * small.numel()
    assert re.search(r"GPU reserved memory +\| +2048 KiB", torch.cuda.memory_summary())


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, MIB, 3 * MIB, 13 * MIB]))))
def test_the_card_reserves_what_a_replay_does(requests):
    with simulated_card():
        alive = {}
        for name, nbytes in requests:
            alive[name] = empty(nbytes)
        assert torch.cuda.memory_reserved() == reserved_bytes(requests)
        alive.clear()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == torch.cuda.memory_allocated() == 0


@pytest.mark.parametrize(("name", "workspace"), [("H100", 32 * MIB), ("A100", 8_519_680)])
def test_cublas_keeps_a_workspace_for_each_pass(name, workspace):
    with simulated_card(name):
        x = torch.ones(32, 32, device="cuda", requires_grad=True)
        (x @ x).sum()
        assert torch.cuda.memory_allocated() == 4096 + workspace
        (x @ x).sum().backward()
        assert torch.cuda.memory_allocated() == 2 * 4096 + 2 * workspace


def test_a_full_card_frees_its_cache_tries_again_and_then_raises():
    with simulated_card("T4"):
        empty(8 * GIB)
        kept = empty(9 * GIB)
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
        with pytest.raises(torch.OutOfMemoryError) as raised:
            kept + 1
        assert str(raised.value).startswith(
            "CUDA out of memory. Tried to allocate 9.00 GiB. GPU 0 has a total capacity of "
            "14.56 GiB of which 5.38 GiB is free."
        )
        assert "9.00 GiB is allocated by PyTorch, and 0 bytes is reserved" in str(raised.value)
        assert str(raised.traceback[0].statement).strip() == "kept + 1"
        del kept, raised
        assert empty(13 * GIB).is_cuda and torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.parametrize("expandable", [False, True])
def test_expandable_segments_cure_fragmentation(monkeypatch, expandable):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    with simulated_card("T4"):
        empty(12 * GIB)
        kept = [empty(100 * MIB)]  # which pins that whole segment
        try:
            kept.append(empty(13 * GIB))
        except torch.OutOfMemoryError:
            kept.append(None)
        assert (kept[1] is not None) == expandable


@pytest.mark.slow
def test_pytorchs_viewer_opens_a_snapshot(tmp_path):
    def make_a_large_tensor():
        return empty(30 * MIB)

    with simulated_card():
        torch.cuda.memory._record_memory_history(max_entries=1000)
        kept = make_a_large_tensor(), empty(1)
        empty(5 * MIB)
        torch.cuda.memory._dump_snapshot(path := tmp_path / "snapshot.pickle")
        reserved = torch.cuda.memory_reserved()
    snapshot = pickle.loads(path.read_bytes())
    assert sum(each["total_size"] for each in snapshot["segments"]) == reserved
    made = [each for each in snapshot["device_traces"][0] if each["action"] == "alloc"]
    assert [each["size"] for each in made] == [kept[0].nbytes, 1, 5 * MIB]
    assert [frame["name"] for frame in made[0]["frames"][:2]] == ["empty", "make_a_large_tensor"]
    run = python("-m", "torch.cuda._memory_viz", "trace_plot", path, "-o", tmp_path / "plot.html")
    assert run.returncode == 0 and (tmp_path / "plot.html").stat().st_size, run.stderr
    assert "total_allocated: 30.0MiB" in torch.cuda._memory_viz.segsum(snapshot)


SEVEN_BILLION = """
import sys, psutil, torch, transformers
from lib.measure import simulated_card

Model = transformers.LlamaForCausalLM
with simulated_card():
    for make in (
        lambda: Model(transformers.LlamaConfig()),
        lambda: Model.from_pretrained(sys.argv[1], dtype=torch.float32),
        lambda: Model.from_pretrained(sys.argv[1], dtype=torch.float32, device_map="auto"),
    ):
        model = make()
        resident = psutil.Process().memory_info().rss
        model.to("cuda")
        print(resident < 2e9, round(torch.cuda.memory_allocated() / 1e9))
        del model
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(__import__("os"), "fork"), reason="needs sparse files")
def test_a_7b_model_takes_none_of_the_hosts_memory(tmp_path):
    run = python("-c", SEVEN_BILLION, write_llama(tmp_path))
    assert run.stdout.split() == ["True", "27"] * 3, run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_checkpoint_may_be_larger_than_the_hosts_memory(tmp_path):
    from transformers import AutoModelForCausalLM

    vocab = (psutil.virtual_memory().total + psutil.swap_memory().total) // 8192
    write_llama(tmp_path, num_hidden_layers=1, vocab_size=vocab)  # twice what the host has
    with simulated_card():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.lm_head.weight.shape == (vocab, 4096)
