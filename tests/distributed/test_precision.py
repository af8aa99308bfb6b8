"""Narrow tables and slim snapshots in a sharded store."""

import numpy as np
import pytest

import emberstore as es
from emberstore.distributed import ShardedStore
from tests.distributed.ranks import on_ranks
from tests.distributed.support import assert_same_table
from tests.support import Clock

IDS = np.arange(200)
SETTINGS = {"dtype": "float16", "state_dtype": "bfloat16", "optimizer": es.optim.Adagrad(0.01)}


def step(sharded, plain, group, ids):
    """Each id comes from one rank, so no sum depends on the order of the ranks."""
    own = ids[group.rank() :: group.size()]
    sharded.update(own, sharded.lookup(own) + 1)
    plain.update(ids, plain.lookup(ids) + 1)


@on_ranks(2)
def test_shards_round_as_one_store_does_and_serve_the_same_codes(group, folder):
    clock, how = Clock(), {"with_state": False, "dtype": "int8"}
    with ShardedStore(folder / "store", group, clock=clock) as store, es.Store(clock=clock) as one:
        sharded, plain = (each.table("t", 9, capacity=20, **SETTINGS) for each in (store, one))
        for number in range(3):
            step(sharded, plain, group, IDS[number * 50 :])
            assert_same_table(sharded, plain, exact=True)
            base = folder / str(number - 1) if number else None
            store.snapshot(folder / str(number), base=base, **how)
        with pytest.raises(Exception, match="overflows float16"):
            sharded.assign([group.rank()], np.full((1, 9), 1e5 * group.rank()))
        assert_same_table(sharded, plain, exact=True)

        one.snapshot(own := folder / f"own{group.rank()}", **how)
        one.restore(own)
        store.restore(folder / "2")
        assert_same_table(sharded, plain, exact=True)
        np.testing.assert_array_equal(sharded.lookup([*IDS, -1]), plain.lookup([*IDS, -1]))
        assert len(sharded) == len(IDS)


@on_ranks(2)
def test_all_shards_write_a_table_whole_once_one_has_stopped_taking_notes(group, folder):
    with ShardedStore(folder / "store", group) as store, es.Store() as other:
        table = store.table("t", 2)
        table.lookup(IDS)
        store.snapshot(folder / "full")
        own = table.scan().read_all()["id"].to_numpy()[: len(IDS) * group.rank()]
        for number in range(2):
            table.lookup(own)
            store.snapshot(folder / str(number), with_state=False)
            table.delete(own)
        store.snapshot(folder / "delta", base=folder / "full")
        other.restore(folder / "delta")
        assert_same_table(table, other["t"], exact=True)
