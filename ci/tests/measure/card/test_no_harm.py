"""A simulated run harms nothing real: not torch, nor the reader's objects, nor their files."""

import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, save

from ci.tests.helpers import training_steps as steps
from ci.tests.helpers.processes import DEADLINE_SECONDS
from lib.measure import TraceError, simulated_card


def how_torch_behaves():
    x = torch.ones(4, 4)
    with torch.autocast("cpu"):
        dtypes = (x @ x).exp().dtype, nn.functional.cross_entropy(x @ x, x).dtype
    return torch.cuda.is_available(), dtypes, nn.functional.dropout(x, 1.0).sum().item()


def functions():
    return [dict(vars(each)) for each in (torch, torch.cuda, torch.cuda.Event, nn.Module, os)]


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_outside_the_block_and_in_other_threads_torch_is_as_it_was(error):
    with simulated_card():  # which imports what it needs
        pass
    before = how_torch_behaves(), functions(), dict(os.environ)
    with suppress(ZeroDivisionError, KeyboardInterrupt), simulated_card(), torch.autocast("cuda"):
        with ThreadPoolExecutor() as threads:
            assert threads.submit(how_torch_behaves).result(DEADLINE_SECONDS) == before[0]
        if error:
            raise error
    assert (how_torch_behaves(), functions(), dict(os.environ)) == before


def test_a_card_is_entered_again_and_its_tensors_work_nowhere_else():
    with simulated_card() as card:
        model, x = nn.Linear(32, 32, bias=False).cuda(), torch.ones(32, 32, device="cuda")
    for use in (lambda: x + 1, x.clone, x.tolist, x.numpy, lambda: model(torch.ones(32))):
        with pytest.raises(TraceError, match="only inside `with card:`"):
            use()
    with simulated_card(), pytest.raises(TraceError, match="another simulated card"):
        x + 1
    with card:
        assert torch.cuda.memory_allocated() == 2 * 4096 and model(x).is_cuda
        with pytest.raises(TraceError, match="in use already"), card:
            pass


def test_a_trained_model_and_its_optimizer_come_back_from_the_card():
    def step(device):
        model(torch.ones(2, 4, device=device)).square().sum().backward()
        optimizer.step()

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 4)).sum().backward()
    before = pickle.dumps((model.state_dict(), model[0].weight.grad))
    with simulated_card() as card:
        model.to("cuda").append(nn.Linear(4, 4).cuda())
        step("cuda")
    torch.testing.assert_close((model.state_dict(), model[0].weight.grad), pickle.loads(before))
    assert len(model) == 2 and not optimizer.state
    step("cpu")
    with card:
        step("cuda")
        assert len(model) == 3 and optimizer.state[model[0].weight]["exp_avg"].is_cuda
    assert model[0].weight.isfinite().all()


def test_an_optimizer_that_has_stepped_keeps_its_count():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward(), optimizer.step()
    with simulated_card():
        model.cuda(), optimizer.load_state_dict(optimizer.state_dict()), optimizer.step()
    assert optimizer.state[model.weight]["step"] == 1


def test_the_card_cannot_overwrite_an_older_tensor():
    real = nn.Linear(4, 4)
    with simulated_card(), pytest.raises(RuntimeError, match="into an older tensor"):
        real.load_state_dict(nn.Linear(4, 4).cuda().state_dict())
    assert real.weight.isfinite().all()


def through_a_file(dump):
    def save_it(state, path):
        with open(path, "wb") as file:
            dump(state, file)

    return save_it


def through_memory(state, path):
    torch.save(state, buffer := BytesIO())
    path.write_bytes(buffer.getvalue())


def by_renaming(state, path):
    torch.save(state, partial := path.with_suffix(".partial"))
    os.replace(partial, path)


def with_a_backup(state, path):
    if path.exists():
        path.rename(path.with_suffix(".old"))
    torch.save(state, path)


def keeping_the_best(state, path):
    torch.save(state, last := path.with_suffix(".last"))
    shutil.copyfile(last, path)


def after_clearing_the_folder(state, path):
    shutil.rmtree(path.parent)
    path.parent.mkdir(exist_ok=True)
    torch.save(state, path)


SAVES = [
    lambda state, path: torch.save(state, path),
    lambda state, path: save(obj=state, f=str(path)),  # imported by name, before any card existed
    lambda state, path: torch.save({name: x.cpu() * 2 for name, x in state.items()}, path),
    lambda state, path: safetensors.torch.save_file(state, path),
    lambda state, path: path.write_bytes(safetensors.torch.save(state)),
    lambda state, path: dcp.save(state, checkpoint_id=path.parent),
    through_a_file(lambda state, file: torch.save(state, file)),
    through_a_file(pickle.dump),
    lambda _, path: torch.jit.script(nn.Linear(4, 4).cuda()).save(path),
    lambda _, path: torch.jit.save(
        torch.jit.trace(nn.Linear(4, 4).cuda(), torch.ones(4).cuda()), path
    ),
    through_memory,
    by_renaming,
    with_a_backup,
    keeping_the_best,
    after_clearing_the_folder,
]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("save_it", SAVES)
def test_nothing_from_the_card_is_saved(tmp_path, save_it, exists):
    for name in ["model.pt", "__0_0.distcp"][: 2 * exists]:
        (tmp_path / name).write_bytes(b"real work")
    before = files_in(tmp_path)
    with simulated_card() as card:
        save_it(nn.Linear(4, 4).cuda().state_dict(), tmp_path / "model.pt")
    assert files_in(tmp_path) == before and "Nothing was saved" in str(card.report())


def test_a_save_that_we_cannot_skip_is_refused(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"real work")
    save_it = through_a_file(torch.save)  # which keeps the function where we cannot replace it
    with simulated_card(), pytest.raises(TraceError, match="Nothing was saved"):
        save_it(torch.ones(4, device="cuda"), path)
    assert path.read_bytes() == b"real work"


@pytest.mark.parametrize(
    "save_it",
    [
        lambda x, path: np.save(path, x.cpu().numpy()),
        lambda x, path: np.savetxt(path, x.cpu().numpy()),
        lambda x, path: safetensors.numpy.save_file({"x": x.cpu().numpy()}, path),
        lambda x, path: path.write_bytes(pickle.dumps(x.tolist())),
    ],
)
def test_placeholders_do_not_replace_real_results(tmp_path, save_it):
    (path := tmp_path / "results.npy").write_bytes(b"real work")
    with simulated_card():
        save_it(torch.ones(4, device="cuda"), path)
    assert path.read_bytes() == b"real work"


@pytest.mark.slow
def test_save_pretrained_leaves_an_earlier_model_whole(tmp_path):
    def model(layers):
        return steps.hugging_face("gpt2", n_layer=layers, n_embd=32, n_head=4)[0]()

    model(layers=1).save_pretrained(tmp_path)
    before = files_in(tmp_path)
    with simulated_card():
        model(layers=2).cuda().save_pretrained(tmp_path, max_shard_size="1MB")
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_accelerate_forgets_the_card():
    from accelerate import Accelerator, PartialState

    with simulated_card():
        assert Accelerator().device.type == "cuda"
    assert not PartialState._shared_state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save_it", [SAVES[0], SAVES[3], SAVES[5]])
def test_nor_is_it_saved_after_the_block(tmp_path, save_it):
    for name in ("model.pt", "__0_0.distcp"):
        (tmp_path / name).write_bytes(b"real work")
    before = files_in(tmp_path)
    with simulated_card():
        state = {"weight": torch.ones(4, device="cuda")}
    with pytest.raises(RuntimeError):
        save_it(state, tmp_path / "model.pt")
    assert files_in(tmp_path) == before


def test_a_scripts_other_effects_are_real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("log.txt", "cache.pickle"):
        Path(name).write_text("old")
    with simulated_card():
        torch.ones(4, device="cuda")
        Path("log.txt").write_text("new")
        Path("cache.pickle").write_bytes(b"new")
        torch.save(torch.arange(3), "tokens.pt")
        assert torch.load("tokens.pt", map_location="cuda").is_cuda
    assert Path("log.txt").read_text() == Path("cache.pickle").read_text() == "new"
    assert torch.load("tokens.pt").tolist() == [0, 1, 2]


@pytest.mark.parametrize("mode", ["w", "a", "r+"])
def test_an_older_checkpoint_outlives_a_script_that_writes_to_it_and_rotates_it(tmp_path, mode):
    (old := tmp_path / "checkpoint-1").mkdir()
    for name in ("README.md", "notes.txt", "model.safetensors"):
        (old / name).write_text("real work")
    with simulated_card():
        weights = torch.ones(4, device="cuda")
        time.sleep(0.02)  # a file's date comes from a coarser clock
        for name in ("README.md", "notes.txt"):
            with open(old / name, mode) as file:
                file.write("real work")
        for folder in (old, tmp_path / "checkpoint-2"):
            folder.mkdir(exist_ok=True)
            torch.save(weights, folder / "optimizer.pt")
        old.rename(tmp_path / "best")
        shutil.rmtree(old)
    assert list(tmp_path.iterdir()) == [old]
    assert set(files_in(old)) == {"README.md", "notes.txt", "model.safetensors"}
