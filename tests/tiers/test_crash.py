"""Calls that are cut short: by a kill, by Ctrl-C, by a full disk."""

import pytest

import emberstore as es
from emberstore.cache import kernels
from tests.support import contents, run_python


def test_a_death_at_each_file_operation_of_a_commit_leaves_a_whole_store(tmp_path):
    """Creation and two commits, stopped dead before the n-th call that touches the disk."""
    script = """
        import os, sys, emberstore as es
        es.hash_ids(1)  # starts numba once, not in each child
        for n in range(1, 1000):
            if os.fork() == 0:
                calls = 0
                def fatal(function):
                    def call(*arguments, **options):
                        global calls
                        calls += 1
                        return os._exit(1) if calls == n else function(*arguments, **options)
                    return call
                for name in ("fsync", "replace", "mkdir", "unlink", "rmdir", "link"):
                    setattr(os, name, fatal(getattr(os, name)))
                store = es.Store(f"{sys.argv[1]}/{n:03}")
                for step in (1, 2):
                    for name in "tu":
                        store.table(name, 1).assign([1], [[step]])
                    store.commit(step, extra=step if step == 1 else None)
                os._exit(0)
            if os.wait()[1] == 0:
                break
    """
    run_python(script, tmp_path)
    steps = []
    for path in sorted(tmp_path.iterdir()):
        with es.Store(path) as store:
            steps.append(store.step or 0)
            values = [table.lookup(1, train=False).item() for table in store.tables.values()]
            assert (values, store.extra) == (([store.step] * 2, 1) if store.step else ([], None))
    assert steps == sorted(steps)
    assert set(steps) == {0, 1, 2}


def test_an_interrupted_change_cannot_be_committed(store, path, monkeypatch):
    def interrupt(*arguments, step=kernels.step):
        step(*arguments)
        raise KeyboardInterrupt

    table = store.table("t", 4, optimizer=es.optim.SGD(1))
    vectors = table.lookup([1, 2])
    store.commit()
    before = contents(table)

    def interrupted_update():
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "step", interrupt)
            with pytest.raises(KeyboardInterrupt):
                table.update([1, 2], vectors)

    interrupted_update()
    for call in (store.commit, lambda: table.lookup([1])):
        with pytest.raises(es.StorageError, match="cut short"):
            call()
    store.rollback()
    assert contents(table) == before
    interrupted_update()
    with pytest.raises(es.StorageError, match="cut short"):
        store.close()
    with es.Store(path) as reopened:
        assert contents(reopened["t"]) == before


@pytest.mark.slow
def test_ctrl_c_at_any_call_leaves_a_whole_store_that_closes_and_reopens(path):
    """An interrupt is raised at one function's entry after another, the standard library's too."""
    script = """
        import faulthandler, itertools, sys, numpy as np, emberstore as es
        faulthandler.dump_traceback_later(200, exit=True)
        ids, outcomes = np.arange(300), set()
        def open_table():
            store = es.Store(sys.argv[1], threads=2)
            return store, store.table("t", 1, capacity=8, optimizer=es.optim.SGD(1))
        store, table = open_table()
        table.assign(ids, np.zeros((300, 1)))
        table.update(ids, -np.ones((300, 1)))
        store.commit()
        for stop_at in itertools.count():
            calls = itertools.count()
            def trace(frame, event, _):
                if event == "call" and next(calls) == stop_at:
                    raise KeyboardInterrupt
            sys.settrace(trace)
            try:
                table.update(ids, -np.ones((300, 1)))
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            try:
                store.close()
                outcomes.add("committed")
            except es.StorageError:
                outcomes.add("refused")
            store, table = open_table()
            assert (table.lookup(ids, train=False) == table.updates).all()
        print(*sorted(outcomes))
    """
    assert run_python(script, path).split() == ["committed", "refused"]
