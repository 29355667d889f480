import copy
import errno
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import lr_scheduler as schedules

from ci.tests.helpers.small_runs import posix_only
from lib.models import Cruncher
from lib.models.optim import SGD, AdamW
from lib.train import checkpoint
from lib.train.checkpoint import CheckpointError
from lib.train.ranks import on_ranks


def start(make_optimizer=AdamW, width=4, depth=2):
    model = Cruncher(width, depth)
    return model, make_optimizer(model.parameters(), lr=0.01)


def train(model, optimizer, generator, steps):
    for _ in range(steps):
        noise = torch.rand(()) + random.gauss(0, 1) + np.random.randn()
        (model(torch.randn(3, 4, generator=generator)) - noise).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.fixture
def path(tmp_path):
    run = start()
    train(*run, None, steps=2)
    checkpoint.save(tmp_path / "run.pt", *run, np.int64(2))
    return tmp_path / "run.pt"


def assert_refused(path, message, run=None, **options):
    model, optimizer = run or start()
    weights, content = copy.deepcopy(model.state_dict()), path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(path, model, optimizer, **options)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not optimizer.state and path.read_bytes() == content


@pytest.mark.parametrize("make_optimizer", [AdamW, torch.optim.AdamW])
def test_resumes_bit_for_bit_with_every_generator(tmp_path, make_optimizer):
    first, data = start(make_optimizer), torch.Generator().manual_seed(1)
    train(*first, data, steps=3)
    checkpoint.save(tmp_path / "run.pt", *first, 3, generators={"data": data})
    unbroken = train(*first, data, steps=4)
    second, data = start(make_optimizer), torch.Generator()
    assert checkpoint.load(tmp_path / "run.pt", *second, generators={"data": data}) == 3
    torch.testing.assert_close(train(*second, data, steps=4), unbroken, rtol=0, atol=0)


def test_a_scaler_keeps_its_scale_and_may_move_to_a_device_without_one(path):
    def scale_after(saved, loaded):
        checkpoint.save(path, *start(), 1, extras={"scaler": saved})
        checkpoint.load(path, *start(), extras={"scaler": loaded})
        return loaded.get_scale()

    assert scale_after(GradScaler("cpu", 8.0), GradScaler("cpu")) == 8
    assert scale_after(GradScaler("cpu", 8.0), GradScaler("cpu", enabled=False)) == 1
    assert scale_after(GradScaler("cpu", enabled=False), GradScaler("cpu", 4.0)) == 4
    assert_refused(path, "no state for schedule", extras={"schedule": None})


def test_a_saved_schedule_or_generator_is_left_out_only_on_purpose(path):
    model, optimizer = start()
    saved = dict(
        generators={"data": torch.Generator()}, extras={"lr": schedules.StepLR(optimizer, 2)}
    )
    checkpoint.save(path, model, optimizer, 1, **saved)
    assert_refused(path, "also holds lr", generators=saved["generators"])
    assert_refused(path, "also holds data", extras=saved["extras"])
    assert checkpoint.load(path, *start(), generators={"data": None}, extras={"lr": None}) == 1


def test_a_truncated_file(path):
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path, "truncated")


def test_a_flipped_byte_in_a_weight(path):
    weight = torch.load(path, weights_only=True)["model"]["head.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    assert_refused(path, "checksum")


def test_a_flipped_bit_in_the_zip_directory(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(b"archive/data/0") - 8] ^= 0x10  # the entry's attributes
    path.write_bytes(content)
    assert_refused(path, "damaged")


def test_a_newer_format(path):
    torch.save({**torch.load(path, weights_only=True), "format": 99}, path)
    assert_refused(path, "newer format 99")


def test_a_bare_state_dict(path):
    torch.save(start()[0].state_dict(), path)
    assert_refused(path, "not written by lib's checkpoint.save")


def test_another_model_optimizer_or_generator(path):
    assert_refused(path, r"layers.0.weight is \(4, 4\) in the file and \(5, 5\)", start(width=5))
    assert_refused(path, "layers.2.weight is missing in the file", start(depth=3))
    assert_refused(path, r"another optimizer \(AdamW\)", start(SGD))
    assert_refused(path, "no cpu generator 'data'", generators={"data": torch.Generator()})


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(path, *start(), 3)
    assert checkpoint.load(path, *start()) == 2
    assert list(path.parent.iterdir()) == [path]


def test_what_could_not_be_loaded_is_not_saved(path):
    model, optimizer = start()
    optimizer.param_groups[0]["lr"] = np.ones(2)
    with pytest.raises(CheckpointError, match="could not be loaded safely"):
        checkpoint.save(path, model, optimizer, 3)
    assert checkpoint.load(path, *start()) == 2


def test_numpys_numbers_are_saved_as_pythons(path):
    def scheduled():
        model, optimizer = start(torch.optim.AdamW)
        cosine = schedules.LambdaLR(optimizer, lambda step: np.cos(step + 1))
        steps = schedules.MultiStepLR(optimizer, np.array([3, 5]), np.float32(0.5))
        return dict(model=model, optimizer=optimizer, extras=dict(cosine=cosine, steps=steps))

    checkpoint.save(path, **scheduled(), step=1, about={"seed": np.int64(3)})
    assert checkpoint.load(path, **(run := scheduled()), about={"seed": 3}) == 1
    assert run["optimizer"].param_groups[0]["lr"] == 0.01 * np.cos(1)
    assert sorted(run["extras"]["steps"].milestones.elements()) == [3, 5]


def with_a_compiled_part(model):
    model["norm"] = torch.compile(model["norm"], backend="eager")
    return model


WRAPS = [
    lambda model: model,
    lambda model: torch.compile(model, backend="eager"),
    lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    with_a_compiled_part,
]


@pytest.mark.parametrize("saved_as", WRAPS)
@pytest.mark.parametrize("loaded_as", WRAPS)
def test_a_checkpoint_loads_across_wrappers(path, saved_as, loaded_as):
    def run(wrap):  # with a part called "module", whose names would clash if that were dropped
        model = nn.ModuleDict({"module": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)})
        model.weight = nn.Parameter(torch.randn(3, 3))
        return wrap(model), SGD(model.parameters(), lr=0.1)

    checkpoint.save(path, *(first := run(saved_as)), 1)
    checkpoint.load(path, *(second := run(loaded_as)))
    torch.testing.assert_close(*([*each[0].state_dict().values()] for each in (first, second)))


def test_a_schedule_of_another_kind_changes_nothing(path):
    def step_lr(optimizer):
        return schedules.StepLR(optimizer, 2)

    def sequential(optimizer):
        return schedules.SequentialLR(optimizer, [step_lr(optimizer), step_lr(optimizer)], [3])

    def cosine(optimizer):
        return schedules.CosineAnnealingLR(optimizer, 5)

    class Mine(schedules.LRScheduler):
        def get_lr(self):
            return self.base_lrs

    for theirs, ours in [(step_lr, sequential), (sequential, step_lr), (step_lr, Mine)]:
        checkpoint.save(path, *(run := start()), 1, extras={"schedule": theirs(run[1])})
        run = start()
        assert_refused(path, "another kind of schedule", run, extras={"schedule": ours(run[1])})

    older = torch.load(path, weights_only=True)
    del older["schedulers"]
    torch.save(older, path)
    assert_refused(path, "another kind", (run := start()), extras={"schedule": cosine(run[1])})
    assert checkpoint.load(path, *run, extras={"schedule": step_lr(run[1])}) == 1


def test_an_extra_that_is_a_model_loads_across_wrappers_too(path):
    theirs, ours = nn.Linear(2, 2), nn.Linear(2, 2)
    checkpoint.save(path, *start(), 1, extras={"average": torch.compile(theirs, backend="eager")})
    checkpoint.load(path, *start(), extras={"average": ours})
    assert torch.equal(ours.weight, theirs.weight)


def test_an_extra_that_refuses_its_state_undoes_the_others(path):
    extras = {"scaler": GradScaler("cpu", 8.0), "average": nn.Linear(2, 2)}
    checkpoint.save(path, *start(), 1, extras=extras)
    extras = {"scaler": GradScaler("cpu", 4.0), "average": nn.Linear(3, 2)}
    bias = extras["average"].bias.clone()
    assert_refused(path, "another kind of average .*size mismatch", extras=extras)
    assert extras["scaler"].get_scale() == 4 and torch.equal(extras["average"].bias, bias)


def save_and_load_repeatedly(path):
    run = start(width=64)
    for step in range(15):
        checkpoint.save(path, *run, step)
        checkpoint.load(path, *run)
    return step


@posix_only
def test_saves_from_several_threads_all_succeed(path):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(save_and_load_repeatedly, [path] * 4)) == [14] * 4
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
@posix_only
def test_saves_from_several_processes_all_succeed(path):
    assert on_ranks(save_and_load_repeatedly, path) == [14, 14]


def test_a_save_removes_only_what_an_earlier_save_abandoned(tmp_path):
    ending = "0123456789abcdef.partial"
    keep = ["run.notes.partial", "run.2024.partial", "run.new", f"run.{os.getpid()}-{ending}"]
    dead, old = f"run.999999999-{ending}", f"run.{os.getppid()}-{ending}"
    for name in [*keep, dead, old]:
        (tmp_path / name).touch()
    os.utime(tmp_path / old, (0, 0))
    checkpoint.save(tmp_path / "run", *start(), 1)
    assert set(os.listdir(tmp_path)) == {"run", *keep}


@posix_only
def test_a_symlink_stays_and_its_target_keeps_its_permissions(path):
    (link := path.with_name("latest.pt")).symlink_to(path.name)
    path.chmod(0o600)
    checkpoint.save(link, *start(), 9)
    assert link.is_symlink() and checkpoint.load(path, *start()) == 9
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
