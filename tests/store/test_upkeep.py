"""Snapshots, evictions and compactions in the background, each stopped where a test wants it."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore.format.snapshot import writer
from emberstore.store.tasks import Task
from emberstore.tiers.disk import DiskTable, DiskView
from emberstore.tiers.engine import Engine
from emberstore.tiers.frozen import Preserved
from emberstore.tools.cli import main
from tests.support import (
    Clock,
    Gates,
    arrow_files,
    column,
    contents,
    handling,
    in_small_slices,
    run_python,
)

IDS = np.arange(60)
CAPACITIES = pytest.mark.parametrize("capacity", [7, None])


@pytest.fixture
def gates(monkeypatch, store):
    in_small_slices(monkeypatch)
    return Gates(monkeypatch)


def filled(store, capacity=7, name="t", **rules):
    table = store.table(
        name, 3, capacity=capacity, optimizer=es.optim.Adagrad(0.5), max_cold_secs=10, **rules
    )
    table.update(IDS, table.lookup(IDS))
    return table


def half_expired(store, clock, capacity=7):
    table = filled(store, capacity)
    clock.now += 11
    table.lookup(IDS[30:])
    return table


def restored(folder):
    with es.Store() as other:
        other.restore(folder)
        return contents(other["t"])


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def fail_at_the_end(done, total):
    if done == total:
        full_disk()


def drafts(folder):
    return list(folder.glob(".*partial"))


@pytest.mark.parametrize("capacity", [5, 30, None])
@pytest.mark.parametrize("seed", range(2))
def test_a_run_gives_the_bits_and_files_of_one_that_blocks(tmp_path, gates, capacity, seed):
    def run(wait):
        rng, clock, seen, futures = np.random.default_rng(seed), Clock(), [], []
        with es.Store(tmp_path / f"store{wait}", clock=clock) as store:
            table, base = filled(store, capacity, admission=es.admit.MinCount(2)), None
            for step in range(90):
                ids, slices = rng.integers(0, 80, 12), rng.integers(0, 3)
                clock.now += rng.integers(-1, 4)
                seen.append(table.lookup(ids).tobytes())
                if step % 12 == 3:
                    seen.append(table.evict(wait=wait))
                    futures.append(seen[-1])
                table.update(ids, rng.standard_normal((12, 3)))
                seen.append(table.delete(rng.integers(0, 80, 2)))
                table.assign(rng.integers(0, 80, 1), [[1, 2, step]])
                seen.append(table.contains(rng.integers(0, 80, 3)).tolist())
                if step % 12 == 9:
                    folder = tmp_path / f"{wait}/{step}"
                    futures.append(store.snapshot(folder, base=base, wait=wait))
                    base = None if step == 45 else folder
                if step % 25 == 0:
                    futures.append(store.compact(wait=wait))
                if step % 19 == 0:
                    store.commit()
                for future in () if wait else futures:
                    gates.advance(future, slices)
            seen.append(contents(table))
        files = {folder.name: arrow_files(folder) for folder in (tmp_path / str(wait)).iterdir()}
        return [each.result() if hasattr(each, "result") else each for each in seen], files

    blocking = run(wait=True)
    assert run(wait=False) == blocking
    assert any("deleted" in name for name in blocking[1]["21"])


@pytest.mark.parametrize("capacity", [3000, None])
def test_with_no_gates_the_threads_race_to_the_same_files(tmp_path, monkeypatch, capacity):
    monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", 200)
    monkeypatch.setattr("emberstore.tiers.frozen._SLOTS_PER_HOLD", 100)

    def run(wait):
        rng, clock, counts = np.random.default_rng(0), Clock(), []
        with es.Store(tmp_path / f"store{wait}", clock=clock, disk_buffer="2MiB") as store:
            table, base = filled(store, capacity, admission=es.admit.MinCount(2)), None
            for step in range(100):
                clock.now += 0.5
                table.prefetch(ids := rng.integers(0, 20_000, 2000))
                table.update(ids, table.lookup(ids))
                counts.append(table.delete(rng.integers(0, 20_000, 100)))
                if step % 20 == 10:
                    store.snapshot(folder := tmp_path / f"{wait}/{step}", base=base, wait=wait)
                    counts.append(table.evict(wait=wait))
                    base = None if step == 50 else folder
            store.snapshot(tmp_path / f"{wait}/last")
        files = {folder.name: arrow_files(folder) for folder in (tmp_path / str(wait)).iterdir()}
        return [count if isinstance(count, int) else count.result() for count in counts], files

    assert run(wait=False) == run(wait=True)


@CAPACITIES
def test_a_snapshot_keeps_its_moment_and_its_settings(store, gates, tmp_path, capacity):
    table = filled(store, capacity)
    before = contents(table)
    table.update(IDS[:5], np.zeros((5, 3)))  # some rows are dirty again, with the same values
    token = table.state_token
    future = store.snapshot(tmp_path / "s", wait=False)
    table.optimizer.lr = 9
    table.update(IDS, table.lookup(IDS))
    table.transform(lambda vector: es.DELETE if vector[0] > 0 else None)
    store.table("t", capacity=2)
    store.commit(5, "later")
    assert (future.running(), future.cancel(), (tmp_path / "s").exists()) == (True, False, False)
    assert gates.finish(future).result() is None
    with es.Store() as other:
        other.restore(tmp_path / "s")
        assert (contents(other["t"]), other["t"].state_token) == (before, token)
        assert (other["t"].optimizer.lr, other.step, other.extra) == (0.5, None, None)
    assert not table._live().residency.rows.keepers


@CAPACITIES
@pytest.mark.parametrize("end", ["failure", "kill", "success"])
def test_a_base_changes_only_once_the_new_one_is_whole(store, gates, tmp_path, capacity, end):
    table = filled(store, capacity)
    store.snapshot(tmp_path / "0")
    table.lookup([1, 100, 101, 102])
    table.delete([2, 3])
    progress = fail_at_the_end if end == "failure" else None
    future = store.snapshot(tmp_path / "1", base=tmp_path / "0", progress=progress, wait=False)
    table.lookup([3, 4, 101, 200, 201])
    table.delete([3, 5, 100, 101, 200])
    store.commit()
    expected = contents(table)
    if end == "kill":
        for part in ("commits", "emberstore.head"):
            copy = shutil.copytree if part == "commits" else shutil.copy
            copy(store.path / part, tmp_path / "copy" / part)
    assert (gates.finish(future).exception() is None) == (end != "failure")
    with es.Store(tmp_path / "copy") if end == "kill" else store as going_on:
        if end != "failure":
            with pytest.raises(ValueError, match="base must be the last"):
                going_on.snapshot(tmp_path / "2", base=tmp_path / ("1" if end == "kill" else "0"))
        going_on.snapshot(tmp_path / "2", base=tmp_path / ("1" if end == "success" else "0"))
    assert (restored(tmp_path / "2"), drafts(tmp_path)) == (expected, [])


def test_a_delta_and_a_restore_wait_for_the_snapshot_that_they_name(store, gates, tmp_path):
    table = filled(store)
    first = store.snapshot(tmp_path / "0", wait=False)
    table.delete([1])
    second = store.snapshot(tmp_path / "1", base=tmp_path / "0", wait=False)
    assert (first.done(), second.done()) == (True, False)
    table.delete([2])
    store.restore(tmp_path / "1")
    assert (second.result(), len(table)) == (None, 59)


def test_the_later_of_two_snapshots_is_the_base_whichever_ends_last(store, gates, tmp_path):
    table = filled(store)
    first = store.snapshot(tmp_path / "0", wait=False)
    with pytest.raises(FileExistsError):
        store.snapshot(tmp_path / "0", wait=False)
    table.delete([1])
    store.snapshot(tmp_path / "1")
    table.delete([2])
    gates.finish(first).result()
    store.snapshot(tmp_path / "2", base=tmp_path / "1")
    assert [len(restored(tmp_path / name)) for name in "012"] == [60, 59, 58]


def test_resetting_the_optimizer_waits_for_a_snapshot_and_getting_a_table_does_not(
    store, gates, tmp_path
):
    filled(store)
    future = store.snapshot(tmp_path / "0", wait=False)
    table = filled(store)
    assert not future.done()
    store.table("t", optimizer=es.optim.Adam(), reset_optimizer=True)
    store.snapshot(tmp_path / "1", base=tmp_path / "0")
    assert restored(tmp_path / "1") == contents(table)


def test_no_room_to_set_rows_aside_fails_the_snapshot_alone(store, gates, tmp_path, monkeypatch):
    table = filled(store, None)
    future = store.snapshot(tmp_path / "s", wait=False)
    monkeypatch.setattr(os, "pwrite", full_disk)
    table.lookup(IDS)
    with pytest.raises(es.StorageError, match="No space"):
        gates.finish(future).result()
    store.commit()
    assert (column(table, "count", IDS), drafts(tmp_path)) == ([2] * 60, [])


def test_what_is_refused_raises_from_the_call(store, tmp_path):
    table = filled(store)
    store.snapshot(tmp_path / "s")
    for error, call in (
        (FileExistsError, lambda: store.snapshot(tmp_path / "s", wait=False)),
        (ValueError, lambda: store.snapshot(tmp_path / "x/y", tables=["u"], wait=False)),
        (ValueError, lambda: store.compact(["u"], wait=False)),
        (TypeError, lambda: store.compact("t")),
        (TypeError, lambda: store.compact(wait="no")),
        (TypeError, lambda: table.evict(wait=None)),
    ):
        with pytest.raises(error):
            call()
    store.commit()
    assert (store._session.tasks.all, (tmp_path / "x").exists()) == ((), False)
    with es.Store(store.path, read_only=True) as reader:
        for call in (reader.compact, reader["t"].evict):
            with pytest.raises(es.ReadOnlyError):
                call(wait=False)


@pytest.mark.parametrize("call", ["commit", "close"])
@pytest.mark.parametrize("collected", [False, True])
def test_a_failure_that_nobody_collected_is_raised_once_after_committing(
    store, gates, tmp_path, call, collected
):
    filled(store)
    future = gates.finish(store.snapshot(tmp_path / "s", progress=fail_at_the_end, wait=False))
    store.snapshot(tmp_path / "other")
    if collected:
        assert isinstance(future.exception(), es.StorageError)
    else:
        with pytest.raises(es.BackgroundError, match="No space") as raised:
            getattr(store, call)()
        assert isinstance(raised.value.__cause__, es.StorageError)
        assert store.closed == (call == "close")
        assert tools.inspect(store.path).tables["t"].rows == 60
    getattr(store, call)()


def start_all(store, table, folder):
    return [
        store.snapshot(folder / "s", tables=["t"], wait=False),
        table.evict(wait=False),
        store.compact(["t"], wait=False),
    ]


def test_close_waits_for_all(store, clock, gates, tmp_path):
    futures = start_all(store, half_expired(store, clock), tmp_path)
    store.close()
    assert [future.result(0) for future in futures] == [None, 30, None]
    with es.Store(store.path) as store:
        store.snapshot(tmp_path / "delta", base=tmp_path / "s")
    assert [len(restored(tmp_path / name)) for name in ("s", "delta")] == [60, 30]


@pytest.mark.parametrize("slices", [0, 2])
@pytest.mark.parametrize("call", ["rollback", "restore", "drop", "close"])
def test_these_cancel_the_work_on_their_tables(store, clock, gates, tmp_path, call, slices):
    table = half_expired(store, clock)
    before = contents(table)
    store.snapshot(tmp_path / "0")
    filled(store, name="u")
    store.commit()
    futures = start_all(store, table, tmp_path)
    other = store.snapshot(tmp_path / "u", tables=["u"], wait=False)
    for future in futures[:2]:
        gates.advance(future, slices)
    arguments = {"restore": [tmp_path / "0"], "drop": ["t"], "close": [False]}.get(call, [])
    getattr(store, call)(*arguments)
    assert all(future.cancelled() for future in futures)
    with pytest.raises(CancelledError):
        futures[0].result()
    assert gates.finish(other).cancelled() == (call in ("rollback", "close"))
    assert ((tmp_path / "s").exists(), drafts(tmp_path)) == (False, [])
    store.close()
    with es.Store(store.path) as store:
        if call == "drop":
            assert list(store.tables) == ["u"]
        else:
            store.snapshot(tmp_path / "1", base=tmp_path / "0", tables=["t"])
            assert contents(store["t"]) == restored(tmp_path / "1") == before


def test_a_refused_rollback_or_restore_cancels_nothing(store, clock, gates, tmp_path):
    future = half_expired(store, clock).evict(wait=False)
    for call in (store.rollback, lambda: store.restore(tmp_path / "absent")):
        with pytest.raises(ValueError, match=r"nothing to roll back|no snapshot"):
            call()
    assert gates.finish(future).result() == 30


def test_a_rollback_that_fails_leaves_no_half_of_a_sweep_in_use(store, clock, gates, monkeypatch):
    table = half_expired(store, clock)
    store.commit()
    gates.advance(table.evict(wait=False), 3)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_open_at", full_disk)
        with pytest.raises(es.StorageError, match="No space"):
            store.rollback()
    with pytest.raises(es.StorageError, match="cancelled an evict"):
        store.commit()
    store.rollback()
    assert len(table) == 60


def test_a_cancellation_does_not_wait_for_a_progress_function_for_ever(store, tmp_path):
    filled(store)
    store.commit()
    inside, go = threading.Event(), threading.Event()
    future = store.snapshot(
        tmp_path / "s", progress=lambda *_: inside.set() or go.wait(), wait=False
    )
    assert inside.wait(60)
    store.rollback()
    go.set()
    with pytest.raises(CancelledError):
        future.result(60)
    assert ((tmp_path / "s").exists(), drafts(tmp_path)) == (False, [])


@CAPACITIES
def test_an_id_that_returns_before_the_sweep_starts_anew(store, clock, gates, capacity):
    table = filled(store, capacity)
    first = es.Store().table("t", 3).lookup([1, 59])
    table.lookup([57, 58])
    clock.now += 11
    future = table.evict(wait=False)
    table.update([57, 58], np.ones((2, 3)))  # the rows of the lookup before are gone
    table.touch([2])
    clock.now -= 100  # so the new rows are older than the cutoff
    assert (table.lookup([1, 59]) == first).all()
    assert (table.delete([3, 56]), table.rows([4, 55]).num_rows) == (0, 0)
    assert not table.contains([5, 54]).any()
    assert not table.lookup([6, 53], train=False).any()
    assert not future.done()
    assert (sorted(contents(table)), future.result(0)) == ([1, 59], 60)
    clock.now += 100
    assert table.evict() == 2


WAITERS = {
    "len": lambda table: len(table) == 30,
    "stats": lambda table: table.stats().rows == 30,
    "token": lambda table: table.state_token == table.state_token,
    "changed": lambda table: table.store.changed_since_commit,
    "evict": lambda table: table.evict() == 0,
    "commit": lambda table: (
        table.store.commit() or tools.inspect(table.store.path).tables["t"].rows == 30
    ),
}


@pytest.mark.parametrize("waiter", WAITERS.values(), ids=WAITERS)
def test_counts_and_commits_include_an_earlier_eviction(store, clock, gates, waiter):
    table = half_expired(store, clock)
    store.commit()
    token, future = table.state_token, table.evict(wait=False)
    assert waiter(table)
    assert (future.result(0), table.state_token == token) == (30, False)


def test_an_eviction_of_nothing_changes_nothing(store, clock):
    table = filled(store)
    clock.now += 11
    table.lookup(IDS)
    store.commit()
    token = table.state_token
    assert (table.evict(wait=False).result(), table.state_token) == (0, token)
    assert not store.changed_since_commit


def test_expiry_scans_nothing(store, clock, monkeypatch):
    table = half_expired(store, clock)
    store.commit()
    for owner in (DiskTable, DiskView):
        monkeypatch.delattr(owner, "scan")
    assert table.evict() == 30


def test_a_scan_takes_over_if_most_old_records_were_replaced(store, clock, monkeypatch):
    table, scans, scan = half_expired(store, clock), [], DiskView.scan
    monkeypatch.setattr("emberstore.tiers.expiry._MIN_READS", 4)
    monkeypatch.setattr(DiskView, "seen_between", lambda *_: [IDS[30:], IDS[:30]])
    monkeypatch.setattr(DiskView, "scan", lambda view: scans.append(1) or scan(view))
    assert (table.evict(), scans, sorted(contents(table))[0]) == (30, [1, 1], 30)


def test_a_sweep_that_meets_damage_is_never_committed(store, clock, monkeypatch):
    def damaged(*_):
        raise es.CorruptionError("a file is damaged")

    table = half_expired(store, clock)
    monkeypatch.setattr(DiskView, "seen_between", damaged)
    assert isinstance(table.evict(wait=False).exception(), es.CorruptionError)
    with pytest.raises(es.CorruptionError, match="refuses further calls"):
        store.commit()


@pytest.mark.parametrize("call", ["snapshot", "compact"])
def test_a_blocking_call_holds_up_no_other_thread(store, tmp_path, call):
    table, threads = filled(store), set()

    def train():
        table.update(IDS, table.lookup(IDS))
        store.commit()

    def progress(*_):
        threads.add(threading.current_thread())
        pool.submit(train).result(60)

    before = contents(table)
    with ThreadPoolExecutor(1) as pool:
        getattr(store, call)(tmp_path / "s" if call == "snapshot" else None, progress=progress)
    assert (threads, table.updates > 1) == ({threading.current_thread()}, True)
    assert call == "compact" or restored(tmp_path / "s") == before


def test_a_commit_that_waits_for_a_sweep_holds_up_no_other_table(store, clock, monkeypatch):
    table, other = half_expired(store, clock), filled(store, name="u")
    waiting, go, seen_between = threading.Event(), threading.Event(), DiskView.seen_between
    monkeypatch.setattr(DiskView, "seen_between", lambda *a: go.wait() and seen_between(*a))
    future = table.evict(wait=False)
    (task,) = store._session.tasks.all
    task.wait = lambda *_: (waiting.set(), type(task).wait(task))
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(store.commit)
        try:
            assert waiting.wait(60)
            assert other.lookup([1]).any()
        finally:
            go.set()
        commit.result()
    assert future.result(0) == 30


@pytest.mark.parametrize("call", ["snapshot", "compact"])
def test_ctrl_c_ends_a_blocking_call_and_leaves_nothing(store, tmp_path, call):
    table = filled(store)
    store.snapshot(tmp_path / "0")
    table.delete([1])
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        getattr(store, call)(
            tmp_path / "s" if call == "snapshot" else None,
            progress=lambda *_: signal.raise_signal(signal.SIGINT),
        )
    assert (store._session.tasks.all, drafts(tmp_path)) == ((), [])
    store.commit()
    store.snapshot(tmp_path / "s", base=tmp_path / "0")
    assert restored(tmp_path / "s") == contents(table)


@pytest.mark.parametrize(
    ("owner", "name", "wait"),
    [(writer, "draft_for", True), (Preserved, "close", True), (writer, "draft_for", False)],
)
def test_a_handler_cannot_close_the_store_anywhere_in_a_snapshot_call(
    store, tmp_path, monkeypatch, owner, name, wait
):
    def handler(*_):
        with monkeypatch.context() as patch:
            patch.setattr(Task, "wait", lambda *_: pytest.fail("the call would wait for itself"))
            with pytest.raises(es.StorageError, match="halfway"):
                store.close()

    filled(store)
    step = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda it: signal.raise_signal(signal.SIGINT) or step(it))
    with handling(signal.SIGINT, handler):
        store.snapshot(tmp_path / "s", wait=wait)
    store.close()
    assert len(restored(tmp_path / "s")) == 60


def time_out(future):
    with pytest.raises(TimeoutError):
        future.result(0.001)


LOOKS = {
    "done": lambda future: future.done(),
    "running": lambda future: future.running(),
    "cancel": lambda future: future.cancel(),
    "result": time_out,
    "callback": lambda future: future.add_done_callback(id),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_handler_may_commit_wherever_it_interrupts_a_future(store, clock, gates, look):
    """The commit waits for the sweep, which cannot end while the future's own lock is held."""
    future, held = half_expired(store, clock).evict(wait=False), []

    def at_each_call(frame, *_):
        if frame.f_globals is vars(threading) or "concurrent" in frame.f_code.co_filename:
            signal.raise_signal(signal.SIGTERM)

    with handling(signal.SIGTERM, lambda *_: held.append(future._condition._is_owned())):
        former = sys.getprofile()
        sys.setprofile(at_each_call)
        try:
            look(future)
        finally:
            sys.setprofile(former)
    assert (any(held), gates.free(future).result()) == (False, 30)


def test_a_done_callback_may_commit(store, gates, tmp_path):
    filled(store)
    committed = threading.Event()
    future = store.snapshot(tmp_path / "s", wait=False)
    future.add_done_callback(lambda _: (store.commit(7), committed.set()))
    gates.free(future)
    assert committed.wait(60)
    store.rollback()
    store.snapshot(tmp_path / "delta", base=tmp_path / "s")
    assert store.step == 7


def test_a_reader_s_snapshot_keeps_its_commit_through_a_refresh(store, gates, tmp_path):
    table = filled(store)
    store.commit()
    before = contents(table)
    with es.Store(store.path, read_only=True) as reader:
        future = reader.snapshot(tmp_path / "s", wait=False)
        for _ in range(2):
            table.update(IDS, table.lookup(IDS))
            store.compact()
            store.commit()
            assert reader.refresh()
        assert not future.done()
    assert (future.result(0), restored(tmp_path / "s")) == (None, before)


def test_a_store_that_is_dropped_cancels_its_work_and_is_free_at_once(tmp_path, gates, caplog):
    future = filled(es.Store(tmp_path / "dropped")).store.snapshot(tmp_path / "s", wait=False)
    es.Store(tmp_path / "dropped").close()
    assert (future.cancelled(), drafts(tmp_path)) == (True, [])
    assert "cancels the snapshot" in caplog.text


@pytest.mark.parametrize("end", ["fork", "exit"])
def test_a_forked_child_leaves_a_snapshot_alone_and_an_exit_removes_it(tmp_path, end):
    script = """
        import os, sys, threading, time, warnings, emberstore as es
        from emberstore.store.tasks import Task
        warnings.simplefilter("ignore")
        inside, go = threading.Event(), threading.Event()
        def rest(task, _):
            inside.set()
            while not go.wait(0.01):
                task.check()
        Task.rest = rest
        store = es.Store(sys.argv[1] + "/store")
        store.table("t", 4, capacity=10).lookup(range(100))
        future = store.snapshot(sys.argv[1] + "/s", wait=False)
        store["t"].lookup(range(100))
        inside.wait()
        if sys.argv[2] == "fork":
            if os.fork() == 0:
                try:
                    future.result()
                except es.ClosedError:
                    print("refused")
                sys.exit()
            os.wait()
            go.set()
            store.close()
    """
    output = run_python(script, tmp_path, end, stderr=subprocess.STDOUT)
    assert output == "refused\n" if end == "fork" else "cancels the snapshot" in output
    assert ((tmp_path / "s").exists(), drafts(tmp_path)) == (end == "fork", [])
    assert end == "exit" or len(restored(tmp_path / "s")) == 100


def commits_bytes(path):
    files = [file.stat() for file in path.glob("commits/**/*") if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def mostly_deleted(store, ids=20_000):
    table = store.table("t", 32, capacity=100)
    table.lookup(np.arange(ids))
    store.commit()
    table.delete(np.arange(100, ids))
    return table


@pytest.mark.parametrize("wait", [True, False])
def test_compacting_changes_no_row_and_frees_space_at_the_next_commit(store, wait):
    table, seen = mostly_deleted(store), []
    before, token = contents(table), table.state_token
    future = store.compact(wait=wait, progress=lambda *done: seen.append(done))
    assert (future if wait else future.result()) is None
    assert (seen[-1][0], seen) == (seen[-1][1], sorted(seen))
    size = commits_bytes(store.path)
    store.commit()
    assert commits_bytes(store.path) < size / 10
    assert (contents(table), table.state_token) == (before, token)


@pytest.mark.parametrize("call", ["snapshot", "compact"])
def test_a_failed_future_holds_no_file_and_no_cache(store, tmp_path, call):
    def fail_halfway(done, _):
        if done:
            full_disk()

    table = store.table("t", 32, capacity=100)
    table.lookup(np.arange(200_000))
    store.commit()
    size, argument = commits_bytes(store.path), tmp_path / "s" if call == "snapshot" else None
    future = getattr(store, call)(argument, progress=fail_halfway, wait=False)
    assert "fail_halfway" in "".join(traceback.format_exception(future.exception()))
    cache = weakref.ref(table._live().residency)
    store.drop("t")
    store.commit()
    gc.collect()
    store.commit()
    assert cache() is None
    assert sum(file.stat().st_size for file in store.path.rglob("*.sst")) < size / 10


def test_a_close_commits_a_compaction_which_is_no_change(store):
    filled(store)
    store.commit()
    first = tools.inspect(store.path)
    store.compact()
    assert not store.changed_since_commit
    store.close()
    assert len(list(store.path.glob("commits/*"))) == 2
    with es.Store(store.path) as store:
        assert (store.changed_since_commit, len(store["t"])) == (False, first.tables["t"].rows)


@pytest.mark.parametrize("holder", [None, "last explicit", "kept commit 'best'", "reader"])
def test_the_command_says_what_is_still_held(store, capsys, holder):
    mostly_deleted(store)
    size = commits_bytes(store.path)
    reader = es.Store(store.path, read_only=True)
    if holder == "kept commit 'best'":
        store.rollback()
        store.commit(keep="best")
        store["t"].delete(np.arange(100, 20_000))
    if holder != "last explicit":
        store.commit()
    store.close()
    if holder != "reader":
        reader.close()
    assert main(["compact", str(store.path)]) == 0
    reader.close()
    output = capsys.readouterr().out
    assert holder in output if holder else "held" not in output
    assert (commits_bytes(store.path) < size / 10) == (holder is None)
    assert tools.inspect(store.path).time == 1000
    assert tools.compact(store.path, tables=["t"]).committed == (holder != "last explicit")
    with es.Store(store.path) as store:
        assert len(store["t"]) == 100
        store.rollback()
        assert len(store["t"]) == (20_000 if holder == "last explicit" else 100)


def test_the_command_makes_no_store(tmp_path):
    with pytest.raises(es.NotAStoreError):
        tools.compact(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
