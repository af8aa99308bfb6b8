"""Commits, opening, snapshots and readers of a sharded store."""

import shutil
import signal

import numpy as np
import pyarrow.dataset
import pytest
import torch.distributed as dist

import emberstore as es
from emberstore import tools
from emberstore.distributed import ShardedStore, _coordinator
from emberstore.format.snapshot.reader import Snapshot
from emberstore.tiers.store_folder import StoreFolder
from tests.distributed.ranks import group_of, on_ranks
from tests.distributed.support import (
    assert_same_rows,
    assert_same_table,
    everything,
    local_state,
    on_all,
)
from tests.support import Clock, files_in, flip_bit, handling, signal_before

RULES = {"optimizer": es.optim.Adam(0.1), "admission": es.admit.MinCount(2)}


def train(store, step):
    """The same global step on any number of ranks, and to the bit: rank 0 brings all of it."""
    rng, table = np.random.default_rng(step), store["t"]
    ids = rng.integers(0, 2000, 0 if getattr(store, "rank", 0) else 1500)
    table.update(ids, table.lookup(ids) + rng.standard_normal((len(ids), 4)))
    table.delete(ids[:40])


def single_after(steps):
    store = es.Store(clock=Clock())
    store.table("t", 4, **RULES)
    for step in range(steps):
        train(store, step)
    return store


def started(path, group, steps=1):
    store = ShardedStore(path, group, clock=Clock())
    store.table("t", 4, capacity=50, **RULES)
    for step in range(steps):
        train(store, step)
    return store


def once(group, action):
    """Rank 0 acts while the others wait."""
    dist.barrier(group)
    if group.rank() == 0:
        action()
    dist.barrier(group)


@on_ranks(1, 2)
def test_commits_are_kept_rolled_back_and_reopened(group, folder):
    extra = {"dense": np.random.default_rng(0).bytes(2500)}
    with started(folder, group) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_coordinator, "_EXTRA_BYTES_PER_ROUND", 1000)
        store.commit(1, None if group.rank() else extra, keep="best")
        first = local_state(store["t"])
        train(store, 1)
        store.commit(2)
        second = local_state(store["t"])
        train(store, 2)
        third = local_state(store["t"])
    with ShardedStore(folder, group, create=False) as store:
        table = store["t"]
        assert (store.step, store.extra, store.kept) == (2, extra, ("best",))
        assert (store.changed_since_commit, local_state(table)) == (True, third)
        store.rollback()
        assert local_state(table) == second
        store.rollback("best")
        assert (store.step, local_state(table)) == (1, first)
        store.release("best")
        store.commit(3, "same on all")
        assert len(list(folder.glob(f"shard-0000{group.rank()}/commits/*"))) == 1
    with ShardedStore(folder, group) as store:
        assert (store.extra, store.kept, local_state(store["t"])) == ("same on all", (), first)
    assert tools.verify(folder / f"shard-0000{group.rank()}").ok


@on_ranks(2)
def test_a_commit_that_fails_on_one_rank_leaves_all_on_one_commit(group, folder):
    def full(*_):
        raise OSError(28, "No space left on device")

    with started(folder, group) as store:
        store.commit(1)
        train(store, 1)
        for phase, step in (("prepare_head", 1), ("publish", 2)):
            state = local_state(store["t"])
            with pytest.MonkeyPatch.context() as patch:
                if group.rank() == 1:
                    patch.setattr(StoreFolder, phase, full)
                with pytest.raises(es.StorageError, match="No space"):
                    store.commit(2)
            with ShardedStore(folder, group, read_only=True) as reader:
                assert reader.step == step
        with pytest.raises(es.StorageError, match="cut short"):
            store["t"].lookup([1])
        store.rollback()
        assert (store.step, local_state(store["t"])) == (2, state)


@on_ranks(2)
def test_a_change_that_fails_on_one_rank_cannot_be_committed(group, folder):
    with started(folder, group) as store:
        store.commit(1)
        before = local_state(store["t"])
        with pytest.MonkeyPatch.context() as patch:
            if group.rank() == 1:
                patch.setattr("emberstore.tiers.table.TieredTable.delete", lambda *_: 1 / 0)
            with pytest.raises((ZeroDivisionError, RuntimeError), match="division"):
                store["t"].delete(range(2000))
        with pytest.raises(es.StorageError, match="cut short"):
            store.commit(2)
        store.rollback()
        assert local_state(store["t"]) == before


@on_ranks(2)
def test_a_missing_stale_or_foreign_shard_raises_on_all_and_harms_nothing(group, folder):
    path, shard = folder / "store", folder / "store/shard-00001"
    started(folder / "other", group).close()
    started(path, group).close()
    once(group, lambda: shutil.copytree(shard, folder / "old"))
    with ShardedStore(path, group) as store:
        store.commit(5)
    once(group, lambda: shard.rename(folder / "right"))
    for source, message in [
        (None, "shard of rank 1 is missing"),
        (folder / "old", r"no commit in common.*\[2, 1\]"),
        (folder / "other/shard-00001", "another store"),
        (path / "shard-00000", "holds the shard of rank 0"),
    ]:
        once(group, lambda: source and shutil.copytree(source, shard))  # noqa: B023
        before = files_in(path)
        dist.barrier(group)  # A rank has a file of its own while it tries to open.
        for read_only in (False, True):
            with pytest.raises(es.CorruptionError, match=message):
                ShardedStore(path, group, read_only=read_only)
        dist.barrier(group)
        assert files_in(path) == before
        once(group, lambda: shutil.rmtree(shard, ignore_errors=True))
    once(group, lambda: (folder / "right").rename(shard))
    with ShardedStore(path, group) as store:
        assert store.step == 5
        with pytest.raises(es.LockedError):
            ShardedStore(path, group)


@on_ranks(2)
def test_ranks_on_each_others_disks_do_not_begin_a_new_store(group, folder):
    started(folder / f"disk{group.rank()}", group).close()
    with pytest.raises(es.CorruptionError, match="shard of rank 0 is missing"):
        ShardedStore(folder / f"disk{1 - group.rank()}", group)


@on_ranks(2)
def test_other_places_are_refused(group, folder):
    once(group, lambda: (es.Store(folder / "plain").close(), (folder / "file").touch()))
    for path, options, message in [
        (folder / "plain", {}, "not sharded"),
        (folder / "file", {}, "is a file"),
        (folder, {}, "other files"),
        (folder / "new", {"create": False}, "no store"),
        (folder / "new", {"read_only": True}, "no store"),
    ]:
        with pytest.raises(es.NotAStoreError, match=message):
            ShardedStore(path, group, **options)
    with pytest.raises(ValueError, match="threads"):
        ShardedStore(folder / "new", group, threads=group.rank())
    with pytest.raises(TypeError, match="group must"):
        ShardedStore(folder / "new", "gloo")
    assert not (folder / "new").exists()


@on_ranks(2)
def test_one_shard_is_not_exported_as_if_it_were_the_table(group, folder):
    started(folder / "store", group).close()
    with pytest.raises(es.NotAStoreError, match="only one of the 2 shards"):
        tools.export_table(folder / f"store/shard-0000{group.rank()}", folder / "t.parquet")
    assert not (folder / "t.parquet").exists()


def write_chain(folder):
    with started(folder / "store", group_of(2), steps=2) as store:
        store.commit(2, {"offset": 2})
        store.snapshot(folder / "full")
        train(store, 2)
        store.snapshot(folder / "delta", base=folder / "full")
        with pytest.raises(FileExistsError):
            store.snapshot(folder / "full")
        return store["t"].state_token


def restore_and_go_on(size, folder):
    group = group_of(size)
    if size != 2:
        with pytest.raises(
            es.NotAStoreError, match=r"2 shards.*write a snapshot there and restore"
        ):
            ShardedStore(folder / "store", group)
    with ShardedStore(folder / f"store{size}", group, clock=Clock()) as store:
        store.restore(folder / "delta")
        assert (store.step, store.extra) == (2, {"offset": 2})
        token = store["t"].state_token
        train(store, 3)
        with single_after(4) as single:
            assert_same_table(store["t"], single["t"], exact=True)
            assert sum(on_all(group, store["t"].stats().waiting)) == single["t"].stats().waiting
        store.snapshot(folder / f"next{size}", base=folder / "delta")
        return token


def test_a_snapshot_of_two_ranks_restores_into_three_into_one_and_into_a_plain_store(
    pool, tmp_path
):
    tokens = pool.run(2, write_chain, tmp_path)
    for size in (3, 1):
        tokens += pool.run(size, restore_and_go_on, size, tmp_path)
    assert len(set(tokens)) == 1
    tools.merge(tmp_path / "next3", tmp_path / "merged")
    for name, steps in [("full", 2), ("delta", 3), ("next3", 4), ("next1", 4), ("merged", 4)]:
        assert tools.verify(tmp_path / name).ok
        with es.Store() as plain, single_after(steps) as single:
            plain.restore(tmp_path / name)
            assert_same_table(plain["t"], single["t"], exact=True)
            assert plain["t"].stats().waiting == single["t"].stats().waiting > 0
    files = sorted((tmp_path / "full").glob("*-t-rows-*.arrow"))
    with single_after(2) as single:
        rows = pyarrow.dataset.dataset(files, format="arrow").to_table().sort_by("id")
        assert_same_rows(rows, everything(single["t"]), exact=True)
    for path in (tmp_path / "store", tmp_path / "store/shard-00000"):
        for read_only in (False, True):
            with pytest.raises(es.NotAStoreError, match="write a snapshot there and restore it"):
                es.Store(path, read_only=read_only)


@on_ranks(4)
def test_ranks_restore_a_plain_snapshot_and_read_only_their_own_files_of_theirs(group, folder):
    def write():
        (folder / "words.txt").write_text("cat 1 2\ndog 3 4\n")
        with single_after(1) as single:
            tools.import_table(folder / "words.txt", single, table="w")
            single.snapshot(folder / "plain")

    once(group, write)
    with ShardedStore(None, group) as store, single_after(1) as single:
        store.restore(folder / "plain")
        assert_same_table(store["t"], single["t"], exact=True)
        store.snapshot(folder / "ours")
        ranks, records = set(), Snapshot.records
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Snapshot, "records", lambda *a: (ranks.add(a[3]), records(*a))[1])
            store.restore(folder / "ours")
        assert ranks == {group.rank()}
        assert_same_table(store["t"], single["t"], exact=True)
    assert tools.verify(folder / "ours").ok
    assert tools.inspect(folder / "ours").tables["w"].words == 2


@on_ranks(2)
def test_a_snapshot_or_restore_that_fails_on_one_rank_leaves_nothing(group, folder):
    with started(folder / "store", group) as store:
        store.snapshot(folder / "out/good")
        with pytest.raises(es.StorageError, match="folder that all ranks share"):
            store.snapshot(folder / f"disk{group.rank()}/s")
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division"):
            store.snapshot(folder / "out/bad", progress=lambda *_: 1 / (1 - group.rank()))
        dist.barrier(group)
        assert [path.name for path in (folder / "out").iterdir()] == ["good"]
        train(store, 1)
        store.snapshot(folder / "out/delta", base=folder / "out/good")
        once(group, lambda: flip_bit(next((folder / "out/good").glob("*rows-00001-*"))))
        train(store, 2)
        before = local_state(store["t"])
        with pytest.raises(es.CorruptionError, match=r"rows-00001-00000\.arrow is damaged"):
            store.restore(folder / "out/delta")
        assert local_state(store["t"]) == before


@on_ranks(2)
def test_a_sharded_replica_follows_deltas_and_its_readers_refresh(group, folder):
    with started(None, group) as trainer, ShardedStore(folder / "replica", group) as replica:
        trainer.snapshot(folder / "0")
        replica.restore(folder / "0")
        replica.commit(0)
        with ShardedStore(folder / "replica", group, read_only=True) as reader:
            served, ids = reader["t"], np.arange(2000)
            for step in (1, 2):
                train(trainer, step)
                trainer.snapshot(folder / f"{step}", base=folder / f"{step - 1}")
                once(group, lambda: shutil.rmtree(folder / f"{step - 1}"))  # noqa: B023
                replica.restore(folder / f"{step}")
                replica.commit(step)
                with reader.pinned():
                    old = served.lookup(ids), len(served)
                    assert reader.refresh()
                    assert (served.lookup(ids) == old[0]).all()
                    assert len(served) == old[1]
                assert not reader.refresh()
                assert (reader.step, local_state(served)) == (step, local_state(trainer["t"]))
                assert (served.lookup(ids) == trainer["t"].lookup(ids, train=False)).all()
            with pytest.raises(es.ReadOnlyError):
                served.lookup(ids, train=True)


@on_ranks(2)
def test_handlers_of_sigterm_that_come_in_the_same_call_commit_after_it(group, folder):
    with started(folder / "store", group) as store, pytest.MonkeyPatch.context() as patch:
        signal_before(patch, dist, "all_to_all_single", signal.SIGTERM)
        with handling(signal.SIGTERM, lambda *_: store.commit(7)):
            store["t"].lookup([1, 2])
        assert (store.step, store.changed_since_commit) == (7, False)


@on_ranks(2)
def test_times_are_clamped_on_whichever_shard_has_them(group, folder):
    with ShardedStore(folder / "store", group, clock=(clock := Clock(1e12))) as store:
        table = store.table("t", 4, max_cold_secs=10)
        table.lookup([1])
        store.commit()
        clock.now, token = 1000 + 99 * store.rank, table.state_token
        assert table.clamp_times() == 1
        assert (table.state_token, store.changed_since_commit) == (token, True)
        assert table.rows([1])["last_seen"].to_pylist() == [1000]
        clock.now += 11
        assert table.evict() == 1
