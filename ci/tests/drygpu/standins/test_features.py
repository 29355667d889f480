"""A name that torch or another library lacks stops only the feature that needs it."""

import sys

import pytest
import torch

from ci.tests.helpers.processes import python
from lib.measure import simulated_card

WITHOUT_A_NAME = """
import torch, torch._dynamo
del {}
import lib.exercises
from lib.measure import TraceError, count_flops, simulated_card

def on_the_card(use):
    with simulated_card():
        use(torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda"))

with count_flops():
    torch.ones(1)
for name, use in dict(
    training=lambda model, x: model(x).sum().backward(),
    autocast=lambda model, x: torch.autocast("cuda")(model)(x),
    compile=lambda model, x: torch.compile(model),
    saving=lambda model, x: torch.save(1, __import__("io").BytesIO()),
).items():
    try:
        on_the_card(use)
    except TraceError as error:
        assert f"torch {{torch.__version__}}" in str(error) and "not at fault" in str(error)
        print(name)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "refused"),
    [
        ("torch._dynamo.pgo.reset_code_state, torch._dynamo.types.ConvertFrameReturn", "compile"),
        ("torch.library._scoped_library, torch.nn.init._no_grad_trunc_normal_", "autocast"),
        ("torch.serialization.location_tag, torch.cuda._lazy_call", "saving"),
        ("torch._C._dispatch_key_parse", "training autocast compile saving"),
    ],
)
def test_a_name_that_torch_has_dropped(names, refused):
    run = python("-c", WITHOUT_A_NAME.format(names))
    assert (run.returncode, run.stdout.split()) == (0, refused.split()), run.stderr


def test_an_unexpected_library_is_named_and_stops_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "tiktoken.py").write_text("VERSION = 99")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tiktoken", None)  # which is undone afterwards
    del sys.modules["tiktoken"]
    with simulated_card() as card:
        assert __import__("tiktoken").VERSION == 99 and torch.ones(4, device="cuda").is_cuda
    assert "version of tiktoken has no tiktoken.Encoding.decode" in str(card.report())
    assert not card.report().doubt
