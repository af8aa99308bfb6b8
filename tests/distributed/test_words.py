"""The words of a sharded table, beside one store's."""

import numpy as np
import pytest

import emberstore as es
from emberstore.distributed import ShardedStore
from tests.distributed.ranks import on_ranks
from tests.support import Clock, colliding_salt

WORDS = [f"word {n}" for n in range(200)]
SETTINGS = {"admission": es.admit.MinCount(2), "max_cold_secs": 2, "capacity": 9}


@on_ranks(2, 4)
def test_shards_keep_the_words_that_one_store_does(group, folder):
    clock, rng, ids = Clock(), np.random.default_rng(0), es.hash_ids(WORDS)
    with (
        ShardedStore(folder / "store", group, clock=clock) as store,
        ShardedStore(folder / "replica", group, clock=clock) as replica,
        es.Store(folder / f"one{group.rank()}", clock=clock) as one,
    ):
        sharded, plain = (each.table("t", 2, **SETTINGS) for each in (store, one))
        for step in range(6):
            clock.now += 1
            batches = [rng.choice(WORDS, 20 * rank) for rank in range(group.size())]
            own = sharded.ids_of(batches[group.rank()])
            np.testing.assert_array_equal(own, es.hash_ids(batches[group.rank()]))
            sharded.lookup(own[::2])
            plain.lookup(plain.ids_of(np.concatenate(batches))[::2])
            assert sharded.evict() == plain.evict()
            expected = plain.words(ids)
            assert sharded.words(ids[group.rank() :]) == expected[group.rank() :]
            store.snapshot(folder / f"{step}", base=folder / f"{step - 1}" if step else None)
            replica.restore(folder / f"{step}")
            assert replica["t"].words(ids) == expected
        assert 0 < expected.count(None) < len(WORDS)
        one.snapshot(folder / f"whole{group.rank()}")
        one.restore(folder / "5")
        assert one["t"].words(ids) == expected
        store.commit()  # every rank has written its snapshot after this
        replica.restore(folder / "whole0")
        assert replica["t"].words(ids) == expected


@on_ranks(2)
def test_words_of_two_ranks_with_one_id_are_refused_on_both(group, folder):
    with ShardedStore(folder, group) as store:
        table = store.table("t", 2)
        store.commit()
        word, salt = [("cat", 0), ("dog", colliding_salt("dog", "cat"))][group.rank()]
        with pytest.raises(ValueError, match="'cat' and 'dog' both have the id"):
            table.ids_of([*WORDS, word], salt)
        with pytest.raises(TypeError, match="words must be text"):
            table.ids_of([1] if group.rank() else WORDS)
        assert table.words(es.hash_ids([*WORDS, word], salt)) == [None] * 201
        assert not store.changed_since_commit
        table.ids_of(["cat"] * group.rank())
        assert store.changed_since_commit
