"""Many reads in flight from one thread: direct ones, and those that miss the page cache."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import emberstore as es
from emberstore._base import aio
from emberstore.tiers.disk.sst.file import SstFile
from emberstore.tiers.runtime import Resources
from tests.support import vectors_for

IDS = np.random.default_rng(0).integers(-(2**63), 2**63, 6000)


def read_back(store, dim):
    """Each id's newest vector from among three runs, and zeros for ids without one."""
    ids = IDS[: 400_000 // dim]
    table, expected = store.table("t", dim, capacity=10), np.zeros((len(ids), dim), np.float32)
    for run, part in enumerate([slice(0, None, 2), slice(0, None, 6), slice(0, None, 5)]):
        expected[part] = vectors_for(ids[part], dim) + run
        table.assign(ids[part], expected[part])
        store.commit()
    table.delete(ids[::7])
    expected[::7] = 0
    store.commit()
    return table, ids, expected


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("dim", [3, 64, 8192])
@pytest.mark.parametrize("queue", ["real", "none", "refusing"])
def test_every_way_to_read_finds_the_newest_rows(path, monkeypatch, queue, dim, in_memory):
    if queue != "real":
        number = aio.NO_QUEUE if queue == "none" else 4096  # Linux knows no such queue
        monkeypatch.setattr(aio, "borrowed_queue", lambda: contextlib.nullcontext(number))
        monkeypatch.setattr(aio, "is_available", lambda: queue != "none")
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    with es.Store(path, direct_io=True) as store:
        table, ids, expected = read_back(store, dim)
        monkeypatch.delattr(SstFile, "check_all_blocks")  # a search that fails calls it
        for _ in range(3):
            assert (table.lookup(ids, train=False) == expected).all()


@pytest.mark.skipif(not aio.is_available(), reason="needs Linux's asynchronous reads")
def test_signals_do_not_end_the_wait_for_reads(path, monkeypatch):
    monkeypatch.setattr(Resources, "readers", 1)  # so that this thread does them all
    caught = []
    with es.Store(path, direct_io=True) as store:
        table, ids, expected = read_back(store, 64)
    with es.Store(path, direct_io=True, read_only=True) as store:
        table = store.table("t", 64, capacity=10)
        monkeypatch.delattr(SstFile, "check_all_blocks")  # a search that fails calls it
        before = signal.signal(signal.SIGALRM, lambda *_: caught.append(1))
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
            found = table.lookup(ids)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
    assert caught
    assert (found == expected).all()


@pytest.mark.skipif(not aio.is_available(), reason="needs Linux's asynchronous reads")
def test_queues_are_used_again_and_never_shared():
    with aio.borrowed_queue() as first, aio.borrowed_queue() as second:
        assert first != second
    with aio.borrowed_queue() as third:
        assert third in (first, second)


def queues_left():
    """Those that Linux holds for this process, once the freeing that has begun is done."""
    for thread in threading.enumerate():
        if thread.name == "emberstore-aio":
            thread.join()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split("-")[0], 16) for line in lines if "/[aio]" in line}


@pytest.mark.skipif(not aio.is_available(), reason="needs Linux's asynchronous reads")
def test_a_close_frees_the_queues_but_for_those_in_use(path, monkeypatch):
    destroyers, succeeds = set(), aio._succeeds

    def noting(call, *numbers):
        if call == aio._DESTROY:
            destroyers.add(threading.current_thread())
        return succeeds(call, *numbers)

    monkeypatch.setattr(aio, "_succeeds", noting)
    with aio.borrowed_queue() as in_use:  # as by another store's read
        with es.Store(path, direct_io=True) as store:
            table, ids, expected = read_back(store, 64)
            assert (table.lookup(ids, train=False) == expected).all()
            assert queues_left() > {in_use}
        assert queues_left() == {in_use}
    with es.Store(path, direct_io=True, read_only=True) as store:
        assert (store["t"].lookup(ids) == expected).all()
    assert not queues_left()
    assert threading.current_thread() not in destroyers


@pytest.mark.skipif(not aio.is_available(), reason="needs Linux's asynchronous reads")
def test_no_queues_pile_up_where_a_sandbox_forbids_waiting(monkeypatch):
    before = queues_left()
    monkeypatch.setattr(aio, "_GET_EVENTS", -1)
    monkeypatch.setattr(aio, "_idle", [])
    monkeypatch.setattr(aio, "_usable", True)
    for _ in range(3):
        with aio.borrowed_queue() as queue:
            assert queue == aio.NO_QUEUE
    assert queues_left() == before


def test_a_damaged_block_among_many_raises(path):
    with es.Store(path, direct_io=True) as store:
        table = store.table("t", 64, capacity=10)
        table.assign(IDS, vectors_for(IDS, 64))
        store.commit()
        (file,) = path.glob("work/*/*.sst")
        with file.open("r+b") as opened:
            opened.seek(file.stat().st_size // 2)
            opened.write(b"damage")
        with pytest.raises(es.CorruptionError):
            table.lookup(IDS, train=False)
        store.close(commit=False)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache")
def test_rows_that_have_left_the_page_cache(store, path):
    table, ids, expected = read_back(store, 64)
    for file in path.glob("work/*/*.sst"):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert (table.lookup(ids, train=False) == expected).all()
