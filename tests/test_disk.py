"""The disk tier: its queue, its memory budget and direct I/O."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.rocks import Database
from tests.support import vectors_for


@pytest.fixture
def gate(monkeypatch):
    """Background writes wait until this is set."""
    gate, write = threading.Event(), Database.write
    monkeypatch.setattr(Database, "write", lambda *call: (gate.wait(60), write(*call)))
    yield gate
    gate.set()


def test_reads_see_the_newest_queued_write(store, gate):
    table = store.table("t", 1, capacity=1)
    for value in (1, 2):
        table.assign([1, 2, 3], np.full((3, 1), value))
    table.delete([2])
    table.assign([4], [[4]])
    assert table.lookup([1, 2, 3], train=False).tolist() == [[2], [0], [2]]
    assert store._session.engine().disk.queue._parcels


def test_the_queue_holds_the_caller_back_at_its_bound(path, gate, monkeypatch):
    with es.Store(path, disk_buffer="1MiB") as store:
        table, ids = store.table("t", 64, capacity=1), np.arange(5000)
        queue, queued = store._session.engine().disk.queue, []
        has_room = queue._has_room

        def watch(parcel):
            queued.append(sum(waiting.size_bytes for waiting in queue._parcels))
            return has_room(parcel) or gate.set()  # writes start only once the queue is full

        monkeypatch.setattr(queue, "_has_room", watch)
        table.assign(ids, vectors_for(ids, 64))
        assert gate.is_set()
        assert 2**15 < max(queued) <= 2**20 / 16
        assert (table.lookup(ids) == vectors_for(ids, 64)).all()


def test_indexes_stay_within_the_budget_as_the_table_grows(path):
    def index_bytes(store):
        database = store._session.engine().disk.database
        (family,) = database._families.values()
        whole = family.passing.property_int_value("rocksdb.estimate-table-readers-mem")
        return database.paged, whole + database._block_cache.get_usage()

    ids = np.random.default_rng(0).permutation(400_000)  # about 1.1 MB of indexes and filters
    with es.Store(path, disk_buffer="1MiB") as store:
        table = store.table("t", 48, capacity=100)
        assert index_bytes(store)[0] is False
        for part in np.split(ids, 40):
            table.assign(part, vectors_for(part, 48))
        assert index_bytes(store)[0] is True
    with es.Store(path, disk_buffer="1MiB") as store:
        assert (store["t"].lookup(ids[::7], train=False) == vectors_for(ids[::7], 48)).all()
        paged, used = index_bytes(store)
        assert paged
        assert 2**17 < used < 1.1 * 2**19


def test_direct_io_reaches_the_files(path):
    path.mkdir()
    try:
        os.close(os.open(path.parent / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no direct I/O")
    ids = np.arange(3000)
    with es.Store(path, direct_io=True) as store:
        store.table("t", 8, capacity=10).assign(ids, vectors_for(ids, 8))
        store.commit()
        assert (store["t"].lookup(ids) == vectors_for(ids, 8)).all()
        flags = [
            int(Path("/proc/self/fdinfo", link.name).read_text().split()[3], 8)
            for link in Path("/proc/self/fd").iterdir()
            if link.resolve().match(f"{path}/work/*/*.sst")
        ]
        assert flags
        assert all(flag & os.O_DIRECT for flag in flags)
