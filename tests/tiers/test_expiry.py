import numpy as np
import pytest

import emberstore as es
from emberstore.store import session
from tests.support import column, contents


@pytest.mark.parametrize("capacity", [1, 30, None])
def test_idle_rows_and_counters_go_from_every_tier_after_a_restart(path, clock, capacity):
    with es.Store(path, clock=clock) as store:
        table = store.table("t", 4, capacity=capacity, max_cold_secs=60)
        store.table("t", admission=es.admit.MinCount(2)).lookup([*range(100), *range(120)])
        clock.now += 30
        table.lookup([*range(40), 119, 500])
    with es.Store(path, clock=clock) as store:
        table = store["t"]
        table.lookup(range(30, 50), train=False)
        clock.now += 30.9
        assert table.evict() == 0  # 60 whole seconds is not more than 60
        clock.now += 0.1
        assert table.evict() == 60
        assert (sorted(contents(table)), table.stats().waiting) == ([*range(40), 119], 1)
        table.lookup([50, 110, 500])
        assert table.contains([50, 110, 500]).tolist() == [False, False, True]


@pytest.mark.parametrize("use", ["lookup", "update", "assign"])
def test_a_row_used_before_the_sweep_survives_though_its_disk_copy_is_old(store, clock, use):
    table = store.table("t", 4, capacity=2, optimizer=es.optim.SGD(1), max_cold_secs=10)
    table.lookup(range(6))
    store.commit()
    clock.now += 1000
    store.commit()
    assert len(table) == 6
    getattr(table, use)(*([[3]] if use == "lookup" else [[3], np.ones((1, 4))]))
    assert (table.evict(), list(contents(table))) == (5, [3])


def test_an_id_that_returns_starts_anew(store, clock):
    table = store.table("t", 4, capacity=1, optimizer=es.optim.Adam(0.1), max_cold_secs=10)
    first = table.lookup([1])
    table.update([1], first + 1)
    clock.now += 11
    table.evict()
    table.lookup([2])
    assert (table.lookup([1]) == first).all()
    assert column(table, "exp_avg", [1, 2]) == [[0] * 4] * 2
    assert column(table, "count", [1, 2]) == [1, 1]


def test_a_clock_that_steps_back_makes_no_row_older(store, clock):
    table = store.table("t", 4, max_cold_secs=10)
    table.lookup([1])
    clock.now -= 500
    table.lookup([1])
    assert table.evict() == 0
    clock.now += 510
    assert (table.evict(), column(table, "last_seen", [1])) == (0, [1000])


@pytest.mark.parametrize("sweep", [lambda store: store.commit(), lambda store: store["t"].evict()])
def test_idle_rows_are_demoted_and_their_memory_is_released(store, clock, sweep):
    table = store.table("t", 4, demote_after_secs=10)
    vectors = table.lookup(range(5000))
    full = table.stats().cache_bytes
    clock.now += 11
    table.lookup([1, 2])
    sweep(store)
    assert (table.stats().cached_rows, len(table)) == (2, 5000)
    assert table.stats().cache_bytes < full / 100
    assert (table.lookup(range(5000)) == vectors).all()


def test_a_sweep_of_most_of_a_table_is_logged(store, clock, caplog):
    table = store.table("t", 4, max_cold_secs=10)
    table.lookup(range(40_000))
    clock.now += 11
    table.lookup(range(0, 40_000, 2))
    assert (table.evict(), caplog.text) == (20_000, "")
    assert sorted(contents(table)) == list(range(0, 40_000, 2))
    clock.now += 11
    table.evict()
    assert "deleted 20000 of the 20000 rows of table 't'" in caplog.text


def test_the_longest_limit_expires_nothing(store, clock):
    table = store.table("t", 4, max_cold_secs=2**64 - 1, demote_after_secs=2**64 - 1)
    table.lookup([1])
    clock.now = 1e17
    assert (table.evict(), table.stats().cached_rows) == (0, 1)


@pytest.mark.parametrize("capacity", [1, None])
def test_rows_that_survive_one_sweep_go_in_a_later_one(store, clock, capacity):
    table = store.table("t", 4, capacity=capacity, max_cold_secs=10)
    for start in (0, 10, 20):
        table.lookup(range(start, start + 10))
        clock.now += 4
    for left in (20, 10, 0):
        assert (table.evict(), len(table)) == (10, left)
        clock.now += 4


TODAY, DAY = 1_800_000_000, 86_400


@pytest.fixture
def warnings_for(store, clock, caplog, monkeypatch):
    """Gives what is logged over lookups at some times, while the system's clock says `TODAY`."""
    monkeypatch.setattr(session, "_system_time", lambda: TODAY)

    def look_up_at(times):
        for clock.now in times:
            store.table("t", 4, max_cold_secs=10).lookup([1])
        return caplog.messages

    return look_up_at


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ([TODAY, TODAY * 1000, TODAY, TODAY * 1000, TODAY * 1000 + 9], "milliseconds"),
        ([TODAY * 1000], "milliseconds"),
        ([TODAY, TODAY + 400 * DAY], "400 days ahead of the system's"),
        ([1000, 1_000_000, 1_000_500, 1001], "leapt from 1000 to 1000000 and came back"),
    ],
)
def test_a_clock_that_is_far_ahead_is_logged_once(warnings_for, times, cause):
    (message,) = warnings_for(times)
    assert cause in message
    assert "clamp_times()" in message


@pytest.mark.parametrize(
    "times",
    [
        [TODAY - 900 * DAY, TODAY, TODAY - 3600],
        [TODAY, *[TODAY - days * DAY for days in (900, 800, 799, 10, 900, 800, 799, 10)]],
        [*range(0, 100 * DAY, 5 * DAY)] * 2,
    ],
    ids=["a pause", "a replay in two epochs", "a synthetic clock"],
)
def test_a_clock_may_pause_or_start_again(warnings_for, times):
    assert warnings_for(times) == []


def test_a_commit_from_far_ahead_is_logged_at_the_next_opening(path, caplog, monkeypatch):
    monkeypatch.setattr(session, "_system_time", lambda: TODAY)
    for now in (TODAY * 1000, TODAY):
        with es.Store(path, clock=lambda now=now: now) as store:
            store.table("t", 4).lookup([1])
    assert ["milliseconds" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("capacity", [1, 30, None])
def test_times_that_are_ahead_are_clamped_in_every_tier_and_in_deltas(
    store, clock, tmp_path, capacity
):
    rules = {"max_cold_secs": 60, "admission": es.admit.MinCount(2)}
    table = store.table("t", 4, capacity=capacity, **rules)
    table.lookup([*range(100), *range(120)])
    clock.now = 1e12
    table.lookup([*range(50), 119, 500])
    store.snapshot(tmp_path / "base")
    store.commit()
    clock.now = 1030
    assert (table.evict(), store.changed_since_commit) == (0, False)
    before, token = contents(table), table.state_token
    assert table.clamp_times() == 52
    store._session.engine().check()
    clamped = {i: row | {"last_seen": min(row["last_seen"], 1030)} for i, row in before.items()}
    assert (contents(table), table.state_token) == (clamped, token)
    assert store.changed_since_commit
    store.snapshot(tmp_path / "delta", base=tmp_path / "base")
    with es.Store(clock=clock) as replica:
        replica.restore(tmp_path / "base")
        replica.restore(tmp_path / "delta")
        assert contents(replica["t"]) == clamped
        for clock.now, left in ((1061, (51, 1)), (1091, (0, 0))):
            for each in (table, replica["t"]):
                each.evict()
                assert (len(each), each.stats().waiting) == left


def test_clamping_changes_nothing_where_no_time_is_ahead(store):
    table = store.table("t", 4, capacity=2)
    table.lookup(range(9))
    store.commit()
    assert (table.clamp_times(), store.changed_since_commit) == (0, False)


def test_a_stale_copy_on_disk_does_not_make_the_next_evict_scan(store, clock, monkeypatch):
    table = store.table("t", 4, capacity=5, max_cold_secs=100)
    for clock.now, ids in ((900, [0]), (1000, [1]), (1050, range(2, 20))):
        table.lookup(ids)
        store.commit()
    table.lookup([1])
    assert table.evict() == 1
    monkeypatch.delattr("emberstore.tiers.disk.DiskTable.scan")
    clock.now = 1120
    assert table.evict() == 0
