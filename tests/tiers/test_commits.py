import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emberstore as es
from emberstore.tiers.engine import CommitRequest, Engine
from emberstore.tiers.store_folder import StoreFolder
from tests.support import contents, files_in


def commit_count(path):
    return len(list((path / "commits").iterdir()))


def test_step_and_extra_stay_until_they_are_replaced(path):
    extra = {"offset": np.int64(7), "weights": b"\0\1", 3: [1.5, None, "é"]}
    with es.Store(path) as store:
        assert (store.step, store.extra) == (None, None)
        store.commit(10, extra)
        store.extra["offset"] = "only a copy"
        store.commit()
        store.table("t", 4)
    with es.Store(path) as store:
        assert (store.step, store.extra) == (10, extra)
        store.commit(0, extra=[])
        assert (store.step, store.extra) == (0, [])


@pytest.mark.parametrize("extra", [np.zeros(3), {1, 2}, {(1, 2): 3}, 2**70])
def test_an_extra_that_could_not_be_read_back_is_refused(store, extra):
    with pytest.raises(TypeError, match="extra must be"):
        store.commit(5, extra)
    assert store.step is None


def test_an_exception_leaves_the_last_commit(path):
    def train():
        with es.Store(path) as store:
            store.table("t", 4, capacity=1).lookup([1])
            store.commit()
            store["t"].lookup(range(100))
            store.table("u", 4)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()
    with es.Store(path) as store:
        assert (list(store.tables), list(contents(store["t"]))) == (["t"], [1])


def test_close_commits_but_rollback_still_finds_the_explicit_commit(path):
    with es.Store(path) as store:
        store.table("t", 4).lookup([1])
        store.commit(1)
        store["t"].lookup([2])
    with es.Store(path) as store:
        assert (len(store["t"]), store.changed_since_commit) == (2, True)
        store.rollback()
        assert (len(store["t"]), store.changed_since_commit) == (1, False)
    with es.Store(path) as store:
        assert (len(store["t"]), store.changed_since_commit, store.step) == (1, False, 1)


def test_rollback_without_a_commit_is_refused(store):
    store.table("t", 4).lookup([1])
    for name in (None, "best"):
        with pytest.raises(ValueError, match="commit"):
            store.rollback(name)
    assert len(store["t"]) == 1


def test_tables_stay_valid_with_their_capacity_through_rollback(store):
    table = store.table("t", 4, capacity=100, optimizer=es.optim.SGD(1))
    dropped = store.table("dropped", 4)
    table.lookup(range(10))
    store.commit()
    store.table("t", capacity=3).optimizer.lr = 5
    store.drop("dropped")
    late = store.table("late", 4)
    store.rollback()
    table.lookup(range(10))
    assert (table.optimizer.lr, table.stats().cached_rows, len(dropped)) == (1, 3, 0)
    with pytest.raises(es.ClosedError, match="rolled back"):
        late.lookup([1])


def test_a_kept_commit_outlives_later_ones_until_released(path):
    with es.Store(path) as store:
        for step in range(6):
            store.table("t", 1).assign([1], [[step]])
            store.commit(step, {"at": step}, keep="best" if step == 2 else None)
        assert commit_count(path) == 2
    with es.Store(path) as store:
        store.rollback("best")
        assert store.kept == ("best",)
        store.release("best")
        assert (store["t"].lookup(1).item(), store.step, store.extra) == (2, 2, {"at": 2})
        store.commit()
        assert (store.kept, commit_count(path), store.extra) == ((), 1, {"at": 2})


def test_a_commit_writes_only_the_changed_rows_and_links_the_rest(store, path):
    table = store.table("t", 64, capacity=5000)
    table.lookup(range(20_000))
    store.commit(keep="first")
    written = table.stats().disk_writes
    table.lookup(range(20_000), train=False)
    table.lookup([1, 2, 3])
    store.commit()
    assert table.stats().disk_writes - written == 3
    first, second = (
        {p.stat().st_ino: p.stat().st_size for p in folder.rglob("*.sst")}
        for folder in sorted((path / "commits").iterdir())
    )
    assert 0 < sum(size for inode, size in second.items() if inode not in first) < 5000


def test_opening_and_reading_commits_nothing(path):
    with es.Store(path) as store:
        store.table("t", 4).lookup([1])
    before = files_in(path)
    with es.Store(path) as store:
        store.table("t", 4).lookup([1, 2], train=False)
    assert files_in(path) == before


def test_a_prepared_commit_counts_only_once_published(store, path):
    store.table("t", 4).lookup([1])
    store.commit(1)
    store["t"].lookup([2])
    with store._session.whole() as engine:
        head, commit = engine.prepare(engine.fix_commit(CommitRequest(True, time=0, step=2)), "id")
        assert (commit.store_id, commit.rank, commit.world_size) == (head.store_id, 0, 1)
        with es.Store(path, read_only=True) as reader:
            assert (reader.step, len(reader["t"])) == (1, 1)
        engine.publish(head, commit)
    with es.Store(path, read_only=True) as reader:
        assert (reader.step, len(reader["t"])) == (2, 2)


def test_a_commit_that_fails_can_be_tried_again(store, path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    store.table("t", 4).lookup([1])
    with monkeypatch.context() as patch:
        patch.setattr(StoreFolder, "prepare_head", full)
        with pytest.raises(es.StorageError, match="No space left"):
            store.commit(1)
    assert (store.step, store.changed_since_commit) == (None, True)
    store.commit(2)
    store.close()
    with es.Store(path) as reopened:
        assert (reopened.step, len(reopened["t"])) == (2, 1)


def test_a_scratch_store_warns_on_commit_and_leaves_nothing():
    with es.Store() as store:
        store.table("t", 4).lookup([1])
        with pytest.warns(UserWarning, match="nothing is kept"):
            store.commit()
        assert store.path.exists()
    assert not store.path.exists()


def test_a_closed_store_says_so(store):
    table = store.table("t", 4)
    store.close()
    store.close()
    for call in (lambda: table.lookup([1]), lambda: len(table), store.commit, lambda: store["t"]):
        with pytest.raises(es.ClosedError, match="is closed"):
            call()


def test_a_reader_holds_its_commit_while_the_writer_moves_on(store, path):
    table = store.table("t", 4, capacity=2, optimizer=es.optim.Adam())
    vectors = table.lookup(range(50))
    store.commit(1)
    with es.Store(path, read_only=True) as reader:
        for step in (2, 3):
            table.update(range(50), vectors)
            store.commit(step)
        served = reader.table("t", capacity=5)
        assert (served.lookup(range(50)) == vectors).all()
        assert not served.lookup(99).any()
        for change in (
            lambda: served.lookup([1], train=True),
            lambda: served.delete([1]),
            lambda: reader.table("t", optimizer=dataclasses.replace(table.optimizer, lr=1)),
            lambda: reader.table("new", 4),
            reader.commit,
        ):
            with pytest.raises(es.ReadOnlyError):
                change()
        assert commit_count(path) == 2
    store.commit()
    assert commit_count(path) == 1


def test_a_table_that_comes_back_has_its_own_capacity(store):
    table = store.table("t", 4, capacity=10)
    store.commit()
    store.drop("t")
    store.table("t", 4, capacity=None)
    store.rollback()
    assert table.capacity == 10


@pytest.mark.parametrize(
    ("owner", "stage", "included"),
    [
        (Engine, "catch_up", True),
        (StoreFolder, "prepare", False),
        (StoreFolder, "publish", False),
        (StoreFolder, "remove_unused", False),
    ],
)
def test_other_threads_use_the_tables_while_a_commit_writes(
    store, path, monkeypatch, owner, stage, included
):
    ids, real = np.arange(300), getattr(owner, stage)
    for name in "ab":
        store.table(name, 1, capacity=10, optimizer=es.optim.SGD(1.0)).assign(
            ids, np.ones((300, 1))
        )

    def train():
        store.update(dict.fromkeys("ab", (ids, np.ones((300, 1)))))
        store["a"].delete([5])
        store["a"].scan().read_all()  # by now these changes are in files

    def beside_training(*arguments):
        monkeypatch.setattr(owner, stage, real)
        pool.submit(train).result(60)
        return real(*arguments)

    monkeypatch.setattr(owner, stage, beside_training)
    with ThreadPoolExecutor(1) as pool:
        store.commit()
    assert (len(store["a"]), store.changed_since_commit) == (299, not included)
    with es.Store(path, read_only=True) as reader:
        assert len(contents(reader["a"])) == 300 - included
        for name in "ab":
            assert (reader[name].lookup(ids) == 1 - included).all()
