from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.ticker import EngFormatter

from lib.show import si


@given(st.integers(-9999, 9999), st.integers(-35, 35), st.sampled_from(["B", "FLOP/s", ""]))
@example(9999, 2, "B")
@example(0, 0, "")
@example(5, -6, "s")
def test_si_writes_what_the_axes_of_a_figure_do(digits, power, unit):
    value = digits * 10.0**power
    assert si(value, unit) == EngFormatter(unit, useMathText=False)(float(f"{value:.3g}"))
