import pytest

from lib.measure import simulated_card


@pytest.fixture
def card():
    """The test runs inside its block."""
    with simulated_card("H100") as card:
        yield card
