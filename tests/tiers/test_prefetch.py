"""Prefetching: it reads ahead and keeps rows cached, and it never changes a result."""

import logging
import threading

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk import DiskTable
from tests.support import Background, Clock, contents, flip_bit, run_python, vectors_for

IDS = np.arange(1000)


@pytest.fixture(autouse=True)
def no_background_errors(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


@pytest.fixture
def background(monkeypatch):
    return Background(monkeypatch)


@pytest.fixture
def table(store):
    """Ids 0 to 999, of which the last hundred are cached and well used."""
    table = store.table("t", 2, capacity=100, optimizer=es.optim.SGD(1), max_cold_secs=10)
    table.assign(IDS, vectors_for(IDS, 2))
    for _ in range(20):
        table.lookup(IDS[900:])
    table.update([], [])
    store.commit()
    return table


def reads_of(table, call):
    before = table.stats().disk_reads
    call()
    return table.stats().disk_reads - before


def test_a_lookup_finds_announced_rows_cached(table, background):
    before, stats = contents(table), table.stats()
    table.prefetch([[5, 6], [7, 5]])
    assert table.stats() == stats  # nothing was done on this thread
    background.settle()
    assert (table.stats().prefetched, table.stats().cached_rows) == (3, 100)
    assert contents(table) == before
    assert not table.store.changed_since_commit
    assert reads_of(table, lambda: table.lookup([5, 6, 7])) == 0
    assert table.stats().misses == stats.misses


@pytest.mark.parametrize("stage", range(3))
def test_a_lookup_that_comes_early_does_the_rest_itself(table, background, stage):
    table.prefetch(IDS[:30])
    for advance in (background.turn, background.read)[:stage]:
        advance()
    assert (table.lookup(IDS[:30]) == vectors_for(IDS[:30], 2)).all()
    background.settle()
    assert table.stats().prefetched == 30


def update(table, clock):
    table.update([1], [[-1, -1]])


def assign(table, clock):
    table.assign([1], [[7, 7]])


def delete(table, clock):
    table.delete([1])


def expire(table, clock):
    clock.now += 11
    assert table.evict() == 1000


def delete_and_return(table, clock):
    table.delete([1])
    table.lookup([1])


def negate(vector):
    vector[0] = -vector[0]


def transform(table, clock):
    table.transform(negate)


def roll_back(table, clock):
    table.store.commit(keep="before")
    update(table, clock)
    table.store.commit()
    table.store.rollback("before")


@pytest.mark.parametrize("demoted", [False, True])
@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize(
    "change", [update, assign, delete, expire, delete_and_return, transform, roll_back]
)
def test_a_row_that_changes_while_it_is_read_stays_changed(
    table, clock, background, change, read_first, demoted
):
    table.prefetch([1, 2])
    background.turn()
    if read_first:
        background.read()
    change(table, clock)
    if demoted:
        table.store.table("t", demote_after_secs=0)
        clock.now += 1
        table.store.commit()
        assert table.stats().cached_rows == 0
    expected = contents(table)
    background.settle()
    vectors = table.lookup([1, 2], train=False).tolist()
    assert vectors == [expected.get(i, {"vector": [0, 0]})["vector"] for i in (1, 2)]
    assert contents(table) == expected


def test_an_id_that_was_found_absent_costs_no_second_read(table, background, monkeypatch):
    asked, read = [], DiskTable.read_here
    monkeypatch.setattr(DiskTable, "read_here", lambda c, ids: asked.extend(ids) or read(c, ids))
    table.prefetch([-1, -2])
    background.settle()
    table.lookup([-1, -2, -3])
    assert asked == [-2, -1, -3]


def test_an_id_that_was_found_absent_and_then_stored_is_read(table, clock, background):
    table.prefetch([-1])
    background.settle()
    table.assign([-1], [[3, 4]])
    table.store.table("t", demote_after_secs=0)
    clock.now += 1
    table.evict()
    assert table.stats().cached_rows == 0
    assert table.lookup([-1]).tolist() == [[3, 4]]


def test_waiting_counters_are_fetched_too(store, background):
    table = store.table("t", 2, capacity=8, admission=es.admit.MinCount(2))
    for part in np.split(IDS[:80], 10):
        table.lookup(part)
    table.prefetch(IDS[:4])
    background.settle()
    assert reads_of(table, lambda: table.lookup(IDS[:4])) == 0
    assert len(table) == table.stats().prefetched == 4


def scan_past(table, start=100):
    """Cold ids, one call after another, which push out whatever is coldest."""
    for part in np.split(IDS[start : start + 400], 20):
        table.lookup(part)
        table.lookup(part)


@pytest.mark.parametrize("announced", [False, True])
def test_announced_rows_stay_until_their_lookup(table, background, announced):
    table.lookup(IDS[:10])
    if announced:
        table.prefetch(IDS[:5])  # however they are split, and cached or not
        table.prefetch(IDS[5:20])
        background.settle()
    scan_past(table)
    assert reads_of(table, lambda: table.lookup(IDS[:10])) == (0 if announced else 10)
    scan_past(table, 500)
    assert reads_of(table, lambda: table.lookup(IDS[:10])) == 10


def test_an_announcement_that_is_never_followed_lapses(table, background, monkeypatch):
    monkeypatch.setattr("emberstore.tiers.prefetch._PERIOD_CALLS", 10)
    for start in (0, 20, 40):
        table.prefetch(IDS[start : start + 20])
    table.prefetch([-1])
    background.settle()
    for _ in range(2):
        scan_past(table)
    assert reads_of(table, lambda: table.lookup(IDS[:60])) == 60
    assert not table._live().residency.prefetcher.active


@pytest.mark.parametrize("capacity", [4, 30, 100])
def test_deep_lookahead_reads_no_row_twice(store, background, capacity):
    table = store.table("t", 2, capacity=1)
    table.assign(IDS, vectors_for(IDS, 2))
    store.table("t", capacity=capacity)
    for ids in es.prefetched(np.split(IDS[100:900], 40), lambda ids: (table, ids), depth=12):
        background.settle()
        assert (table.lookup(ids) == vectors_for(ids, 2)).all()
        assert table.stats().cached_rows <= capacity
    assert 799 <= table.stats().disk_reads == table.stats().prefetched <= 800


@pytest.mark.parametrize(
    ("size", "depth", "landed"),
    [(10, 3, 2), (10, 1, 1), (20, 3, 1)],
    ids=["early", "near", "large"],
)
def test_rows_that_await_their_update_are_not_pushed_out(table, background, size, depth, landed):
    """The next batch lands beside them only if it is small, and enough is known to pay for that."""
    ids, *later = np.split(IDS[: size * (1 + depth)], 1 + depth)
    for batch in (ids, *later):
        table.prefetch(batch)
    table.lookup(ids)
    background.settle()
    assert table.stats().prefetched == landed * size
    assert reads_of(table, lambda: table.update(ids, np.ones((size, 2)))) == 0
    assert (table.lookup(ids) == vectors_for(ids, 2) - 1).all()


@pytest.mark.parametrize("tables", [1, 20])
def test_announcements_keep_to_their_share_of_the_buffer(path, background, tables):
    ids = np.arange(3000)
    with es.Store(path, disk_buffer="4MiB") as store:
        for number in range(tables):
            store.table(f"t{number}", 64, capacity=10).assign(ids, vectors_for(ids, 64))
        for table in store.tables.values():
            for _ in range(20):
                table.prefetch(ids)
        aheads = [table._live().residency.prefetcher for table in store.tables.values()]
        queued = [far.memory_bytes for ahead in aheads for far in ahead.announcements._far]
        assert len(queued) == 20 * tables
        assert 2**14 < sum(queued) <= 2**15
        background.settle()
        assert 2**14 < sum(ahead.announcements.horizon.size_bytes for ahead in aheads) <= 3 * 2**15
        read = sum(len(fetch.ids) for ahead in aheads for fetch in ahead._fetches if fetch.read)
        assert 2**17 < read * 288 <= 2**18
        assert 2**16 < sum(len(ahead._in_flight) for ahead in aheads) * 50 <= 2**17
        assert reads_of(store["t0"], lambda: store["t0"].lookup([2500])) <= read + 1
        assert (store["t0"].lookup(ids) == vectors_for(ids, 64)).all()
        prefetcher = store._session.engine().runtime
        for name in store.tables:
            store.drop(name)
        assert prefetcher.fetched.allowed("another") == 2**18
        background.settle()


def test_an_old_read_does_not_pass_for_the_new_one_of_the_same_id(table, clock, background):
    table.prefetch([1, 2])
    background.turn()
    background.read()
    table.transform(negate)
    table.prefetch([1])
    background.settle()
    assert table.lookup([1, 2]).tolist() == [[-1, 1.125], [-2, 2.125]]


def test_ctrl_c_while_announcements_lapse_lets_no_stale_row_in(table, background, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    table.prefetch([1])
    background.turn()
    with monkeypatch.context() as patch:
        patch.setattr("emberstore.tiers.prefetch._PERIOD_CALLS", 0)
        patch.setattr("emberstore.tiers.prefetch._PERIOD_CACHES", 0)
        patch.setattr("emberstore.cache.policy.lapse", interrupt)
        with pytest.raises(KeyboardInterrupt):
            table.lookup([999])
    table.assign([1], [[5, 5]])
    table.prefetch([3])
    background.settle()
    table.lookup([3])
    assert contents(table)[1]["vector"] == table.lookup(1).tolist() == [5, 5]
    assert table.stats().prefetched == 2


def test_a_caller_who_takes_over_a_read_holds_no_place(path, background, monkeypatch):
    """Ctrl-C could leave it held, and then every later call would wait for ever."""
    monkeypatch.delattr("emberstore.tiers.runtime.Runtime._counted_as_busy")
    with es.Store(path, threads=1) as store:
        table = store.table("t", 2, capacity=10)
        table.lookup(IDS)
        table.prefetch([1])
        table.lookup([1])
        assert table.stats().prefetched == 1


def test_a_child_that_is_forked_while_a_kernel_loads_can_load_its_own():
    run_python(
        """
        import os, signal, threading, emberstore as es
        from numba.core.compiler_lock import global_compiler_lock
        loading, forking = threading.Event(), threading.Event()
        def load():
            with global_compiler_lock:
                loading.set()
                forking.wait()
        threading.Thread(target=load).start()
        loading.wait()
        os.register_at_fork(before=forking.set)
        if not os.fork():
            signal.alarm(100)
            es.hash_ids(["a"])
            os._exit(0)
        assert os.wait()[1] == 0
        """
    )


def test_a_store_that_is_collected_on_its_own_thread_lets_go(path):
    stores = [es.Store(path)]
    queue = stores[0]._session.engine()._disk._buffers

    def collect():
        with queue._lock:
            stores.clear()

    thread = threading.Thread(target=collect, name="emberstore-prefetcher", daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()
    for closer in threading.enumerate():
        if closer.name == "closing emberstore":
            closer.join(60)
    es.Store(path).close()


def test_damage_is_raised_by_the_lookup_and_not_by_the_hint(table, path, background):
    table.store.close()
    (file,) = path.glob("commits/*/db/*.sst")
    flip_bit(file, 100)
    with es.Store(path) as store:
        store["t"].prefetch([0])
        background.settle()
        with pytest.raises(es.CorruptionError):
            store["t"].lookup([0])


def test_prefetch_does_not_wait_for_the_table(table):
    with table._lock:
        other = threading.Thread(target=table.prefetch, args=([1, 2],))
        other.start()
        other.join(60)
        assert not other.is_alive()


def test_bad_ids_and_a_closed_store_are_refused(table):
    with pytest.raises(TypeError, match="ids must be integers"):
        table.prefetch(np.array([1.5]))
    table.prefetch([])
    table.prefetch(IDS)
    table.store.close()
    with pytest.raises(es.ClosedError):
        table.prefetch([1])


def train(store, capacity, depth, between_calls=lambda: None):
    """What a run saw and left, and its table's figures."""
    rules = {"optimizer": es.optim.Adam(0.1), "admission": es.admit.MinCount(2)}
    table, rng = store.table("t", 8, capacity=capacity, **rules), np.random.default_rng(0)
    batches, seen = rng.zipf(1.1, (120, 1500)) % 30_000, []
    for step, ids in enumerate(es.prefetched(batches, lambda ids: {table: ids}, depth)):
        between_calls()
        seen.append(table.lookup(ids))
        between_calls()
        table.update(ids, seen[-1] + 1)
        if step % 7 == 0:
            table.delete(batches[(step + 2) % 120, :200])
            table.assign(batches[(step + 1) % 120, :200], seen[-1][:200])
    return np.array(seen), contents(table), table.stats()


@pytest.fixture(scope="module")
def all_in_memory():
    with es.Store(clock=Clock()) as reference:
        return train(reference, None, 0)


def share_prefetched(store, all_in_memory, *between_calls):
    """Of the reads of a run that must end as it does in memory."""
    seen, rows, stats = train(store, 3000, 5, *between_calls)
    expected_seen, expected_rows, expected_stats = all_in_memory
    assert (seen == expected_seen).all()
    assert (rows, stats.waiting) == (expected_rows, expected_stats.waiting)
    return stats.prefetched / stats.disk_reads


# The budget sets the share, and the threads do not, since a lookup does what they have not done.
# Ids in flight get 1/32 of the buffer at about 50 bytes each. With 4MiB that is 2,600, enough for
# the 2,200 records that six batches miss. With 1MiB it is 650, and the rest are not read ahead.
AMPLE, SCANT = 0.8, 0.5


@pytest.mark.parametrize(("disk_buffer", "least"), [("4MiB", AMPLE), ("1MiB", SCANT)])
@pytest.mark.parametrize("progress", ["settle", "turn", "read"])
def test_most_reads_are_made_ahead_however_far_the_threads_get(
    path, clock, background, all_in_memory, progress, disk_buffer, least
):
    """Between calls they do everything, or only the planning, or only the reads."""
    with es.Store(path, clock=clock, disk_buffer=disk_buffer) as store:
        assert share_prefetched(store, all_in_memory, getattr(background, progress)) > least


@pytest.mark.parametrize(
    ("options", "least"),
    [({}, AMPLE), ({"threads": 1}, AMPLE), ({"threads": 5, "disk_buffer": "1MiB"}, SCANT)],
)
def test_real_threads_change_no_bit(path, clock, all_in_memory, options, least):
    with es.Store(path, clock=clock, **options) as store:
        assert share_prefetched(store, all_in_memory) > least


def test_a_process_can_exit_with_reads_under_way(path):
    run_python(
        """
        import sys, numpy as np, emberstore as es
        table, ids = es.Store(sys.argv[1]).table("t", 8, capacity=1000), np.arange(200_000)
        table.lookup(ids)
        table.store.commit()
        for part in np.split(ids, 20):
            table.prefetch(part)
        table.lookup(ids[:10])
        """,
        path,
    )


class Announcements:
    def __init__(self):
        self.ids = []

    def prefetch(self, ids):
        self.ids.append(ids)


@pytest.mark.parametrize("depth", [0, 2, 9])
def test_prefetched_announces_depth_batches_ahead(depth):
    a, b = Announcements(), Announcements()
    batches = es.prefetched(iter(range(5)), lambda batch: {a: batch, b: -batch}, depth=depth)
    assert not a.ids
    assert [(batch, len(a.ids)) for batch in batches] == [
        (n, min(5, n + 1 + depth)) for n in range(5)
    ]
    assert (a.ids, b.ids) == ([0, 1, 2, 3, 4], [0, -1, -2, -3, -4])


def test_prefetched_takes_a_pair_or_several():
    table = Announcements()
    assert list(es.prefetched([1], lambda batch: (table, batch))) == [1]
    assert list(es.prefetched([2], lambda batch: [(table, batch), (table, 3)])) == [2]
    assert table.ids == [1, 2, 3]


@pytest.mark.parametrize("failing", ["source", "ids_of"])
def test_prefetched_gives_the_batches_before_an_error(failing):
    table, seen = Announcements(), []
    source = (n // (2 - n) * 0 + n if failing == "source" else n for n in range(5))
    with pytest.raises(ZeroDivisionError):
        seen.extend(es.prefetched(source, lambda n: (table, 1 // (2 - n))))
    assert seen == [0, 1]


def test_prefetched_refuses_bad_arguments():
    with pytest.raises(ValueError, match="depth"):
        es.prefetched([], len, depth=-1)
    with pytest.raises(TypeError, match="ids_of must be a function"):
        es.prefetched([], "ids")
    with pytest.raises(TypeError, match="ids_of must return"):
        next(es.prefetched([np.arange(3)], lambda batch: batch))


def test_ctrl_c_while_a_read_is_collected_leaves_no_ticket_behind(table, background, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    table.prefetch([1, 2])
    background.turn()
    with monkeypatch.context() as patch:
        patch.setattr("emberstore.tiers.prefetch.Prefetcher._finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            table.lookup([1, 2])
    assert (table.lookup([1, 2]) == vectors_for([1, 2], 2)).all()
    table.store._session.engine().check()
