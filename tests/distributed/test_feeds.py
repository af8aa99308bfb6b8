"""Feeds between sharded and plain stores."""

import os
import threading
from dataclasses import astuple

import pytest

import emberstore as es
from emberstore.distributed import ShardedStore
from emberstore.format.snapshot import fetching
from emberstore.format.snapshot.manifest import Manifest
from tests.distributed.ranks import on_ranks
from tests.distributed.support import assert_same_table, on_all

WORDS = [f"word {n}" for n in range(40)]


@on_ranks(2)
def test_shards_publish_one_link_that_any_store_pulls(group, folder):
    feed, rank, ids = folder / "feed", group.rank(), es.hash_ids(WORDS)
    with (
        pytest.MonkeyPatch.context() as patch,
        ShardedStore(folder / "store", group) as store,
        ShardedStore(folder / "replica", group) as replica,
        es.Store(folder / f"one{rank}") as one,
    ):
        patch.setattr(fetching, "MAX_DELTAS", 2)
        table = store.table("t", 16, capacity=20, optimizer=es.optim.Adagrad())
        table.lookup(range(rank, 2000, 2))
        for step in range(5):
            own = table.ids_of(WORDS[8 * step + rank : 8 * step + 8 : 2])
            table.update(own, table.lookup(own))
            table.delete([2 * step + rank])
            store.commit(step, {"step": step})
            if pending := store.publish(feed, wait=step % 2 == 0):
                pending.result()
            assert bool(Manifest.read(feed / f"link-{step + 1:012}").base) == (step > 0)
            assert store.feeds == (str(feed),)
            assert one.pull(feed)
            assert_same_table(table, one["t"], exact=True)
            if step in (0, 4):
                assert [replica.pull(feed), replica.pull(feed)] == [True, False]
        assert_same_table(replica["t"], one["t"], exact=True)
        assert replica["t"].words(ids) == one["t"].words(ids) == WORDS
        assert replica["t"].state_token == table.state_token
        assert replica.extra == one.extra == {"step": 4}
        store.forget(feed)
        assert store.feeds == ()


@on_ranks(2)
def test_a_failure_on_one_rank_is_one_on_all_and_the_loop_goes_on(group, folder):
    feed, rank, stop, statuses = folder / "feed", group.rank(), threading.Event(), []
    with (
        ShardedStore(folder / "store", group) as store,
        ShardedStore(folder / "replica", group) as replica,
    ):
        store.table("t", 2).lookup(range(100))
        with pytest.raises(ValueError, match="same uri"):
            store.publish(folder / f"feed{rank}")
        store.publish(feed)
        file = feed / "link-000000000001/000-t-rows-00001-00000.arrow"

        def report(status):
            statuses.append(status)
            if rank == 0 and status.error:
                os.rename(folder / "away", file)
            elif rank == 1 and not status.error:
                stop.set()

        if rank == 0:
            os.rename(file, folder / "away")
        on_all(group, 0)
        es.follow(replica, feed, every=0, stop=stop, report=report)
        assert [astuple(status)[:3] for status in statuses] == [(1, 1, 1), (2, 1, 0)]
        assert f"{file} is missing" in statuses[0].error
        assert len(replica["t"]) == 100


@on_ranks(2)
def test_a_feed_that_the_ranks_do_not_share_is_refused(group, folder):
    with ShardedStore(folder / "store", group) as store:
        store.table("t", 2).lookup(range(100))
        with pytest.raises(es.StorageError, match="same place for all ranks"):
            store.publish(f"memory://{folder.name}/feed")  # each process has its own
        assert store.feeds == ()
