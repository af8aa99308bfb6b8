"""The disk tier: its write buffers, its memory budget and direct I/O."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk.rocks import Database
from emberstore.tiers.runtime import Resources
from tests.support import contents, vectors_for
from tests.tiers.disk.support import Merges


@pytest.fixture
def gate(monkeypatch):
    """Background writes wait until this is set."""
    gate, ingest = threading.Event(), Database.ingest
    monkeypatch.setattr(Database, "ingest", lambda *a, **k: (gate.wait(60), ingest(*a, **k)))
    yield gate
    gate.set()


def test_reads_see_the_newest_waiting_write(store, gate):
    table, queue = store.table("t", 1, capacity=1), store._session.engine()._disk._buffers
    for value in (1, 2):
        table.assign([1, 2, 3, 4], np.full((4, 1), value))
        with queue._lock:
            queue._seal(*queue._open)
    table.delete([2])
    table.assign([4, 5], [[4], [5]])
    table.lookup([6, 7])
    assert table.lookup([1, 2, 3, 4], train=False).tolist() == [[2], [0], [2], [4]]
    assert (len(queue._sealed), len(queue._open)) == (2, 1)
    gate.set()
    assert [contents(table)[i]["vector"] for i in (1, 3, 4)] == [[2], [2], [4]]


@pytest.mark.parametrize("tables", [1, 20])
def test_the_buffers_hold_the_caller_back_at_their_bound(path, gate, monkeypatch, tables):
    with es.Store(path, disk_buffer="1MiB") as store:
        ids, queue, held = np.arange(100), store._session.engine()._disk._buffers, []
        wait = queue._changed.wait

        def watch(*timeout):
            if threading.current_thread() is threading.main_thread():
                buffers = [*queue._open.values(), *queue._sealed]
                held.append(sum(8 * c._used for b in buffers for c in b.spaces.values()))
                gate.set()  # writes start only once the buffers are full
            return wait(*timeout)

        monkeypatch.setattr(queue._changed, "wait", watch)
        for part in range(40):
            table = store.table(f"t{part % tables}", 64, capacity=1)
            table.assign(ids + 100 * part, vectors_for(ids + 100 * part, 64))
        assert 2**20 / 4 < max(held) <= 2**20 * 3 / 8
        assert (table.lookup(ids + 3900) == vectors_for(ids + 3900, 64)).all()


def test_indexes_stay_within_the_budget_as_tables_grow(path, monkeypatch):
    monkeypatch.setattr(Resources, "write_bytes", 8 << 20)  # fewer files, each of which is synced

    def held_bytes(store):
        return store._session.engine()._disk._catalog.held_bytes

    ids = np.arange(200_000)  # about 1 MB of indexes and filters in all
    with es.Store(path, disk_buffer="1MiB") as store:
        for part in np.split(ids, 20):
            for name in "ab":
                store.table(name, 48, capacity=100).assign(part, vectors_for(part, 48))
                assert held_bytes(store) <= 2**19
    with es.Store(path, disk_buffer="1MiB") as store:
        for name in "aba":
            assert (store[name].lookup(ids[::7], train=False) == vectors_for(ids[::7], 48)).all()
        assert 2**18 < held_bytes(store) <= 2**19
        store.drop("a")
        store.drop("b")
        assert held_bytes(store) == 0


@pytest.mark.parametrize("direct", [False, True])
def test_direct_io_passes_the_page_cache_by(path, direct):
    def device_bytes():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    path.mkdir()
    try:
        (path.parent / "probe").write_bytes(bytes(4096))
        before, probe = device_bytes(), os.open(path.parent / "probe", os.O_RDONLY | os.O_DIRECT)
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no direct I/O")
    memory = np.empty(8192, np.uint8)
    os.readv(probe, [memory[-memory.ctypes.data % 4096 :][:4096]])
    os.close(probe)
    if device_bytes() == before:
        pytest.skip("this filesystem has no device whose reads are counted")
    ids = np.arange(3000)
    with es.Store(path, direct_io=direct) as store:
        store.table("t", 200, capacity=1).assign(ids, vectors_for(ids, 200))
        store.commit()
        store["t"].lookup(ids, train=False)
        before = device_bytes()
        assert (store["t"].lookup(ids, train=False) == vectors_for(ids, 200)).all()
        assert (device_bytes() - before > 3000 * 800) == direct


def merges_of(store):
    return Merges(store._session.engine()._disk._database)


def test_old_versions_of_a_small_table_do_not_pile_up(store):
    ids, table, peaks, rests = np.arange(2000), store.table("t", 64), [], []
    merges = merges_of(store)
    merges.hold()
    for _ in range(12):
        table.lookup(ids)
        store.commit()
        peaks.append(table.stats().disk_bytes)
        merges.catch_up()
        rests.append(table.stats().disk_bytes)
    assert max(peaks) < 3.1 * peaks[0]
    # Each commit writes a copy of the table, and the third copy sets off a merge of them all.
    assert [size / peaks[0] for size in rests] == pytest.approx([1, 2] * 6, rel=0.03)


# A table of this dimension takes 306 bytes a row in a file, and a write buffer makes a file of
# 3/16 MiB. So it may have 3 + 1.15 * 60% * 306 * rows / (3/16 MiB) runs, and at most 40.
@pytest.mark.parametrize(("rows", "runs"), [(500, 3), (20_000, 24), (60_000, 40)])
def test_a_large_table_is_merged_later(path, rows, runs):
    ids, peaks, rests = np.arange(rows), [], []
    with es.Store(path, disk_buffer="1MiB") as store:
        table = store.table("t", 64, capacity=10)
        table.lookup(ids)
        store.commit()
        merges = merges_of(store)
        merges.hold()
        merges.merge_all()
        for _ in range(runs - 1):
            table.lookup(ids[:100])
            store.commit()
            peaks.append(merges.runs())
            merges.catch_up()
            rests.append(merges.runs())
    assert peaks == list(range(2, runs + 1))
    assert rests == [*peaks[:-1], 2]  # only the last commit sets off a merge, of the small runs


def test_commits_of_rising_ids_do_not_leave_a_file_each(store):
    table = store.table("t", 4)
    merges = merges_of(store)
    for step in range(30):
        table.lookup(np.arange(10) + 10 * step)
        store.commit()
        merges.wait_for_runs(3)
        assert len(merges.files()) <= 3  # files that did not overlap would all join one run
    assert len(contents(table)) == 300
