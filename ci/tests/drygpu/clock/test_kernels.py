"""A kernel's time follows its shapes, dtype and strides."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drygpu.clock.kernels import kernel_seconds
from drygpu.clock.network import least_seconds
from drygpu.trace import Collective, TracedOperator, Work
from lib import datasheet
from lib.measure import simulated_card

sizes = st.integers(1, 2**14)


def matmul(m, n, k, dtype="bfloat16"):
    counts = 2 * m * n * k, 2 * (m * k + k * n + m * n)
    return TracedOperator("aten::mm", "", *counts, dtype, "forward", work=Work("matmul", (m, n)))


def seconds_of(run, shape=(4096, 4096), card="H100"):
    with simulated_card(card):
        x = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), run(x), end.record(), end.synchronize()
        return start.elapsed_time(end) / 1000


@given(sizes, sizes, sizes, st.sampled_from(datasheet.names()))
def test_no_matmul_beats_the_roofline_or_two_microseconds(m, n, k, name):
    card, operator = datasheet.find(name), matmul(m, n, k, "float16")
    roofline = (
        operator.flops / card.peak("float16"),
        operator.bytes_moved / card.bandwidth_bytes_per_sec,
    )
    assert kernel_seconds(operator, card) >= max(*roofline, 2e-6)


# Square bfloat16 matmuls on an H100, from NVIDIA's aiconfigurator-core 0.12.0.
@pytest.mark.parametrize(("side", "tflops"), [(512, 72), (1024, 338), (4096, 770), (16384, 646)])
def test_a_matmul_is_near_its_published_rate(side, tflops):
    operator = matmul(side, side, side)
    rate = operator.flops / kernel_seconds(operator, datasheet.find("H100"))
    assert rate == pytest.approx(tflops * 1e12, rel=0.15)


def test_a_size_that_is_no_multiple_of_8_is_slow_unless_it_is_compiled():
    def square(x):
        return x @ x

    aligned, odd = (seconds_of(square, (side, side)) for side in (4104, 4097))
    assert odd > 2 * aligned > seconds_of(torch.compile(square), (4097, 4097))


def test_strides_matter_and_a_view_launches_nothing():
    assert seconds_of(lambda x: x + x.T) > 1.3 * seconds_of(lambda x: x + x)
    assert seconds_of(lambda x: x.T[1:]) < 1e-5


def test_compiled_code_has_no_graph_break_at_unflatten():
    with simulated_card() as card:
        x = torch.empty(64, 64, device="cuda")
        torch.compile(lambda x: x.exp().unflatten(1, (8, 8)).sin(), fullgraph=True)(x)
    assert [x.name for x in card.report().operators if x.bytes_moved] == ["inductor::fused"]


def test_a_card_without_measurements_says_whose_it_borrows():
    for name, relative in {"H100": "", "H100 PCIe": "H100", "A10": "A100", "3090": "4090"}.items():
        with simulated_card(name) as card:
            torch.ones(8, device="cuda")
        assert card.report().forecast.borrowed_from == relative
        assert ("borrows" in str(card.report())) == bool(relative)


@pytest.mark.parametrize(
    ("name", "gb"), [("T4", 16), ("4090", 32), ("L40S", 32), ("H100 PCIe", 64)]
)
def test_without_nvlink_a_card_sends_at_its_own_pcies_rate(name, gb):
    assert datasheet.link_bytes_per_sec(name) == gb * 1e9


def test_in_an_all_to_all_each_cards_bytes_cross_its_own_link():
    exchange = Collective(
        kind="all-to-all", tensor_bytes=64e9, sent_bytes=63e9, ranks=64, machines=8
    )
    assert least_seconds([exchange], datasheet.find("H100")) == pytest.approx(56e9 / 50e9)
