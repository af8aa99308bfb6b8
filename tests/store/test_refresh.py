"""Readers beside a trainer, and replicas that follow it."""

import asyncio
import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from emberstore import tools
from emberstore.store import refresh
from tests.support import ROOT, contents, files_in, flip_bit, python, run_python

IDS = np.arange(300)


def advance(store, step):
    """At step s, every row of "a" holds s and every row of "b" holds -s."""
    for name, sign in (("a", 1), ("b", -1)):
        store.table(name, 4, capacity=50).assign(IDS, np.full((len(IDS), 4), sign * step))
    store.commit(step, extra=step)


def commits(path):
    return sorted(int(folder.name) for folder in (path / "commits").iterdir())


@pytest.fixture
def reader(store, path):
    advance(store, 1)
    with es.Store(path, read_only=True) as reader:
        yield reader


def read_until(path, last_step):
    """In a process of its own: one thread refreshes, and two check what they are served."""
    reader, done = es.Store(path, read_only=True), threading.Event()
    a, b = reader.table("a", capacity=100), reader["b"]

    def check(seed):
        rng, steps = np.random.default_rng(seed), [0]
        while not done.is_set():
            ids = rng.choice(IDS, 64)
            (alone,) = np.unique(a.lookup(ids))
            both = reader.lookup({"a": ids, "b": ids})
            (together,) = np.unique([both["a"], -both["b"]])
            with reader.pinned():
                step, found = reader.step, (a.lookup(ids), b.lookup(ids))
                a.prefetch(IDS)
                assert np.unique([found[0], -found[1]]).tolist() == [step] == [reader.extra]
            assert steps[-1] <= alone <= together <= step
            steps.append(step)
            done.wait(0)
        return len(set(steps))

    with ThreadPoolExecutor(2) as pool:
        checks = [pool.submit(check, seed) for seed in range(2)]
        try:
            while reader.step < last_step and not any(job.done() for job in checks):
                print(reader.step, flush=True)
                sys.stdin.readline()
                reader.refresh()
        finally:
            done.set()
        print(reader.step, min(job.result() for job in checks))


@pytest.mark.slow
def test_two_readers_see_whole_commits_through_100_of_them(store, path):
    script = "import sys, tests.store.test_refresh as t; t.read_until(sys.argv[1], 100)"
    advance(store, 1)
    with python(script, path, stdin=-1) as one, python(script, path, stdin=-1) as two:
        try:
            for step in range(2, 101):
                # They refresh during this commit and its clean-up, and get it or the one before.
                for reader in (one, two):
                    assert int(reader.stdout.readline()) in (step - 2, step - 1)
                    print(file=reader.stdin, flush=True)
                advance(store, step)
                assert len(commits(path)) <= 1 + 2 * 4  # served, being opened, and two pinned
            for reader in (one, two):
                last, seen = reader.communicate(timeout=300)[0].split()[-2:]
                assert (reader.returncode, last) == (0, "100")
                assert int(seen) > 10
        finally:
            one.kill()
            two.kill()
    store.commit()
    assert commits(path) == [101]


def test_refresh_keeps_tables_capacity_and_traffic_and_follows_new_and_dropped(store, reader):
    a, b = reader.table("a", capacity=7), reader["b"]
    a.lookup(IDS)
    assert not reader.refresh()
    advance(store, 2)
    store.drop("b")
    store.table("c", 1).assign([1], [[5]])
    store.commit(keep="best")
    assert reader.step == 1
    assert reader.refresh()
    assert (reader.step, reader.extra, reader.kept) == (2, 2, ("best",))
    assert (a.capacity, a.stats().cached_rows, a.stats().misses) == (7, 7, 300)
    assert (a.lookup(IDS) == 2).all()
    assert reader["c"].lookup(1) == 5
    with pytest.raises(es.ClosedError, match="dropped"):
        b.lookup(IDS)
    store.release("best")
    assert (reader.refresh(), reader.kept) == (False, ())


@pytest.mark.parametrize(("warm", "misses"), [(True, 0), (False, 39)])
def test_a_refresh_serves_the_new_rows_from_a_warm_cache(store, reader, warm, misses):
    reader.lookup({"a": IDS[:40], "b": IDS[:40]})
    store["a"].assign(IDS, np.full((300, 4), 9))
    store["a"].delete([0])
    store.commit()
    reader.refresh(warm=warm)
    assert not reader["a"].lookup(0).any()
    for name, value in (("a", 9), ("b", -1)):  # one has changed, and one has not
        before = reader[name].stats().misses
        assert (reader[name].lookup(IDS[1:40]) == value).all()
        assert reader[name].stats().misses - before == misses


def test_a_refresh_keeps_nothing_of_a_commit_that_was_rolled_back(store, reader, clock):
    store.commit(keep="fork")
    for row_id in (1, 2):  # the same number of calls on each branch, and the same vectors
        store.rollback("fork")
        clock.now += 1
        store["a"].touch([row_id])
        store.commit()
        reader.refresh()
        reader["a"].lookup([1, 2])
        assert reader["a"].rows([1, 2]) == store["a"].rows([1, 2])


def test_lookups_go_on_while_another_thread_refreshes(store, reader, monkeypatch):
    def prepare(*arguments, real=refresh.Carrying.prepare):
        served.append(pool.submit(lambda: reader["a"].lookup(5)[0]).result(60))
        return real(*arguments)

    served = []
    monkeypatch.setattr(refresh.Carrying, "prepare", prepare)
    advance(store, 2)
    with ThreadPoolExecutor(1) as pool:
        reader.refresh()
    assert (served, reader["a"].lookup(5)[0]) == ([1, 1], 2)


def test_a_pin_or_a_scan_holds_its_commit_and_no_longer(store, reader, path):
    table = reader["a"]
    first = weakref.ref(reader._session.engine().tables["a"].residency.rows)
    gc.disable()  # a cache of gigabytes cannot wait for the collector
    try:
        with reader.pinned(), ThreadPoolExecutor(1) as pool:
            advance(store, 2)
            reader.refresh()
            scan = pool.submit(table.scan).result()
            advance(store, 3)
            reader.refresh()
            advance(store, 4)
            with reader.pinned():
                assert (reader.step, table.lookup(IDS).max()) == (1, 1)
            assert pool.submit(lambda: table.lookup(IDS).max()).result() == 3
            assert commits(path) == [1, 2, 3, 4]
        assert first() is None
    finally:
        gc.enable()
    assert scan.read_all()["vector"].to_pylist() == [[2] * 4] * 300
    store.commit()
    assert commits(path) == [3, 5]


def test_each_asyncio_task_has_its_own_pin(store, reader):
    async def serve(go):
        with reader.pinned():
            await go.wait()
            return reader.step

    async def main():
        go, tasks = asyncio.Event(), []
        for step in (2, 3):
            tasks.append(asyncio.create_task(serve(go)))
            await asyncio.sleep(0)
            advance(store, step)
            reader.refresh()
        go.set()
        return [*await asyncio.gather(*tasks), reader.step]

    assert asyncio.run(main()) == [1, 2, 3]


def test_a_task_that_was_started_in_a_pin_shares_it_only_until_it_ends(store, reader, path):
    async def read_twice(go):
        first = reader.step
        await go.wait()
        return first, reader.step

    async def main():
        go = asyncio.Event()
        with reader.pinned():
            advance(store, 2)
            reader.refresh()
            task = asyncio.create_task(read_twice(go))
            await asyncio.sleep(0)
        advance(store, 3)
        held = commits(path)
        go.set()
        return held, await task

    assert asyncio.run(main()) == ([2, 3], (1, 2))


def test_a_refresh_that_meets_damage_raises_and_the_reader_serves_on(store, reader, path):
    reader.table("a", capacity=None).lookup(IDS)  # so that warming reads every block
    for step, pattern in ((2, "manifest.msgpack"), (3, "db/*.sst")):
        advance(store, step)
        for file in (path / f"commits/{step:012}").glob(pattern):
            flip_bit(file, 100)
        with pytest.raises(es.CorruptionError):
            reader.refresh()
        assert (reader["a"].lookup(IDS) == 1).all()
    advance(store, 4)
    assert commits(path) == [1, 4]
    assert reader.refresh()


def test_a_reader_of_a_kept_commit_follows_its_name(store, path):
    store.commit(1, keep="best")
    with es.Store(path, read_only=True, at="best") as reader:
        store.commit(2)
        assert not reader.refresh()
        store.commit(3, keep="best")
        store.commit(4)
        assert (reader.refresh(), reader.step) == (True, 3)


def test_a_reader_may_open_before_the_first_commit_and_close_while_pinned(store, path):
    with es.Store(path, read_only=True) as reader, reader.pinned():
        advance(store, 1)
        assert reader.refresh()
        reader.close()
        advance(store, 2)
        assert commits(path) == [2]
        for call in (reader.refresh, reader.pinned):
            with pytest.raises(es.ClosedError):
                call()
    for call in (store.refresh, store.pinned):
        with pytest.raises(ValueError, match="read_only=True"):
            call()


def test_a_forked_child_leaves_a_readers_commits_alone(store, path):
    advance(store, 1)
    store.close()
    script = """
        import gc, os, sys, warnings, emberstore as es
        warnings.simplefilter("ignore")
        reader = es.Store(sys.argv[1], read_only=True)
        with reader.pinned():
            with es.Store(sys.argv[1]) as writer:
                writer.commit(2)
            reader.refresh()
            if os.fork() == 0:
                sys.exit()
            print(os.wait()[1], len(reader["a"].scan().read_all()))
            print(reader._session.engine()._disk.path.exists())
    """
    assert run_python(script, path).split() == ["0", "300", "True"]


def test_a_reader_needs_no_write_permission(store, path):
    script = """if True:
        import os, sys, emberstore as es
        with es.Store(sys.argv[1], read_only=True) as reader:
            for _ in range(2):
                try:
                    os.mkdir(sys.argv[1] + "/probe")
                except PermissionError:
                    reader.refresh()
                    print(reader["a"].lookup(range(300)).mean(), flush=True)
                sys.stdin.readline()
    """
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("root may write anywhere, and setpriv is not here to stop that")

    def allow(mode):
        for file in (path, *path.rglob("*")):
            file.chmod(mode)

    advance(store, 1)
    allow(0o555)
    command = [*unprivileged, sys.executable, "-c", script, path]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1, text=True) as reader:
        try:
            assert reader.stdout.readline() == "1.0\n"
            allow(0o755)
            advance(store, 2)
            allow(0o555)
            before = files_in(path / "commits")
            assert (reader.communicate("\n\n", 300)[0], reader.returncode) == ("2.0\n", 0)
            assert files_in(path / "commits") == before
        finally:
            reader.kill()
            allow(0o755)


class Trainer:
    """Publishes snapshot 0, and then a delta at each `step`."""

    def __init__(self, store, clock, folder):
        self.store, self.clock, self.folder, self.number = store, clock, folder, 0
        self.table = store.table(
            "t", 4, optimizer=es.optim.Adam(), admission=es.admit.MinCount(2), max_cold_secs=50
        )
        self.table.lookup(np.arange(5000).repeat(2))
        store.snapshot(folder / "0")

    def step(self):
        self.number += 1
        self.clock.now += 1
        ids = np.random.default_rng(self.number).integers(4900, 5100, 100)
        self.table.delete(ids[:20])
        self.table.update(ids[10:], self.table.lookup(ids[10:]) + 1)
        self.table.optimizer.lr = self.number / 10
        self.store.commit(self.number, extra=[self.number])
        self.store.snapshot(self.folder / f"{self.number}", base=self.folder / f"{self.number - 1}")
        return self.folder / f"{self.number}"

    def assert_followed_by(self, replica):
        ours, theirs = self.table, replica["t"]
        assert (replica.step, replica.extra) == (self.store.step, self.store.extra)
        assert (contents(theirs), theirs.stats().waiting) == (contents(ours), ours.stats().waiting)
        for name in ("updates", "state_token", "optimizer"):
            assert getattr(theirs, name) == getattr(ours, name)


@pytest.fixture
def trainer(store, clock, tmp_path):
    return Trainer(store, clock, tmp_path / "snapshots")


@pytest.fixture
def replica(trainer, clock, tmp_path):
    with es.Store(tmp_path / "replica", clock=clock) as replica:
        replica.table("t", 4, capacity=100)
        replica.restore(trainer.folder / "0")
        replica.commit()
        yield replica


def test_a_replica_pays_for_the_deltas_alone(trainer, replica):
    table, files = replica["t"], {file.name for file in replica.path.glob("commits/*/db/*.sst")}
    with es.Store(replica.path, read_only=True) as reader:
        for missed in (0, 2, 0):
            held = trainer.folder / f"{trainer.number}"
            delta = [trainer.step() for _ in range(1 + missed)][-1]
            shutil.rmtree(held)
            table.lookup(range(4900, 5100), train=False)  # cached rows must not outlive the delta
            totals = []
            replica.restore(delta, progress=lambda done, total: totals.append(total))  # noqa: B023
            assert 0 < max(totals) <= 100 * (1 + missed)
            replica.restore(delta)  # as after a crash that lost the record of the first time
            trainer.assert_followed_by(replica)
            replica.commit()
            reader.refresh()
            trainer.assert_followed_by(reader)
    assert table.capacity == 100
    assert files < {file.name for file in replica.path.glob("commits/*/db/*.sst")}
    assert tools.verify(replica.path).ok


def test_a_replica_follows_after_a_restart_or_a_rollback_and_can_take_over(trainer, replica, clock):
    first = trainer.step()
    shutil.rmtree(trainer.folder / "0")
    replica.restore(first)
    replica.rollback()
    replica.restore(first)
    replica.close()
    with es.Store(replica.path, clock=clock) as again:
        again.restore(second := trainer.step())
        trainer.assert_followed_by(again)
        clock.now += 49
        assert again["t"].evict() == trainer.table.evict() > 4000
        again.snapshot(trainer.folder / "own", base=second)
        trainer.store.snapshot(trainer.folder / "theirs", base=second)
    own, theirs = (files_in(trainer.folder / name) for name in ("own", "theirs"))
    assert {k: v for k, v in own.items() if k.suffix == ".arrow"} == {
        k: v for k, v in theirs.items() if k.suffix == ".arrow"
    }


@pytest.mark.parametrize(
    "drift",
    [
        lambda store: store["t"].lookup([1]),
        lambda store: store["t"].touch([1]),
        lambda store: store["t"].delete([1]),
        lambda store: store.table("t", reset_optimizer=True),
    ],
)
def test_a_replica_that_has_drifted_is_restored_whole(trainer, replica, drift):
    delta = trainer.step()
    drift(replica)
    (trainer.folder / "0").rename(trainer.folder.parent / "away")
    with pytest.raises(es.CorruptionError, match="is missing"):
        replica.restore(delta)
    (trainer.folder.parent / "away").rename(trainer.folder / "0")
    replica.restore(delta)
    trainer.assert_followed_by(replica)


def test_a_damaged_delta_changes_no_table(trainer, replica):
    trainer.store.table("u", 2).lookup([1])
    first, second = trainer.step(), trainer.step()
    before = contents(replica["t"])
    flip_bit(next(second.glob("*-t-deleted-*")))
    with pytest.raises(es.CorruptionError, match="damaged"):
        replica.restore(second)
    assert (contents(replica["t"]), list(replica.tables)) == (before, ["t"])
    assert not replica.changed_since_commit
    replica.restore(first)
    assert len(replica["u"]) == 1


def test_a_vocabulary_follows_too(store, tmp_path):
    (tmp_path / "one.txt").write_text("cat 1 2\n")
    (tmp_path / "two.txt").write_text("dog 3 4\n")
    tools.import_table(tmp_path / "one.txt", store, table="w")
    store.snapshot(tmp_path / "0")
    tools.import_table(tmp_path / "two.txt", store, table="w", merge=True)
    store.snapshot(tmp_path / "1", base=tmp_path / "0")
    with es.Store(tmp_path / "replica") as replica:
        replica.restore(tmp_path / "0")
        shutil.rmtree(tmp_path / "0")
        replica.restore(tmp_path / "1")
    assert tools.verify(tmp_path / "replica").ok
    tools.export_table(tmp_path / "replica", tmp_path / "out.txt")
    assert {"cat", "dog"} <= set((tmp_path / "out.txt").read_text().split())
