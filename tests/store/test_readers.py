"""A reader's threads side by side, and the cache that it keeps through a refresh."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers import shared
from emberstore.tiers.disk import DiskTable
from tests.support import EDGE_IDS, Gates, flip_bit, vectors_for

IDS = np.arange(1, 2001)
PATIENCE_SECS = 120


@pytest.fixture
def table(store):
    table = store.table("t", 4, capacity=100)
    table.assign(IDS, vectors_for(IDS, 4))
    store.commit()
    return table


@pytest.fixture
def reader(table, path):
    with es.Store(path, read_only=True) as reader:
        yield reader


@pytest.fixture
def reads(monkeypatch):
    """The ids that are read from disk."""

    def read(disk, ids, real=DiskTable.read_here):
        noted.extend(ids.tolist())
        return real(disk, ids)

    noted = []
    monkeypatch.setattr(DiskTable, "read_here", read)
    return noted


def check(store):
    with store._session.whole() as engine:
        engine.check()


def cached_ids(store):
    rows = store._session.engine().tables["t"].residency.rows
    return rows.records["id"][: rows.size].copy()


class Stop:
    """Holds the first thread that comes to the end of a function, until `go` is set."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.go = threading.Event(), threading.Event()
        real = getattr(owner, name)

        def stopping(*arguments):
            result = real(*arguments)
            if not self.reached.is_set():
                self.reached.set()
                assert self.go.wait(PATIENCE_SECS)
            return result

        monkeypatch.setattr(owner, name, stopping)

    def start(self, pool, *call):
        future = pool.submit(*call)
        assert self.reached.wait(PATIENCE_SECS)
        return future


@pytest.mark.parametrize("capacity", [7, 300, None])
@pytest.mark.parametrize(
    "settings", [{}, {"padding_id": 0, "fallback_id": -7}, {"dtype": "int8", "padding_id": 0}]
)
def test_a_reader_answers_and_counts_as_a_writer_that_evaluates(store, path, capacity, settings):
    store.table("t", 4, **settings).assign(IDS[:200], vectors_for(IDS[:200], 4))
    store.close()
    rng = np.random.default_rng(0)
    with es.Store(path) as writer, es.Store(path, read_only=True) as reader:
        ours, theirs = (each.table("t", capacity=capacity) for each in (reader, writer))
        for size, low, high in [(0, 1, 2), (50, 1, 30), (9000, -9, 220)] * 2 + [(99, -9, 220)]:
            ids, offsets = rng.integers(low, high, size), [0, size // 3, size // 3, size]
            bags = {"mode": "mean", "weights": rng.random(size), "return_found": True}
            found, expected = (
                [
                    *each.lookup(ids, train=False, return_found=True),
                    *each.pool(ids, offsets, train=False, **bags),
                    *each.store.lookup({"t": ids[::-1]}, train=False, return_found=True)["t"],
                ]
                for each in (ours, theirs)
            )
            assert all(map(np.array_equal, found, expected))
        check(reader)
        counted = ["unknown_ids"] + ["hits", "misses", "disk_reads"] * (capacity != 7)
        for name in counted:
            assert getattr(ours.stats(), name) == getattr(theirs.stats(), name) > 0, name


def test_lookups_go_on_beside_one_that_is_reading_the_cache(reader, monkeypatch):
    table = reader["t"]
    table.lookup(IDS[:50])
    stop = Stop(monkeypatch, shared, "_look_up")
    with ThreadPoolExecutor(2) as pool:
        held = stop.start(pool, table.lookup, IDS[:50])
        for call in (table.lookup, lambda ids: reader.lookup({"t": ids})["t"]):
            assert (
                pool.submit(call, IDS[:9]).result(PATIENCE_SECS) == vectors_for(IDS[:9], 4)
            ).all()
        stop.go.set()
        assert (held.result() == vectors_for(IDS[:50], 4)).all()


@pytest.mark.parametrize("meanwhile", ["misses", "refresh"])
def test_others_go_on_beside_a_lookup_that_is_reading_the_disk(
    table, reader, monkeypatch, meanwhile
):
    reader["t"].lookup(IDS[:20])
    stop = Stop(monkeypatch, DiskTable, "read")
    with ThreadPoolExecutor(1) as pool:
        held = stop.start(pool, reader["t"].lookup, IDS[:60])
        reader["t"].lookup(IDS[40:400])  # this takes some of its hits, and brings some misses
        if meanwhile == "refresh":
            table.assign(IDS, -vectors_for(IDS, 4))
            table.store.commit()
            assert reader.refresh()
        stop.go.set()
        assert (held.result() == vectors_for(IDS[:60], 4)).all()
    check(reader)


def test_a_close_waits_for_the_lookups_under_way(reader, monkeypatch):
    stop, engine = Stop(monkeypatch, DiskTable, "read"), reader._session.engine()
    with ThreadPoolExecutor(2) as pool:
        held = stop.start(pool, reader["t"].lookup, IDS)
        closing = pool.submit(reader.close)
        with pytest.raises(TimeoutError):
            closing.result(0.2)
        assert engine.is_open
        stop.go.set()
        closing.result()
        with pytest.raises(es.ClosedError):
            held.result()


def test_a_handler_in_the_middle_of_a_lookup_can_describe_but_not_look_up(reader, monkeypatch):
    def interrupted(*arguments, real=shared._look_up):
        monkeypatch.undo()
        for call in (lambda: table.lookup(IDS), lambda: reader.lookup({"t": IDS}), reader.close):
            with pytest.raises(es.StorageError, match="halfway through another call"):
                call()
        seen.append((len(table), reader.step))
        return real(*arguments)

    table, seen = reader["t"], []
    monkeypatch.setattr(shared, "_look_up", interrupted)
    assert (table.lookup(IDS) == vectors_for(IDS, 4)).all()
    assert seen == [(len(IDS), None)]


@pytest.mark.parametrize("options", [{}, {"memory": 2**20 + 20_000, "disk_buffer": 2**20}])
def test_threads_that_miss_through_refreshes_get_whole_commits(table, path, options):
    def look_up(seed):
        rng, steps = np.random.default_rng(seed), set()
        while not done.is_set():
            ids = np.append(IDS[::100], rng.choice(IDS[: 60 * 4**seed], 40))
            vectors = reader["t"].lookup(ids) - vectors_for(ids, 4)
            steps.add(step := vectors[0, 0])
            assert (vectors == step * (ids % 10 == 1)[:, None]).all()
        return len(steps)

    done = threading.Event()
    with es.Store(path, read_only=True, **options) as reader, ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(look_up, seed) for seed in range(3)]
        try:
            for step in range(1, 13):
                table.assign(IDS[::10], vectors_for(IDS[::10], 4) + step)
                table.store.commit()
                assert reader.refresh()
                check(reader)
        finally:
            done.set()
        assert max(job.result() for job in jobs) > 1


@pytest.mark.parametrize("listed", [0, 0.5, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_a_carried_cache_is_right_after_any_history(
    store, path, tmp_path, monkeypatch, listed, seed
):
    monkeypatch.setattr("emberstore.tiers.carrying._LISTED_PER_CACHED", listed)
    monkeypatch.setattr("emberstore.tiers.carrying._LISTED_PER_STORED", 1000)
    monkeypatch.setattr("emberstore.tiers.carrying._SLOTS_PER_HOLD", 16)
    rng, every = np.random.default_rng(seed), np.append(IDS[:300], EDGE_IDS)
    table = store.table("t", 2, capacity=20, admission=es.admit.MinCount(3))
    table.assign(every[::2], rng.random((len(every[::2]), 2)))
    store.commit(keep="start")
    store.snapshot(tmp_path / "start")
    changes = [
        lambda ids: table.assign(ids, rng.random((len(ids), 2))),
        table.delete,
        table.lookup,
        lambda ids: (table.delete(ids), table.lookup(ids)),  # a counter takes the place of a row
        lambda ids: (table.delete(ids), store.compact()),  # no file says that they were deleted
        lambda _: store.rollback("start"),
        lambda _: store.restore(tmp_path / "start"),
    ]
    with es.Store(path, read_only=True) as reader:
        served = reader.table("t", capacity=100)
        for number in [*range(len(changes)), *rng.integers(len(changes), size=8)]:
            served.lookup(rng.choice(every, 150))
            before = cached_ids(reader)
            for change in (changes[number], changes[0])[: rng.integers(1, 3)]:
                change(rng.choice(every, 20))
                store.commit()
            assert reader.refresh()
            check(reader)
            assert set(cached_ids(reader)) == set(before[table.contains(before)])
            assert served.rows(every) == table.rows(every)


@pytest.mark.parametrize("through_a_feed", [False, True])
def test_a_refresh_reads_only_the_cached_rows_that_changed(table, tmp_path, reads, through_a_feed):
    def send():
        table.store.commit()
        table.store.publish(tmp_path / "feed", with_state=False)
        follower.pull(tmp_path / "feed")

    with es.Store(tmp_path / "follower") as follower:
        send()
        with es.Store((follower if through_a_feed else table.store).path, read_only=True) as reader:
            reader.table("t", capacity=1500).lookup(IDS[:1000])
            (former,) = (t.residency for t in reader._session.engine().tables.values())
            memory, (index,) = former.rows.pages, [f.sst.index for f in former.disk._family.files]
            table.assign([5, 6, 1999, 5000], np.zeros((4, 4)))
            table.delete([7])
            send()
            reads.clear()
            assert reader.refresh()
            assert not reader["t"].lookup([5, 6]).any()
            assert (reader["t"].lookup(IDS[7:1000]) == vectors_for(IDS[7:1000], 4)).all()
            assert reads == [5, 6, 7]
            (present,) = (t.residency for t in reader._session.engine().tables.values())
            assert present.rows.pages is memory
            assert [f.sst.index for f in present.disk._family.files if f.has_records][-1] is index
            assert index is not None


@pytest.mark.parametrize("listed", [0, 2])
def test_a_row_that_is_cached_during_a_refresh_is_not_served_stale(
    table, reader, monkeypatch, listed
):
    monkeypatch.setattr("emberstore.tiers.carrying._LISTED_PER_CACHED", listed)
    reader["t"].lookup(IDS[:10])
    table.assign([500], [[9] * 4])
    table.store.commit()
    monkeypatch.setattr(reader._coordinator, "conclude", lambda _: reader["t"].lookup([500, 600]))
    reader.refresh()
    assert set(cached_ids(reader)) == {*IDS[:10], 600}
    assert reader["t"].lookup(500).tolist() == [9] * 4


@pytest.mark.parametrize("listed", [0, 2])
def test_a_table_that_was_all_cached_stays_so_while_it_has_room(table, reader, monkeypatch, listed):
    monkeypatch.setattr("emberstore.tiers.carrying._LISTED_PER_CACHED", listed)
    reader.table("t", capacity=2050).lookup(IDS)
    for start, cached in ((3000, 2030), (4000, 2050)):
        table.assign(start + IDS[:30], np.ones((30, 4)))
        table.store.commit()
        reader.refresh()
        assert reader["t"].stats().cached_rows == cached
        check(reader)


def test_more_changes_than_disk_buffer_holds_warm_a_second_cache(store, path):
    table = store.table("t", 256)
    table.assign(IDS[:600], np.zeros((600, 256)))
    store.commit()
    with es.Store(path, read_only=True, disk_buffer="1MiB") as reader:
        reader["t"].lookup(IDS[:500])
        for value, (count, second) in enumerate([(300, False), (400, True)], 1):
            former = reader._session.engine().tables["t"].residency.rows
            table.assign(IDS[:count], np.full((count, 256), value))
            store.commit()
            reader.refresh()
            assert (former.size, reader["t"].stats().cached_rows) == (500 * second, 500)
            assert (reader["t"].lookup(IDS[:count]) == value).all()


def test_a_pinned_commit_stays_right_once_its_cache_is_taken(table, reader):
    reader["t"].prefetch(IDS[:50])
    reader["t"].lookup(IDS[:20])
    with reader.pinned():
        table.assign(IDS[:30], np.zeros((30, 4)))
        table.store.commit()
        reader.refresh()
        assert (reader["t"].lookup(IDS[:50]) == vectors_for(IDS[:50], 4)).all()
    assert not reader["t"].lookup(IDS[:30]).any()
    check(reader)


def test_a_snapshot_that_starts_during_a_refresh_keeps_its_rows(
    table, reader, tmp_path, monkeypatch
):
    def start_snapshot(_):
        monkeypatch.setattr(reader._coordinator, "conclude", lambda *_: None)
        started.append(reader.snapshot(tmp_path / "snapshot", wait=False))

    gates, started = Gates(monkeypatch), []
    reader.table("t", capacity=None).lookup(IDS)
    table.assign(IDS[:30], np.zeros((30, 4)))
    table.store.commit()
    monkeypatch.setattr(reader._coordinator, "conclude", start_snapshot)
    reader.refresh()
    gates.finish(started[0]).result()
    table.store.restore(tmp_path / "snapshot")
    assert (table.lookup(IDS, train=False) == vectors_for(IDS, 4)).all()


def test_a_reader_can_leave_a_commit_whose_files_are_damaged(table, reader, path, monkeypatch):
    for name in ("_LISTED_PER_CACHED", "_LISTED_PER_STORED"):
        monkeypatch.setattr(f"emberstore.tiers.carrying.{name}", 1000)
    reader.table("t", capacity=None).lookup(IDS)
    table.assign(IDS[:30], np.zeros((30, 4)))
    table.store.compact()
    table.store.commit()
    for file in path.glob("commits/*1/db/*.sst"):
        flip_bit(file, 100)
    assert reader.refresh()
    check(reader)
    assert not reader["t"].lookup(IDS[:30]).any()
