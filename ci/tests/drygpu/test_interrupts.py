"""Ctrl-C inside an instrument arrives as a KeyboardInterrupt, wherever it lands."""

import gc
import signal
import sys
import weakref

import pytest
import torch

from ci.tests.helpers.processes import python
from lib.measure import simulated_card, track_memory

INTERRUPTED_AT_EVERY_DEPTH = """
import signal, sys, torch
from ci.tests.helpers import training_steps as steps
from lib.measure import account, track_memory

def tracked():
    with track_memory():
        steps.train(*STEP, torch.optim.SGD)

def interrupt_at(call, run, only=""):
    def count(frame, event, _):
        calls[0] += event == "call" and frame.f_code.co_name.startswith(only)
        if calls[0] == call > 0 and event == "call":
            calls[0] += 1
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
    calls = [0]
    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls[0]

signal.signal(signal.SIGINT, signal.default_int_handler)
STEP = lambda: torch.nn.Linear(200, 200), lambda: torch.ones(8, 200), lambda m, x: m(x).relu().sum()
for run in (tracked, lambda: account(*STEP, torch.optim.SGD, "cuda")):
    run(), run()
    calls = interrupt_at(0, run)
    places = [(call, "") for call in range(calls // 20, calls * 19 // 20, calls // 150)]
    rule = "find_torch_dispatch_rule"  # C++ calls it before every __torch_dispatch__
    places += [(call + 1, rule) for call in range(min(20, interrupt_at(0, run, rule)))]
    for call, only in places:
        try:
            interrupt_at(call, run, only)
            sys.exit(f"the interrupt at call {call} was lost")
        except KeyboardInterrupt:
            assert type(torch.ones(1)) is torch.Tensor and not torch._C._len_torch_dispatch_stack()
            assert torch.is_grad_enabled() and torch.backends.mha.get_fastpath_enabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


@pytest.mark.slow
def test_ctrl_c_always_arrives_as_a_keyboard_interrupt():
    run = python("-c", INTERRUPTED_AT_EVERY_DEPTH)
    assert (run.returncode, run.stderr) == (0, "")


def interrupt(*_):
    signal.getsignal(signal.SIGINT)(signal.SIGINT, sys._getframe())


def a_generator():
    try:
        yield
    finally:
        interrupt()


@pytest.mark.parametrize("instrument", [track_memory, simulated_card])
@pytest.mark.parametrize(
    "drop", [lambda: next(a_generator()), lambda: weakref.finalize(set(), interrupt)]
)
def test_an_interrupt_that_python_drops_still_arrives(instrument, drop):
    """The garbage collector runs such code at any moment, so the test above rarely meets it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), instrument():
            drop(), gc.collect(0), torch.ones(1)
    finally:
        signal.signal(signal.SIGINT, before)


INTERRUPTED_WHILE_LOADING = """
import signal, sys, torch, drygpu

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "torch._dynamo.trace_rules" and not sent:
        sent.append(signal.raise_signal(signal.SIGINT))

sent = []
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
try:
    drygpu.simulated_card()
except KeyboardInterrupt:
    with drygpu.simulated_card():
        torch.optim.AdamW(torch.nn.Linear(2, 2).cuda().parameters())
        print("the next block works")
"""


@pytest.mark.slow
def test_ctrl_c_during_the_first_blocks_imports_does_not_break_the_next():
    run = python("-c", INTERRUPTED_WHILE_LOADING)
    assert run.stdout == "the next block works\n", run.stderr
