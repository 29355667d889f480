"""Corners of torch's and Python's own interfaces, in a block."""

import time

import pytest
import torch

from drygpu import simulated_card
from drygpu.trace import WAITS


def test_non_blocking_may_be_given_by_position():
    def waits(*arguments):
        with simulated_card() as card:
            torch.ones(9).pin_memory().cuda(*arguments)
        return sum(operator.work.kind in WAITS for operator in card.report().schedule)

    assert (waits(0), waits(0, True)) == (1, 0)


def test_the_time_does_not_go_back_when_a_block_is_entered_again(monkeypatch):
    def real_time():
        return now

    real_time.__name__ = "time"
    monkeypatch.setattr(time, "time", real_time)
    now = 1000.5
    with simulated_card() as card:
        time.sleep(60)
        first = time.time()
    with card:
        assert time.time() > first
    now += 3600
    with card:
        assert now <= time.time() <= now + 1


def test_the_users_own_error_is_not_taken_for_a_missing_library():
    with pytest.raises(ValueError, match="the apex"), simulated_card():
        raise ValueError("the apex of the curve is not available")
