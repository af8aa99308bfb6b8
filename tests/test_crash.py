"""Calls that are cut short: by a kill, by Ctrl-C, by a full disk."""

import random
import subprocess

import pytest

import emberstore as es
from emberstore.cache import kernels
from tests import trainer
from tests.support import contents, python, run_python

TRAIN = "import sys, tests.trainer as t; t.train_until_killed(sys.argv[1])"


def test_a_kill_at_any_moment_leaves_exactly_a_commit(tmp_path):
    rng, path, step, kills_in_commit = random.Random(0), tmp_path / "store", 0, 0
    with trainer.open_store(tmp_path / "reference", capacity=None) as reference:
        expected = [trainer.fingerprint(reference)]
        for attempt in range(24):
            with python(TRAIN, path) as process:
                try:
                    # In turn: while it opens and recovers, during a commit, and during training.
                    wanted = ["opening", "committing", "committing", "committed"][attempt % 4]
                    lines, waits = [], 1 if wanted == "opening" else rng.randint(1, 3)
                    while waits:
                        lines.append(process.stdout.readline())
                        assert lines[-1], "the trainer died by itself"
                        waits -= lines[-1].startswith(wanted)
                    with pytest.raises(subprocess.TimeoutExpired):
                        process.wait(0.03 * rng.random() ** 2)
                finally:
                    process.kill()
                lines += process.stdout.readlines()

            said = [line.split() for line in lines if line.endswith("\n")]
            acknowledged = max([step, *(int(w[1]) for w in said if w[0] == "committed")])
            in_flight = said[-1][0] == "committing"
            kills_in_commit += in_flight
            store = trainer.open_store(path, capacity=7)
            step = store.step or 0
            assert step in {acknowledged, acknowledged + in_flight}
            assert store.extra == ({"step": step} if step else None)
            while len(expected) <= step:
                trainer.train_step(reference, len(expected))
                expected.append(trainer.fingerprint(reference))
            assert trainer.fingerprint(store) == expected[step]
            store.close(commit=False)
    assert kills_in_commit > 0
    assert len(list((path / "commits").iterdir())) == 1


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


def test_a_failing_background_write_raises_and_spares_the_last_commit(path):
    output = run_python(
        """
        import resource, sys, numpy as np, emberstore as es
        store = es.Store(sys.argv[1], disk_buffer="4MiB")
        table = store.table("t", 64, capacity=10)
        table.lookup(range(100))
        store.commit(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        def train():
            for start in range(0, 10**6, 1000):
                table.lookup(np.arange(start, start + 1000))
        for call in (train, store.commit, store.close):
            try:
                call()
            except es.StorageError as error:
                print("File too large" in str(error))
        """,
        path,
    )
    assert output.split() == ["True"] * 3
    with es.Store(path) as store:
        assert (store.step, len(contents(store["t"]))) == (1, 100)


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
