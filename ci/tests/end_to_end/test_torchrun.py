"""`lib.train` in two real processes. Each launch costs seconds, so a test follows one story."""

import itertools
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from ci.tests.helpers.processes import finish
from ci.tests.helpers.small_runs import (
    RUN_FILES,
    TEXT,
    after_step,
    assert_same_weights,
    flags,
    refused,
    saved,
    torchrun,
)
from lib.measure import DeviceError
from lib.models.transformer import Transformer, next_token_loss
from lib.predict.napkin import transformer_parameters
from lib.shape import Shape
from lib.train import _parallel, _run
from lib.train.__main__ import main
from lib.train._options import parse, settle
from lib.train.ranks import on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_a_folder_with_a_text"),
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits"),
]
ODD = ["--vocab", 255, "--mlp", 21, "--kv-heads", 1, "--layers", 2]  # so that shards are uneven


def in_two_ranks(*runs, prepare=lambda: None):
    """Several runs in one pair of processes. For each rank, how each run ended."""

    def each_in_turn():
        prepare()
        endings = []
        for arguments in runs:
            try:
                endings.append(main([*arguments, "--peak", "1e12"]))
            except SystemExit as stop:
                endings.append(stop.code)
        return endings

    return on_ranks(each_in_turn)


def test_two_processes_match_one_and_only_rank_0_prints(capsys):
    more = [*ODD, "--steps", 40, "--untied", "--accumulate", 2, "--lr", 0.01, "--seed", 3]
    more += ["--sample", 9]
    main(flags(*more, out="one"))
    alone = capsys.readouterr().out.splitlines()
    printed, errors = finish(process := torchrun(*flags(*more)))
    assert process.returncode == 0, errors
    lines = printed.splitlines()
    assert len(lines) == len(alone) and "sharded over 2 processes" in lines[0]
    assert errors.count(" 0/40 ") == 1 and "Warning" not in errors
    assert float(lines[-1].split()[-1]) == pytest.approx(float(alone[-1].split()[-1]), abs=1e-3)
    assert_same_weights("run", "one", tolerance=1e-3)
    ours, theirs = saved(), saved("one")
    torch.testing.assert_close(ours["generators"], theirs["generators"])  # so, the same data
    torch.testing.assert_close(
        ours["optimizer"]["state"], theirs["optimizer"]["state"], atol=1e-4, rtol=0
    )
    assert all(ours[key] == theirs[key] for key in ("format", "step", "about", "optimizer_layout"))


def test_a_checkpoint_moves_between_one_process_and_two(monkeypatch):
    def stop_after(stop):
        def factor(step, _):
            if step + 1 == stop and _parallel.rank() == _parallel.ranks() - 1:
                signal.raise_signal(signal.SIGTERM)  # the last rank alone hears of it
            return 1

        return factor

    monkeypatch.setattr(_run, "lr_factor", stop_after(None))
    main(flags(*ODD, out="unbroken"))
    monkeypatch.setattr(_run, "lr_factor", stop_after(7))
    with pytest.raises(SystemExit, match="130"):
        main(flags(*ODD))
    endings = in_two_ranks(flags(*ODD), prepare=lambda: setattr(_run, "lr_factor", stop_after(13)))
    assert endings == [[130], [130]] and saved()["step"] == 13
    main(flags(*ODD))
    assert_same_weights("run", "unbroken", tolerance=1e-3)


def test_whatever_stops_one_rank_stops_both_and_loses_nothing():
    main(flags())
    good = Path("run/checkpoint.pt").read_bytes()
    for name, content in {"damaged": good[:5000], "unshared0": good}.items():
        Path(name).mkdir()
        Path(name, "checkpoint.pt").write_bytes(content)
    Path("copy.txt").write_bytes(TEXT)

    def program():
        import resource

        def refuses(message, arguments):
            refused([*arguments, "--peak", "1e12"], message)

        def vanish(step, _):
            if step == 2 and rank == 1:
                os.remove("copy.txt")
            return 1

        rank, usual = _parallel.rank(), _run.lr_factor
        refuses("does not divide among 2 processes", flags("--batch-size", 5))
        refuses("--accumulate 4 equal micro-batches on 2 processes", flags("--accumulate", 4))
        refuses("loss is not finite", flags("--steps", 60, "--lr", 1e30))
        refuses("other heads", flags("--heads", 4))
        refuses("truncated", flags(out="damaged"))
        refuses("one shared --out", flags(out=f"unshared{rank}"))
        _run.lr_factor = vanish
        refuses("copy.txt", flags("--data", ["my text.txt", "copy.txt"][rank], out="vanished"))
        _run.lr_factor = usual
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        refuses("File too large", flags("--steps", 25))
        return rank

    assert on_ranks(program) == [0, 1]
    assert set(os.listdir("run")) == {*RUN_FILES, "checkpoint-step-20.pt"}
    assert Path("run/checkpoint.pt").read_bytes() == good
    assert saved("vanished")["step"] == 3


def test_in_16_bits_no_rank_keeps_whole_matrices_and_gradients_and_scaling_hold():
    """What `lib.train` does on GPUs, done on the CPU."""
    shape = Shape(layers=4, width=64, heads=4, kv_heads=2, mlp=192, vocab=16, tied=True)
    tokens = torch.randint(16, (1, 3))

    def step():
        torch.manual_seed(0)
        model = _parallel.place(Transformer(shape), torch.device("cpu"), torch.bfloat16)
        kept = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            loss = next_token_loss(model, (tokens, tokens))
        nbytes = sum(storage.nbytes() for storage in {t.untyped_storage() for t in kept})
        loss.backward()
        gradients = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
        return nbytes / transformer_parameters(shape), loss.item(), gradients

    def program():
        def overflowing_once(model, batch):
            loss = next_token_loss(model, batch)
            if next(calls) == 2 and _parallel.rank() == 1:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            return loss

        calls, scaler = itertools.count(), torch.amp.GradScaler("cpu")  # as float16 needs
        torch.amp.GradScaler, _run.next_token_loss = lambda *_, **__: scaler, overflowing_once
        main(flags("--peak", 1e12))
        return step()

    (kept_alone, *alone), (kept_sharded, *sharded) = step(), on_ranks(program)[0]
    assert (saved()["step"], saved()["optimizer"]["state"][0]["step"]) == (20, 19)  # one skipped
    assert kept_alone > 2 and kept_sharded < 0.5
    torch.testing.assert_close(sharded, alone)


def test_with_a_rank_or_torchrun_killed_or_interrupted_it_still_ends_bit_for_bit():
    long = flags("--steps", 130, "--checkpoint-every", 7)
    process = after_step(0, torchrun(*long))
    ranks = psutil.Process(process.pid).children()
    assert len(ranks) == 2
    for connection in (each for rank in ranks for each in rank.net_connections()):
        assert connection.laddr.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    ranks[1].kill()
    assert "error: another process has stopped" in finish(process)[1]
    step = saved()["step"]
    assert process.returncode != 0 and step < 130 and not any(r.is_running() for r in ranks)

    process = after_step(step, torchrun(*long))
    process.kill()
    assert "saved step" in finish(process)[0]  # which waits for the ranks to close its pipes
    assert (step := saved()["step"]) < 130

    process = after_step(step, torchrun(*long))
    process.send_signal(signal.SIGINT)
    printed = finish(process)[0]
    assert f"resumed from step {step}," in printed
    assert printed.count(f"saved step {saved()['step']} ") == 1 and saved()["step"] < 130

    assert in_two_ranks(long, [*long, "--out", "unbroken"]) == [[None, None]] * 2
    assert_same_weights("run", "unbroken")


def test_a_batch_that_does_not_divide_is_said_once():
    printed, errors = finish(process := torchrun(*flags("--batch-size", 5)))
    assert process.returncode == 1 and printed == "" and not os.path.exists("run")
    assert errors.count("error: --batch-size 5 does not divide among 2 processes") == 1


def test_three_ranks_need_a_batch_of_three():
    assert settle(parse(flags("--batch-size", 6)), {}, ranks=3).batch_size == 6
    with pytest.raises(ValueError, match="use a multiple of 6"):
        settle(parse(flags("--accumulate", 2)), {}, ranks=3)


def test_more_processes_than_gpus_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(_parallel, "get_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(_parallel.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(
        DeviceError, match="2 processes need a CUDA GPU each, and this machine has 1"
    ):
        _parallel.own_device()
