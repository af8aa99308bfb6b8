"""The disk tier: its write buffers, its memory budget and direct I/O."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.disk.write_buffer import WriteBuffers
from emberstore.tiers.runtime import Resources
from tests.support import contents, vectors_for


@pytest.fixture
def gate(monkeypatch):
    """Background writes wait until this is set."""
    gate, write = threading.Event(), WriteBuffers._write
    monkeypatch.setattr(WriteBuffers, "_write", lambda *call: gate.wait(60) and write(*call))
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


def test_a_view_has_the_writes_that_waited_at_its_moment_and_no_later_ones(store, gate):
    table, views = store.table("t", 1, capacity=1), []
    for value in (1, 2, 3):
        table.assign([value, 5, 6, 7], np.full((4, 1), value))
        table._live().residency.flush()
        views.append(table._live().residency.disk.freeze())
    table.delete([1, 5])
    gate.set()
    store.drop("t")
    for value, view in enumerate(views, 1):
        (chunk,) = view.scan()
        assert chunk.rows["vector"][:, 0].tolist() == [*range(1, value + 1), value, value, value]
        assert view.read(np.array([5, 4])).rows["vector"].tolist() == [[value]]
    store.close()
    with pytest.raises(es.ClosedError):
        views[0].read(np.array([5]))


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
