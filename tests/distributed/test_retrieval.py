"""The fallback row, samplers and searches of a sharded table, beside one store's."""

import numpy as np
import pytest

import emberstore as es
from emberstore.distributed import ShardedStore
from tests.distributed.ranks import on_ranks
from tests.distributed.support import assert_same_table, on_all
from tests.support import Clock

SETTINGS = {"optimizer": es.optim.Adagrad(0.1), "admission": es.admit.MinCount(2), "padding_id": 0}


def trained(store, one, group, clock):
    """Each rank has its own ids, with gradients whose sums are exact in any order."""
    sharded, plain = (
        each.table("t", 4, capacity=9, fallback_id=-1, **SETTINGS) for each in (store, one)
    )
    rng, mine = np.random.default_rng(0), slice(30 * group.rank(), 30 * group.rank() + 30)
    for step in range(8):
        clock.now += 1
        ids, observe = rng.integers(0, 150, 30 * group.size()), step % 3 < 2
        grads = rng.integers(-4, 5, (len(ids), 4))
        ours = sharded.lookup(ids[mine], train=observe, return_found=True)
        theirs = plain.lookup(ids, train=observe, return_found=True)
        np.testing.assert_equal(ours, tuple(array[mine] for array in theirs))
        sharded.update(ids[mine], grads[mine], observe=observe)
        plain.update(ids, grads, observe=observe)
    return sharded, plain


@on_ranks(1, 2, 4)
def test_shards_give_what_one_store_does(group, folder):
    clock = Clock()
    with ShardedStore(folder, group, clock=clock) as store, es.Store(clock=clock) as one:
        sharded, plain = trained(store, one, group, clock)
        assert_same_table(sharded, plain, exact=True)
        assert sharded.delete([-1]) == 0
        bags = {"t": es.Bags([0, 500, 3, 4], [0, 2, 4], mode="mean")}
        np.testing.assert_equal(
            *(s.lookup(bags, train=False, return_found=True) for s in (store, one))
        )
        np.testing.assert_equal(sharded.to_numpy(), plain.to_numpy())

        queries = np.random.default_rng(group.rank()).standard_normal((group.rank(), 4))
        exclude = [range(n, 150, 2) for n in range(group.rank())]
        np.testing.assert_equal(*(t.top_k(queries, 60, exclude=exclude) for t in (sharded, plain)))

        ids, chances = plain.sampler().draw(5000)
        for pool in (1000, 10):
            sampler = sharded.sampler(pool=pool)
            drawn, found = sampler.draw(50)
            np.testing.assert_allclose(found, [chances[ids == i][0] for i in drawn], rtol=1e-12)
            assert len(sampler) == min(pool, len(plain) - 1)
            assert len({*on_all(group, int(drawn @ np.arange(50)))}) == group.size()


@on_ranks(2)
def test_what_one_rank_refuses_is_refused_on_all(group, folder):
    with ShardedStore(folder, group) as store:
        table, rank = store.table("t", 1, **SETTINGS), group.rank()
        for call, message in (
            (lambda: table.update([1], [[1]], observe=rank == 0), "the same observe"),
            (lambda: table.top_k([1], 1 + rank), "the same k"),
            (lambda: table.top_k([1] * (1 + rank), 1), "the table's dim"),
            (lambda: table.sampler(pool=rank), "pool must be"),
        ):
            with pytest.raises(ValueError, match=message):
                call()
        assert table.updates == 0
