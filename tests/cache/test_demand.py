"""What a budget measures and how it divides, against a plain LRU cache and a full search."""

from collections import OrderedDict
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberstore.cache.demand import _EDGES, Applicant, Demand, Returns, divide


def lru_hits(batches, capacity):
    cached, hits = OrderedDict(), 0
    for row_id in np.concatenate(batches).tolist():
        hits += row_id in cached
        cached[row_id] = None
        cached.move_to_end(row_id)
        if len(cached) > capacity:
            cached.popitem(last=False)
    return hits


def measured_hits(batches, most_records, capacity):
    demand = Demand(most_records)
    for number, ids in enumerate(batches):
        if demand.log.add(np.array(ids)) or number % 3 == 0:
            demand.add(demand.digest(10**6))
    demand.add(demand.digest(10**6))
    return demand.evidence.by_size[capacity >= _EDGES[1:]].sum()


@given(
    st.lists(st.lists(st.integers(0, 14), min_size=1, unique=True), min_size=1), st.integers(1, 10)
)
def test_unsampled_it_counts_the_hits_of_lru(batches, capacity):
    assert measured_hits(batches, 10, capacity) == lru_hits(batches, capacity)


def test_a_sample_comes_close():
    rng = np.random.default_rng(0)
    batches = [np.unique(rng.integers(0, 30_000, 1000)) for _ in range(150)]
    for capacity in (8192, 32_768):
        expected = lru_hits(batches, capacity)
        assert measured_hits(batches, 80_000, capacity) == pytest.approx(expected, rel=0.1)


def applicant(hits, slot_bytes=1, slots=0, if_whole=0.0):
    """The first bins are one slot wide, so `hits` are those of each further slot."""
    by_size = np.pad(np.array(hits, float), (0, len(_EDGES) - 1 - len(hits)))
    return Applicant(Returns(by_size, if_whole), slot_bytes, len(hits), slots)


def hull(hits, slots):
    """The most that a mix of two cache sizes gets from so many slots on average."""
    sums = np.cumsum([0, *hits])
    pairs = product(range(slots + 1), range(slots, len(sums)))
    return max(np.interp(slots, pair, sums[[*pair]]) for pair in pairs)


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=5), min_size=1, max_size=3),
    st.integers(0, 12),
)
def test_the_division_is_the_best_of_all(curves, memory):
    values = [[hull(curve, slots) for slots in range(len(curve) + 1)] for curve in curves]

    def worth(division):
        return sum(each[slots] for each, slots in zip(values, division, strict=True))

    found = divide([*map(applicant, curves)], memory)
    choices = product(*(range(len(curve) + 1) for curve in curves))
    assert sum(found) <= memory
    assert worth(found) == pytest.approx(max(worth(c) for c in choices if sum(c) <= memory))


def test_hits_are_weighed_by_their_bytes():
    assert divide([applicant([6] * 4, slot_bytes=4), applicant([2] * 4)], 8) == [1, 4]


def test_hits_that_need_every_record_count_for_a_share_of_them():
    assert divide([applicant([0] * 8, if_whole=16), applicant([3, 1, 1])], 4) == [3, 1]


@pytest.mark.parametrize(("hits", "division"), [(11, [4, 0]), (14, [0, 4])])
def test_memory_moves_only_for_a_clear_gain(hits, division):
    assert divide([applicant([10] * 4, slots=4), applicant([hits] * 4)], 4) == division
