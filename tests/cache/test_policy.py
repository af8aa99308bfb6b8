"""The replacement policy, judged by counting a real table's re-reads. Nothing is timed."""

from collections import OrderedDict
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emberstore as es
from benchmarks import traces
from benchmarks.policy import Baselines, cases, table_rereads
from benchmarks.traces import Trace
from benchmarks.workload import Workload
from emberstore._base.record import HEADER
from emberstore.cache import policy
from emberstore.cache.arena import Arena
from emberstore.cache.hit_density import CLOCK_TICKS
from tests.support import public_data

SMALL = Workload(rows=40_000, batch=532)  # a hundredth of the standard workload
short_traces = st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=4), min_size=1, max_size=9)


def against_lru(trace):
    return table_rereads(trace) / Baselines(trace).lru()


def arena_of(size, capacity):
    arena, records = Arena(HEADER, capacity), np.zeros(size, HEADER)
    records["id"] = np.arange(size)
    arena.append(records, dirty=False)
    return arena


@given(short_traces, st.integers(1, 4))
def test_the_lru_baseline_is_the_ordinary_one(batches, capacity):
    cached, misses = OrderedDict(), 0
    for batch in batches:
        misses += len(set(batch) - cached.keys())
        for row_id in dict.fromkeys(batch):
            cached[row_id] = None
            cached.move_to_end(row_id)
        while len(cached) > capacity:
            cached.popitem(last=False)
    trace = Trace([np.array(batch) for batch in batches], 10 * capacity)
    assert Baselines(trace).lru() == misses - len(set().union(*batches))


@given(short_traces, st.integers(1, 4))
def test_the_optimum_is_the_best_of_all_choices(batches, capacity):
    @cache
    def fewest(step, cached):
        if step == len(batches):
            return 0
        held = cached | set(batches[step])
        choices = map(frozenset, combinations(held, min(capacity, len(held))))
        return len(held - cached) + min(fewest(step + 1, kept) for kept in choices)

    trace = Trace([np.array(batch) for batch in batches], 10 * capacity)
    assert Baselines(trace).optimum() == fewest(0, frozenset()) - len(set().union(*batches))


def test_steady_traffic_is_ranked_by_frequency():
    assert against_lru(traces.zipf(SMALL, 500)) < 0.75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "file", "limit"),
    [(traces.criteo, traces.CRITEO, 0.75), (traces.movietweetings, traces.MOVIETWEETINGS, 0.8)],
)
def test_public_logs(load, file, limit):
    assert against_lru(load(public_data(file).parents[1])) < limit


def test_the_benchmark_says_when_it_lacks_data(tmp_path):
    assert traces.CRITEO in cases(tmp_path)["criteo"]()


@pytest.mark.parametrize(("period", "limit"), [(20, 1.01), (50, 1.02), (200, 0.95)])
def test_popularity_that_jumps(period, limit):
    assert against_lru(traces.jumping(SMALL, 400, period)) < limit


@pytest.mark.parametrize("rising", [True, False])
def test_popularity_that_slides(rising):
    assert against_lru(traces.sliding(SMALL, 400, 100, rising=rising)) < 1


@pytest.mark.slow
def test_what_was_learned_gives_way_when_traffic_changes():
    drifting, steady = traces.jumping(SMALL, 300, 10), traces.zipf(SMALL, 600)
    for first, second, limit in ((drifting, steady, 0.9), (steady, drifting, 1.02)):
        both = Trace(first.batches + second.batches, SMALL.rows)
        lru = Baselines(both).lru() - Baselines(first).lru()
        assert table_rereads(both) - table_rereads(first) < limit * lru


def test_a_loop_longer_than_the_cache_still_hits():
    assert against_lru(Trace(np.split(np.arange(3000), 30) * 20, 20_000)) < 0.6


def test_evaluation_alone_beats_lru(store):
    trace = traces.zipf(SMALL, 500)
    table = store.table("t", 1, capacity=trace.capacity)
    table.assign(SMALL.ids, np.zeros((SMALL.rows, 1), np.float32))
    for batch in trace.batches:
        table.lookup(batch, train=False)
    first_reads = len(np.unique(np.concatenate(trace.batches)))
    assert table.stats().disk_reads - first_reads < 0.85 * Baselines(trace).lru()


def test_hot_rows_survive_a_scan_and_give_way_when_they_cool(store):
    table, hot, next_hot = store.table("t", 1, capacity=2000), np.arange(1000), np.arange(1800)
    for _ in range(10):
        table.lookup(hot)
    for part in np.split(10_000 + np.arange(20_000), 40):
        table.lookup(part)
    table.lookup(hot)
    assert table.stats().disk_reads == 0
    for part in np.split(2000 + next_hot, 6) * 10:
        table.lookup(part)
    reads = table.stats().disk_reads
    table.lookup(2000 + next_hot)
    assert table.stats().disk_reads == reads


def test_heat_survives_a_reopen(path):
    hot = np.arange(100)
    with es.Store(path) as store:
        for _ in range(10):
            store.table("t", 1, capacity=200).lookup(hot)
    with es.Store(path) as store:
        for batch in (hot, *np.split(1000 + np.arange(400), 8), hot):
            store["t"].lookup(batch)
        assert store["t"].stats().disk_reads == len(hot)


@given(st.integers(1, 400), st.data())
def test_victims_are_distinct_and_those_in_use_go_last(size, data):
    arena, count = arena_of(size, 1), data.draw(st.integers(1, size))
    arena.hand = data.draw(st.integers(0, 1000))
    arena.records["heat"][:size] = np.random.default_rng(size).integers(-(2**31), 2**31, size)
    in_use = data.draw(st.sets(st.integers(-1, size - 1)))
    victims = set(policy.coldest(arena, count, np.array([*in_use], np.int64), 12345.6).tolist())
    assert len(victims) == count
    assert victims <= set(range(size))
    assert len(victims & in_use) == max(0, count - size + len(in_use - {-1}))


def test_announced_rows_go_just_before_those_in_use():
    arena = arena_of(3, 1)
    policy.warm(arena, np.array([2, 2, 2, 1]), 0)
    arena.expected[1] = 1
    victims = [set(policy.coldest(arena, n, np.array([0]), 0).tolist()) for n in (1, 2)]
    assert victims == [{2}, {2, 1}]


@pytest.mark.parametrize("start", [0, CLOCK_TICKS // 2 - 150, CLOCK_TICKS - 150])
def test_the_order_of_victims_holds_when_the_clock_wraps(start):
    arena, clock = arena_of(4, 1), start
    for used in ([0, 3], [0, 3], [0, 2], [0], [0, 1]):
        policy.warm(arena, np.array(used), clock)
        clock = policy.advance(clock, 100, 100)
    victims = [set(policy.coldest(arena, n, np.array([-1]), clock).tolist()) for n in (1, 2, 3)]
    assert victims == [{2}, {2, 1}, {2, 1, 3}]


def test_nothing_is_learned_while_every_row_fits(store):
    table = store.table("t", 1, capacity=100)
    rows = store._session.engine().tables["t"].residency.rows
    table.lookup(np.arange(100))
    assert rows.forecast is None
    table.lookup([100])
    assert rows.forecast is not None
    store.table("t", capacity=1000).lookup([101])
    assert rows.forecast is None
