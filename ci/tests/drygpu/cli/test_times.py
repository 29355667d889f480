"""What the command says about time and cost."""

import json
import pickle
import re
from functools import partial
from pathlib import Path

import pytest

from ci.tests.helpers.children import LOOP, QuickChild
from drygpu.cli import main as command
from drygpu.script.job import OVERLAY, PROTECTIONS, PYTHON_ALONE

MODEL = """
import torch, torch.nn.functional as F
def fused(x): return F.scaled_dot_product_attention(x, x, x)
def written_out(x): return (x @ x.mT).softmax(-1) @ x
def train(width=1024, outputs=1024, dtype=torch.bfloat16, attend=None, after=id, rows=4096):
    first, last = (torch.nn.Linear(width, n, device="cuda", dtype=dtype) for n in (width, outputs))
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()])
    while True:
        x = first(torch.empty(rows, width, device="cuda", dtype=dtype))
        loss = last(attend(x.view(4, -1, 1024, 64)).view_as(x) if attend else x).sum()
        after(loss), loss.backward(), optimizer.step(), optimizer.zero_grad()
"""


@pytest.fixture
def run(project, monkeypatch, capsys):
    """It takes the command's arguments, and gives its status and what it printed."""
    monkeypatch.setattr(command, "Child", QuickChild)
    script = f"{LOOP}import sys\nwhile True: step(int(sys.argv[1]))"
    Path("train.py").write_text(script)
    return lambda text: (command._main(["--steps=3", *text.split()]), capsys.readouterr().out)


@pytest.mark.parametrize(
    ("slow", "advice", "mended"),
    [
        (
            "train(dtype=None)",
            "TF32",
            "torch.set_float32_matmul_precision('high'), train(dtype=None)",
        ),
        ("train(dtype=None)", "autocast", "train()"),
        ("train(attend=written_out)", "fused kernel", "train(attend=fused)"),
        ("train(outputs=8191)", r"no multiple of 8 \(8,191\)", "train(outputs=8192)"),
        ("train(after=float)", r"waits for the card at mine.py:11", "train()"),
    ],
)
def test_advice_saves_about_what_it_says(simulate, slow, advice, mended):
    before, after = simulate(MODEL + slow), simulate(MODEL + mended)
    [promised] = re.findall(rf"{advice}.*\((\d+)%\)", str(before))
    saved = 1 - after.figures()["step_seconds"] / before.figures()["step_seconds"]
    assert int(promised) / 100 == pytest.approx(saved, rel=0.2)
    assert not re.search(advice, str(after))


def test_advice_on_small_kernels(simulate):
    assert "kernels are so small" in str(simulate(MODEL + "train(64, 64, rows=8)"))


def test_skipped_calls_take_their_time(simulate):
    code = f"""{LOOP}import time
while True:
    start = time.perf_counter()
    for _ in range(40): model(batch(8192)).sum().backward()
    step(), torch.cuda.synchronize(), print(f"{{time.perf_counter() - start:.5f}}")"""
    skipping, whole = (simulate(code, worth_skipping=n) for n in (0, 10**9))
    assert "counted, not run" in str(skipping) and "counted, not run" not in str(whole)
    assert skipping.figures()["step_seconds"] == pytest.approx(whole.figures()["step_seconds"])
    assert skipping.printed == whole.printed
    assert float(whole.printed.split()[1]) == pytest.approx(
        whole.figures()["step_seconds"], rel=0.02
    )


@pytest.mark.parametrize(("when", "counts"), [("True", True), ("n == 0", False), ("n == 1", False)])
def test_work_between_steps_counts_if_it_comes_every_time(simulate, when, counts):
    code = f"{LOOP}for n in range(9):\n    step()\n    if {when}: torch.no_grad()(model)(batch())"
    assert simulate(code).figures()["flops"] == (2 + counts) * 2 * 64 * 512 * 512


def test_a_run_that_does_not_fit_has_no_time(run):
    status, printed = run("--card=T4 --total-steps=10 --json=a.json train.py 10000000")
    assert status == 1 and "no step's time" in printed
    assert json.loads(Path("a.json").read_bytes())["step_seconds"] is None


def test_days_dollars_and_the_files(run):
    outputs = "--json=a.json --html=a.html --trace=trace.json --snapshot=a.pickle"
    Path("train.py").rename("a&b.py")
    status, printed = run(f"--total-steps=1e7 --price=2.5 {outputs} a&b.py 65536")
    figures = json.loads(Path("a.json").read_bytes())
    low, high = figures["step_seconds_range"]
    assert status == 0 and figures["least_seconds"] < figures["step_seconds"] < high < 2 * low
    assert figures["dollars"] == pytest.approx(1e7 * figures["step_seconds"] / 3600 * 2.5)
    assert f"{figures['dollars']:.2f} dollars" in printed
    page = Path("a.html").read_text(encoding="utf-8")
    assert "<polygon" in page and "matmuls" in page and "a&amp;b.py" in page
    assert not re.search("a&b|<script|http", page)
    events = json.loads(Path("trace.json").read_bytes())["traceEvents"]
    kernels = sum(each["dur"] for each in events if each.get("cat") == "kernel")
    assert kernels / 1e6 == pytest.approx(figures["step_seconds"], rel=0.01)
    [history] = pickle.loads(Path("a.pickle").read_bytes())["device_traces"]
    assert any(frame["filename"] == "a&b.py" for each in history for frame in each["frames"])


def test_one_table_compares_cards_and_values(run):
    options = (
        "--card=T4,H100 --values=4096,5000000 --total-steps=1e6,1e3 --price=0.4,3 --json=a.json"
    )
    status, printed = run(f"{options} train.py {{}}")
    runs = json.loads(Path("a.json").read_bytes())
    assert [each["verdict"] for each in runs] == ["fits", "does not fit", "fits", "fits"]
    assert runs[3]["dollars"] == pytest.approx(1e3 * runs[3]["step_seconds"] / 3600 * 3)
    assert status == 0 and runs[0]["step_seconds"] > runs[2]["step_seconds"]
    assert re.search(r"one Tesla T4 +5000000 +does not fit +[\d.]+ GB +[\d.]+ GB( +-){5}", printed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--price=2", "needs --total-steps"),
        ("--total-steps=nan", "not a positive number"),
        ("--total-steps=100,500", "with no commas"),
        ("--total-steps=9 --price=1,50", "one number for each card"),
        ("--values=1,2", "needs {}"),
        ("--card=T4,L4 --html=a.html", "is for one run"),
        ("--trace train.py", "would overwrite"),
        ("--trace=a.json --json=a.json", "the same file"),
    ],
)
def test_a_bad_option_is_explained(run, capsys, options, message):
    with pytest.raises(SystemExit):
        run(f"{options} train.py 8")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["json", "html", "trace", "snapshot"])
def test_an_output_replaces_only_a_file_that_the_same_option_wrote(run, capsys, option):
    theirs = {
        "config.json": b'{"hidden_size": 64, "verdict": "fits"}',
        "real_trace.json": b'{"traceEvents": [{"ph": "X", "name": "aten::mm"}]}',
        "index.html": b"<!doctype html><title>Results</title>",
        "real.pickle": pickle.dumps({"segments": [], "device_traces": []}),
    }
    for name, content in theirs.items():
        Path(name).write_bytes(content)
        with pytest.raises(SystemExit):
            run(f"--{option}={name} train.py 8")
        assert "would overwrite" in capsys.readouterr().err and Path(name).read_bytes() == content
    versions = []
    for rows in (8, 9999):
        assert run(f"--{option}=ours train.py {rows}")[0] == 0
        versions.append(Path("ours").read_bytes())
    assert versions[0] != versions[1]


def test_a_keep_that_fails_during_the_run_does_not_cost_the_verdict(run, monkeypatch):
    monkeypatch.setattr("drygpu.cli.options.require_room_to_keep", lambda _: None)
    status, printed = run("--keep=train.py/kept train.py 8")
    assert status == 0 and "could not be kept" in printed


def test_a_full_temporary_folder_is_named(run, monkeypatch):
    monkeypatch.setattr("drygpu.files.changes._NEARLY_FULL_BYTES", 10**18)
    assert "which is full. Set TMPDIR" in run("train.py not-a-number")[1]


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_the_banner_promises_only_what_the_protection_can_keep(run, monkeypatch, protection):
    monkeypatch.setattr(command, "Child", partial(QuickChild, protections=(protection,)))
    printed = " ".join(run("train.py 8")[1].split())
    if "could not be protected" in printed:
        pytest.skip(f"this system does not allow {protection}")
    assert ("Your files will not be changed." in printed) == (protection == OVERLAY)
    assert ("cannot stop other native code" in printed) == (protection == PYTHON_ALONE)
