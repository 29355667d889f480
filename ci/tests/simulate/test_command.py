"""`python -m lib.simulate`, on scripts in the styles that people write."""

import json
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ci.tests.helpers import training_steps as steps
from ci.tests.helpers.pretrained import write_llama
from ci.tests.helpers.processes import python
from lib import datasheet
from lib.measure._card import repeats
from lib.models.transformer import Transformer
from lib.shape import Shape
from lib.simulate import _script
from lib.simulate.__main__ import _main
from lib.simulate._largest import search

SCRIPTS = Path(__file__).with_name("scripts")
LANGUAGE_MODEL = SCRIPTS / "language_model.py"
LOOP = """
import torch
model = torch.nn.Linear(512, 512).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1)
batch = lambda rows=64: torch.ones(rows, 512, device="cuda")
"""
LEAK = """
kept = []
while True:
    kept.append(model(batch(4096)).detach())
    model(batch()).sum().backward(), optimizer.step()
"""


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """In this process, which saves importing torch. It takes a script, or a script's text."""

    def run(script, *arguments, card="A100", cards=None, steps=3):
        if isinstance(script, str):
            (tmp_path / "mine.py").write_text(script)
            script = "mine.py"
        program = [str(each) for each in (script, *arguments)]
        return _script.run(datasheet.find(card), cards, steps, program, at_exit=lambda: None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])
    return run


def command(*arguments, cwd):
    run = python("-m", "lib.simulate", "--json", "figures.json", *arguments, cwd=cwd)
    assert (cwd / "figures.json").exists(), run.stdout + run.stderr
    return run, json.loads((cwd / "figures.json").read_bytes())


@pytest.mark.slow
def test_it_resumes_stops_after_three_steps_and_keeps_the_checkpoint(tmp_path):
    model = Transformer(Shape(layers=2, width=256, heads=4, kv_heads=4, mlp=1024, vocab=32_000))
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    before = path.read_bytes()
    run, figures = command("--card", "a100", LANGUAGE_MODEL, "--checkpoint", path, cwd=tmp_path)
    assert (run.returncode, figures["verdict"], figures["steps"]) == (0, "fits", 3)
    assert figures["parameters"] == sum(p.numel() for p in model.parameters())
    assert 16 * figures["parameters"] < figures["peak_bytes"] < figures["reserved_bytes"]
    assert "step 1: loss <simulated>" in run.stdout and "step 2" not in run.stdout
    assert "NVIDIA A100-SXM4-40GB: fits" in run.stdout and "language_model.py:" in run.stdout
    assert path.read_bytes() == before


@pytest.mark.slow
def test_a_module_with_a_lib_of_its_own_that_does_not_fit(tmp_path):
    (tmp_path / "work/lib").mkdir(parents=True)
    (tmp_path / "work/lib/__init__.py").write_text("ROWS = 10**7")
    exits = "import atexit, lib\natexit.register(lambda: torch.save(model, 'last.pt'))\n"
    (tmp_path / "work/mine.py").write_text(f"{LOOP}{exits}model(batch(lib.ROWS))")
    run, figures = command("--card", "T4", "work/mine.py", cwd=tmp_path)
    assert (run.returncode, figures["verdict"]) == (1, "does not fit"), run.stderr
    assert figures["peak_bytes"] > 2 * 4 * 512 * 10**7 and not (tmp_path / "last.pt").exists()
    assert "mine.py, line 5, would raise OutOfMemoryError" in run.stdout


def test_a_run_that_does_not_fit_says_what_to_change(simulate):
    answer = simulate(LANGUAGE_MODEL, "--batch=512", card="T4")
    assert answer.verdict == "does not fit" and answer.figures()["steps"] == 3
    assert "Use smaller micro-batches" in str(answer) and "Tried to allocate" in str(answer)
    answer = simulate(LANGUAGE_MODEL, "--width=8192", card="T4")
    assert "no batch is small enough" in str(answer)


@pytest.fixture
def skipping_at_once(monkeypatch):
    monkeypatch.setattr(repeats, "WORTH_SKIPPING", 0)


@pytest.mark.usefixtures("skipping_at_once")
def test_repeated_calls_are_counted_as_if_they_had_run(simulate, monkeypatch):
    arguments = LANGUAGE_MODEL, "--accumulate=7", "--evals=9"
    skipping = simulate(*arguments).figures()
    monkeypatch.setattr(_script, "Repeats", lambda _: None)
    literal = simulate(*arguments).figures()
    assert ["not run" in str(each.pop("notes")) for each in (skipping, literal)] == [True, False]
    assert skipping.pop("floor_seconds") == pytest.approx(literal.pop("floor_seconds"), rel=1e-3)
    assert skipping == literal


@pytest.mark.usefixtures("skipping_at_once")
def test_a_long_evaluation_and_many_micro_batches_run_the_model_a_few_times(simulate):
    counted = f"""{LOOP}
model.forward = lambda x, run=model.forward: print("ran", file=open("calls", "a")) or run(x)
with torch.no_grad():
    losses = [model(batch()).sum() for _ in range(300)]
while True:
    for _ in range(100):
        model(batch()).sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""
    assert simulate(counted).figures()["flops"] == 100 * 2 * (2 * 64 * 512 * 512)
    assert len(Path("calls").read_text().split()) < 15


@pytest.mark.usefixtures("skipping_at_once")
@pytest.mark.parametrize(
    "code",
    [
        "sum(model(batch()).tanh().sum() for _ in range(20)).backward()",
        "model.register_forward_hook(lambda *_: kept.append(1))",
        "model.forward = lambda x, run=model.forward: kept.append(x.cpu()) or run(x)",
        "model.forward = lambda x, run=model.forward: setattr(model, 'loss', run(x).sum())",
        "model.forward = lambda x, run=model.forward: run(x.repeat(1 + 99 * model.last, 1))",
    ],
)
def test_a_call_that_has_an_effect_or_differs_is_never_skipped(simulate, monkeypatch, code):
    script = f"""{LOOP}kept = []
{code}
for index in range(20):
    model.last, output = index == 19, None
    output = model(batch())
    (model.loss if output is None else output.sum()).backward()
batch(1 + 1000 * len(kept))
"""
    skipping = simulate(script).figures()
    monkeypatch.setattr(_script, "Repeats", lambda _: None)
    assert skipping["peak_bytes"] == simulate(script).figures()["peak_bytes"] > 0


@pytest.mark.usefixtures("skipping_at_once")
def test_a_loop_with_no_optimizer_runs_to_its_end(simulate):
    by_hand = f"""{LOOP}
del optimizer
for _ in range(10):
    model.zero_grad()
    model(batch()).sum().backward()
    model.weight.data -= model.weight.grad
"""
    answer = simulate(by_hand)
    assert answer.figures()["flops"] == 10 * 2 * (2 * 64 * 512 * 512) and "in all" in str(answer)


def test_it_waits_for_an_optimizer_that_steps_less_often(simulate):
    critic_first = f"""{LOOP}
other = torch.nn.Linear(2048, 2048).cuda()
others = torch.optim.Adam(other.parameters())
for step in range(1, 100):
    model(batch()).sum().backward(), optimizer.step()
    if step % 5 == 0:
        other.weight.sum().backward(), others.step()
"""
    assert simulate(critic_first).figures()["at_peak"]["optimizer state"] == 8 * 2048**2


def test_a_script_that_catches_the_error_gets_it(simulate):
    halving = f"""{LOOP}
rows = 2**26
while True:
    try:
        model(batch(rows)).sum().backward(), optimizer.step()
    except torch.OutOfMemoryError:
        rows //= 2
"""
    figures = simulate(halving, card="T4").figures()
    assert figures["verdict"] != "does not fit" and "was given one" in str(figures["notes"])


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("import torch\ntorch.ones(4).sum()", "put nothing on the card"),
        (f"{LOOP}while batch().norm() > 0.001:\n    pass", "line 6, needs a value"),
        (f"{LOOP}{LEAK}", "grows by 8.39 MB with each step"),
        (f"{LOOP}1 / 0", "raised ZeroDivisionError"),
        (f"{LOOP}exit(3)", "stopped early, with 3"),
        (f"{LOOP}x = batch()\nx[x > 0]", "mine.py, line 7, needs a value"),
        (f"{LOOP}x = batch()\ntry:\n    x[x > 0]\nexcept Exception:\n    pass", "needs a value"),
        (f"{LOOP}if model(batch()).sum() < 0:\n    optimizer.step()", "took no training step"),
    ],
)
def test_when_we_cannot_tell(simulate, script, reason):
    answer = simulate(script)
    assert answer.verdict == "cannot tell" and reason in str(answer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--card", "H1000", __file__], "nearest names are: NVIDIA H100"),
        (["missing.py"], "no file missing.py"),
        (["--largest", "1", "8", __file__], "needs {} in"),
        (["--json", "no/such/folder.json", __file__], "cannot write"),
        ([], "name a script"),
    ],
)
def test_a_bad_command_line(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        _main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("changes", "name"), list(enumerate(steps.A100_RUNS)))
def test_the_published_runs_as_a_script(simulate, changes, name):
    figures = simulate(SCRIPTS / "published_gpt2.py", changes).figures()
    assert figures["reserved_bytes"] == pytest.approx(steps.A100_RUNS[name][2] * 2**30, rel=0.01)


@given(st.integers(0, 600), st.sampled_from([1, 1.1, 2]), st.integers(0, 300))
def test_the_search_finds_the_largest_in_a_few_trials(answer, power, floor):
    def trial(number):
        tried.append(number)
        needs, has = (max(each, floor) ** power + each / 9 for each in (number, answer + 0.5))
        verdict = "fits" if number <= answer else "does not fit"
        return dict(verdict=verdict, needed_bytes=needs, total_bytes=has)

    tried = []
    assert search(trial, 1, 512) == min(max(answer, 1), 512)
    assert len(set(tried)) == len(tried) <= (4 if (power, floor) == (1, 0) else 24)


@pytest.mark.slow
def test_largest_with_a_module(tmp_path):
    (tmp_path / "mine.py").write_text(f"{LOOP}import sys\nmodel(batch(10**6 * int(sys.argv[1])))")
    run, figures = command("--card=T4", "--largest", 3, 4, "-m", "mine", "{}", cwd=tmp_path)
    assert (run.returncode, figures["largest"]) == (0, 3) and "Tesla T4 is 3." in run.stdout


@pytest.mark.slow
def test_transformers_trainer_with_peft(tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=2)
    (real := tmp_path / "out/checkpoint-1/model.safetensors").parent.mkdir(parents=True)
    real.write_bytes(b"real work")  # which save_total_limit would delete
    run, figures = command(SCRIPTS / "lora_trainer.py", folder, "out", 4, cwd=tmp_path)
    adapters = 2 * 2 * 16 * 2 * 4096
    assert (run.returncode, figures["steps"]) == (0, 3), run.stderr
    assert figures["at_peak"]["optimizer state"] == pytest.approx(8 * adapters, abs=100)
    assert list((tmp_path / "out").rglob("*.*")) == [real] and real.read_bytes() == b"real work"


@pytest.mark.slow
def test_lightning_with_convolutions_and_workers(tmp_path):
    run, figures = command(SCRIPTS / "lightning_images.py", "out", cwd=tmp_path)
    assert (run.returncode, figures["steps"], figures["parameters"]) == (0, 3, 2570), run.stderr
    assert figures["flops"] >= 2 * 2 * 32 * 30 * 30 * 64 * 27 and not list(tmp_path.rglob("*.ckpt"))


def test_a_torchrun_script_runs_as_rank_0(tmp_path):
    arguments = (
        "--cards=64",
        SCRIPTS / "sharded.py",
        "--model=llama-3-8b",
        "--layers=2",
        "--tensor=2",
    )
    run, figures = command(*arguments, cwd=tmp_path)
    assert run.returncode == 0 and "Verdict for 64 × NVIDIA H100" in run.stdout
    assert set(figures["sent_by_collective"]) == {"all-gather", "all-reduce", "reduce-scatter"}
    assert figures["sent_bytes"] == sum(figures["sent_by_collective"].values())
    assert figures["cards"] == 64 and figures["placeholders"] == 2


@pytest.mark.parametrize("flags", [[], ["--sync-once"]])
def test_skipping_sharded_micro_batches_changes_no_figure(simulate, monkeypatch, flags):
    def figures(worth_skipping):
        monkeypatch.setattr(repeats, "WORTH_SKIPPING", worth_skipping)
        job = "--model=llama-3-8b", "--layers=1", "--accumulate=7", "--context=512", *flags
        return simulate(SCRIPTS / "sharded.py", *job, cards=8, steps=2).figures()

    skipped, whole = figures(0), figures(10**9)
    assert skipped.pop("notes") != whole.pop("notes") and skipped == whole


def test_a_script_that_starts_its_own_ranks(simulate):
    script = """
import torch
def main(rank, ranks):
    torch.distributed.init_process_group("nccl", rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, False).to(rank), [rank])
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(8, device=rank)).sum().backward(), optimizer.step()
torch.multiprocessing.spawn(main, (8,), nprocs=torch.cuda.device_count())
"""
    assert simulate(script, cards=8).figures()["sent_bytes"] == 2 * 256 * 7 // 8
    assert "--cards 8" in simulate(script).figures()["reason"]
    alone = LOOP + "while True: model(batch()).sum().backward(), optimizer.step()"
    assert "sent nothing" in simulate(alone, cards=8).figures()["reason"]
