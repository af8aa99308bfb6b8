"""Other processes and threads."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from tests.support import column, python, run_python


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


def test_a_forked_child_can_read_a_store_but_is_told_that_it_cannot_write_one(path):
    script = """
        import os, sys, warnings, emberstore as es
        warnings.simplefilter("ignore")
        with es.Store(sys.argv[1]) as store:
            store.table("t", 1).assign([1], [[5]])
        if os.fork() == 0:
            with es.Store(sys.argv[1], read_only=True) as reader:
                print(reader["t"].lookup(1).item())
            try:
                es.Store(sys.argv[1])
            except es.StorageError as error:
                print("spawn" in str(error))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script, path).split() == ["5.0", "True", "3"]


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


def test_a_second_start_compiles_nothing_and_imports_no_framework():
    script = """
        import sys, numba.core.event, emberstore as es
        with numba.core.event.install_recorder("numba:run_pass") as passes, es.Store() as store:
            rules = {"optimizer": es.optim.Adam(), "admission": es.admit.Probability(0.9)}
            table, ids = store.table("t", 8, capacity=5, **rules), es.hash_ids(range(50))
            table.update(ids, table.lookup(ids))
            table.assign(ids, table.lookup(ids))
        print(len(passes.buffer), "torch" in sys.modules)
    """
    run_python(script)
    assert run_python(script, env=os.environ | {"PYTHONHASHSEED": "7"}).split() == ["0", "False"]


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
