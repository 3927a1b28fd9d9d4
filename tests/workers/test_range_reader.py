"""A remote file gives the right bytes, and fetches ahead only while it is read in order."""

import io
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidfleet_workers.sources import range_reader

DATA = np.random.RandomState(0).bytes(1005)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(range_reader, "BLOCK_BYTES", 10)


def opened(fetch):
    return io.BufferedReader(range_reader.RangeReader(fetch, len(DATA)), 1)


@given(st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 400))))
def test_any_reads(reads):
    with opened(lambda start, stop: DATA[start:stop]) as file:
        for start, count in reads:
            file.seek(start)
            assert file.read(count) == DATA[start : start + count]


def test_blocks_are_fetched_together_once_each_and_not_far_past_the_reader():
    fetched, together = [], threading.Barrier(4, timeout=20)

    def fetch(start, stop):
        fetched.append(start)
        if 100 <= start < 140:
            together.wait()
        return DATA[start:stop]

    with opened(fetch) as file:
        assert file.read(150) == DATA[:150]
    assert (len(set(fetched)), max(fetched) < 300) == (len(fetched), True)
