"""test_ranks.py counts real collectives."""

import psutil
import pytest

from lib.measure import count_traffic


@pytest.mark.parametrize("problem", [AttributeError, FileNotFoundError, RuntimeError, ValueError])
def test_it_works_where_the_system_does_not_count_what_is_written(monkeypatch, problem):
    def io_counters(_):
        raise problem

    monkeypatch.setattr(psutil.Process, "io_counters", io_counters, raising=False)
    with count_traffic() as traffic:
        pass
    assert traffic.written_bytes is None and traffic.sent_bytes == 0
