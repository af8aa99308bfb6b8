"""Other processes and threads."""

import gc
import os
import re
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from emberstore.store.locks import Locks, is_held
from emberstore.tiers.table import TieredTable
from tests.support import Background, column, contents, python, run_python


def test_a_second_writer_in_this_process_is_refused(store, path):
    with pytest.raises(es.LockedError, match=re.escape(str(path))):
        es.Store(path)
    store.table("t", 4).lookup([1])
    store.commit()


def test_the_lock_ends_with_a_killed_writer_even_if_its_child_lives(path):
    script = """
        import os, sys, emberstore as es
        store = es.Store(sys.argv[1])
        store.commit(3)
        if os.fork() == 0:
            print("ready", flush=True)
        sys.stdin.read()
    """
    with python(script, path, stdin=-1) as writer:
        try:
            assert writer.stdout.readline() == "ready\n"
            with pytest.raises(es.LockedError):
                es.Store(path)
        finally:
            writer.kill()
        writer.wait()
        with es.Store(path) as store:
            assert store.step == 3


@pytest.mark.parametrize("scratch", [False, True])
def test_a_forked_child_gets_a_clear_error_and_harms_nothing(path, scratch):
    output = run_python(
        """
        import gc, os, sys, warnings, emberstore as es
        warnings.simplefilter("ignore")
        with es.Store(*sys.argv[1:]) as store:
            table = store.table("t", 4, capacity=10)
            vectors = table.lookup(range(1000))
            scan = table.scan()
            store._session.engine()._disk._buffers.drain()  # or the parent would still be writing
            files = sorted(store.path.rglob("*"))
            if os.fork() == 0:
                for call in (lambda: table.lookup([1]), store.commit, scan.read_all):
                    try:
                        call()
                    except es.ClosedError as error:
                        print("forked" in str(error))
                del table, scan, call
                gc.collect()
                sys.exit()
            print(os.wait()[1], sorted(store.path.rglob("*")) == files)
            try:
                es.Store(store.path)
            except es.LockedError:
                print("locked")
            store.commit()
            print((table.lookup(range(1000)) == vectors).all(), len(scan.read_all()))
        """,
        *([] if scratch else [path]),
    )
    assert output.split() == ["True", "True", "True", "0", "True", "locked", "True", "1000"]


def test_a_forked_child_can_open_a_store_of_its_own(path):
    script = """
        import os, sys, warnings, emberstore as es
        warnings.simplefilter("ignore")
        with es.Store(sys.argv[1]) as store:
            store.table("t", 1).assign([1], [[5]])
        if os.fork() == 0:
            with es.Store(sys.argv[1], read_only=True) as reader:
                print(reader["t"].lookup(1).item())
            with es.Store(sys.argv[1]) as writer:
                for value in range(20):
                    writer["t"].assign([1], [[value]])
                    writer.commit()
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]), es.Store(sys.argv[1])["t"].lookup(1).item())
    """
    assert run_python(script, path).split() == ["5.0", "3", "19.0"]


@pytest.mark.parametrize(("ending", "rows"), [("", 1), ("atexit.register(store.close)", 5000)])
def test_an_exit_commits_only_through_close(path, ending, rows):
    script = f"""
        import atexit, sys, emberstore as es
        store = es.Store(sys.argv[1])
        store.table("t", 4, capacity=10).lookup([1])
        store.commit()
        store["t"].lookup(range(5000))
        {ending}
    """
    run_python(script, path)
    assert not list((path / "work").iterdir())
    with es.Store(path) as store:
        assert len(store["t"]) == rows


def test_a_table_keeps_its_store_open(path):
    table = es.Store(path).table("t", 4)
    assert table.lookup([1]).any()
    del table
    es.Store(path).close()


def test_a_store_is_released_even_if_its_clock_leads_back_to_it(path):
    class Trainer:
        def __init__(self):
            self.store = es.Store(path, clock=self.now)

        def now(self):
            return 5

    table = Trainer().store.table("t", 4, capacity=1)
    table.lookup([1, 2])
    table.prefetch([1, 2])
    assert column(table, "last_seen", [1]) == [5]
    del table
    gc.collect()
    es.Store(path).close()


@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_imports_no_framework(tmp_path):
    script = """
        import sys, numba.core.event, emberstore as es
        with numba.core.event.install_recorder("numba:run_pass") as passes, es.Store() as store:
            rules = {"optimizer": es.optim.Adam(), "admission": es.admit.Probability(0.9)}
            table, ids = store.table("t", 8, capacity=5, **rules), es.hash_ids(range(50))
            table.update(ids, table.lookup(ids))
            table.assign(ids, table.lookup(ids))
        print(len(passes.buffer), "torch" in sys.modules)
    """
    # In the shared cache, another test that saves a kernel could overwrite an entry of this one.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    run_python(script, env=environment)
    assert run_python(script, env=environment | {"PYTHONHASHSEED": "7"}).split() == ["0", "False"]


def test_threads_lose_no_update_and_every_commit_is_one_moment(store, path):
    rules = {"initializer": es.init.Constant(0), "optimizer": es.optim.SGD(1)}
    tables = [store.table(name, 4, capacity=16, **rules) for name in "ab"]
    ids = np.arange(100)

    def train(table):
        for _ in range(40):
            assert len(np.unique(table.lookup(ids))) == 1
            table.update(ids, -np.ones((100, 4)))

    def commit():
        for _ in range(8):
            store.commit()
            with es.Store(path, read_only=True) as reader:
                for table in reader.tables.values():
                    assert (table.lookup(ids) == table.updates).all()

    with ThreadPoolExecutor(7) as pool:
        for job in [pool.submit(commit), *(pool.submit(train, table) for table in tables * 3)]:
            job.result()
    for table in tables:
        assert column(table, "vector", ids) == [[120] * 4] * 100
        assert column(table, "count", ids) == [120] * 100


def test_an_exit_waits_for_a_daemon_threads_call_and_ends_that_thread_quietly(path):
    script = """
        import atexit, sys, threading
        atexit.register(lambda: thread.join())  # after the store has closed
        import emberstore as es
        inside = threading.Event()
        def clock():
            if threading.current_thread().daemon:
                inside.set()
                while not store.closed:
                    pass
            return 0
        def work():
            while True:
                store.commit(2)
        store = es.Store(sys.argv[1], clock=clock)
        store.table("t", 4, capacity=10).lookup(range(5000))
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        inside.wait()
    """
    assert run_python(script, path, stderr=subprocess.STDOUT) == ""
    assert not list((path / "work").iterdir())
    with es.Store(path) as store:
        assert (store.step, len(store["t"].scan().read_all())) == (2, 5000)


@pytest.mark.slow
def test_an_exit_gives_up_on_a_call_that_never_ends(tmp_path):
    script = """
        import sys, threading, emberstore as es, emberstore.store.session
        emberstore.store.session._PATIENCE_SECS = 0
        inside = threading.Event()
        store = es.Store(clock=lambda: inside.set() or threading.Event().wait())
        threading.Thread(target=store.table("t", 4).lookup, args=([1],), daemon=True).start()
        inside.wait()
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert run_python(script, env=environment, stderr=subprocess.STDOUT) == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_store_can_be_used_by_the_last_exit_handler(path):
    script = """
        import atexit, sys
        @atexit.register
        def late():
            with es.Store(sys.argv[1]) as store:
                store.table("t", 4).lookup([1])
        import emberstore as es
        es.Store().close()
    """
    assert run_python(script, path, stderr=subprocess.STDOUT) == ""
    assert not list((path / "work").iterdir())


@pytest.mark.slow
def test_a_child_that_is_forked_during_a_close_gets_the_same_error(path):
    script = """
        import os, signal, sys, threading, warnings, emberstore as es
        from emberstore.tiers.disk import DiskTier
        warnings.simplefilter("ignore")
        store, inside, forked = es.Store(sys.argv[1]), threading.Event(), threading.Event()
        table, close = store.table("t", 4), DiskTier.close
        DiskTier.close = lambda disk: (inside.set(), forked.wait(), close(disk))
        threading.Thread(target=store.close).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(120)
            try:
                table.lookup([1])
            except es.ClosedError as error:
                print("forked" in str(error))
            sys.exit()
        forked.set()
        print(os.wait()[1])
    """
    assert run_python(script, path).split() == ["True", "0"]


def test_a_store_that_is_dropped_during_a_prefetch_is_free_at_once(path, monkeypatch):
    table, inside = es.Store(path).table("t", 4, capacity=10), threading.Event()
    session = table._session

    def work_ahead(_):
        inside.set()
        while not session.closed:
            pass

    table.lookup(range(100))
    monkeypatch.setattr(TieredTable, "work_ahead", work_ahead)
    table.prefetch(range(100))
    inside.wait()
    del table
    try:
        es.Store(path).close()
    finally:
        session.closed = True


def test_a_replaced_cache_is_freed_without_the_collector(store, monkeypatch):
    background, table = Background(monkeypatch), store.table("t", 4, capacity=10)
    table.lookup(range(100))
    store.commit()
    table.prefetch(range(100))
    background.turn()
    background.read()
    cache = weakref.ref(table._live().residency.rows)
    gc.disable()
    try:
        store.rollback()
        assert cache() is None
    finally:
        gc.enable()


NESTED_CALLS = {
    "lookup": lambda store: store["t"].lookup(range(50, 150), train=False),
    "several": lambda store: store.lookup({"t": range(50, 150)}),
    "drop": lambda store: store.drop("t"),
    "commit": lambda store: store.commit(),
    "rollback": lambda store: store.rollback(),
    "close": lambda store: store.close(),
}


@pytest.mark.parametrize("nested", NESTED_CALLS.values(), ids=NESTED_CALLS)
def test_a_call_inside_another_is_refused(store, tmp_path, nested):
    table = store.table("t", 4, capacity=100)
    table.lookup(range(200))
    store.commit(5)
    before, seen = contents(table), set()

    def progress(done, total):
        with pytest.raises(es.StorageError, match="halfway through another call"):
            nested(store)
        seen.add((store.step, len(table), table.dim, table.stats().rows))

    store.snapshot(tmp_path / "snapshot", progress=progress)
    assert seen == {(5, 200, 4, 200)}
    store.restore(tmp_path / "snapshot")
    assert contents(table) == before


def test_a_tables_callback_reads_the_stores_outline_without_waiting(path):
    seen = []

    def clock():
        if threading.current_thread() is not threading.main_thread():
            seen.append((store.step, store.extra, store.kept, list(store.tables), len(store["t"])))
        return 0

    with es.Store(path, clock=clock) as store, ThreadPoolExecutor(1) as pool:
        table = store.table("t", 4)
        store.commit(5, "note", keep="best")
        with store._session.locks.store:  # as a commit that waits for the table does
            pool.submit(table.lookup, [1]).result(60)
    assert seen == [(5, "note", ("best",), ["t"], 0)]


@pytest.mark.slow
@pytest.mark.parametrize("changed", [True, False])
def test_a_close_that_comes_too_late_in_an_exit_says_what_is_lost(path, changed):
    script = f"""
        import atexit, sys
        atexit.register(lambda: store.close())
        import emberstore as es
        store = es.Store(sys.argv[1])
        store.table("t", 4).lookup([1])
        {changed} or store.commit()
    """
    output = run_python(script, path, stderr=subprocess.STDOUT)
    assert "changes since its last commit are lost" in output if changed else output == ""


def test_a_call_on_the_whole_store_takes_a_lock_that_is_added_while_it_waits():
    class Growing(dict):
        def values(self):
            listed = list(super().values())
            locks.of_table("late")
            return listed

    locks = Locks()
    locks.tables = Growing(first=threading.RLock())
    with locks.whole():
        assert is_held(locks.tables["first"])
        assert is_held(locks.tables["late"])
    assert not locks.any_held()


def test_a_lock_that_ctrl_c_left_held_refuses_nothing(store):
    table = store.table("t", 4)
    with table._lock:
        table.lookup([1])
        store.commit()


def test_getting_a_table_waits_for_no_call_on_another(store):
    tables = [store.table(name, 4) for name in "ab"]
    with ThreadPoolExecutor(1) as pool, tables[0]._lock:
        assert pool.submit(lambda: store["b"].lookup([1]).shape).result(60) == (1, 4)


def test_a_child_that_is_forked_during_an_open_holds_no_lock(path):
    script = """
        import os, sys, threading, warnings, emberstore as es
        from emberstore.tiers.store_folder import StoreFolder
        warnings.simplefilter("ignore")
        inside = threading.Event()
        StoreFolder.choose = lambda *_: (inside.set(), threading.Event().wait())
        threading.Thread(target=es.Store, args=sys.argv[1:], daemon=True).start()
        inside.wait()
        if os.fork() == 0:
            print("ready", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    with python(script, path, stdin=-1) as writer:
        assert writer.stdout.readline() == "ready\n"
        writer.wait()
        es.Store(path).close()
