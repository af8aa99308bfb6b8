"""The fallback row, samplers and searches of a sharded table, beside one store's."""

import numpy as np
import pytest
import torch

import emberstore as es
import emberstore.nn.torch as enn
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
def test_an_update_beside_a_fallback_marks_rows_as_used_on_every_shard(group, folder):
    clock, ids = Clock(), np.arange(1, 21)
    with ShardedStore(folder, group, clock=clock) as store:
        rules = {"optimizer": es.optim.SGD(1), "max_cold_secs": 10}
        tables = [store.table("t", 1, fallback_id=-1, **rules), store.table("u", 1, **rules)]
        vectors = store.lookup({"t": ids, "u": ids})
        clock.now += 11
        store.update({name: (ids, vectors[name]) for name in "tu"})
        assert [table.evict() for table in tables] == [0, 0]


@on_ranks(2)
def test_the_fallback_row_is_no_lookup_of_its_own(group, folder):
    with ShardedStore(folder, group) as store:
        table = store.table("t", 1, fallback_id=-1)
        table.lookup([group.rank()], train=False)
        assert sum(on_all(group, table.stats().hits + table.stats().misses)) == 2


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


@on_ranks(2)
def test_layers_train_negatives_and_the_fallback_row_as_in_one_store(group, folder):
    """Only rank 0's loss uses its negatives, so the ranks' steps differ in what they observed."""
    clock, rank, rule = Clock(), group.rank(), {"optimizer": es.optim.SGD(1), "max_cold_secs": 5}
    with ShardedStore(folder, group, clock=clock) as store, es.Store(clock=clock) as one:
        tables = [s.table("t", 2, fallback_id=-1, **SETTINGS | rule) for s in (store, one)]
        for table in tables:
            table.assign(np.arange(-1, 20), np.arange(42).reshape(21, 2))
        sharded, plain = (enn.Embedding(table) for table in tables)
        optimizers = enn.TableOptimizer(sharded), enn.TableOptimizer(plain)
        seen, drawn = torch.tensor([[1, 2, 0, 50], [2, 3, 51, 52]]), torch.arange(10, 30)
        for step in range(3):
            clock.now += 3
            ours, found = sharded(seen[rank], return_found=True)
            theirs, expected = plain(seen, return_found=True)
            assert torch.equal(found, expected[rank])
            assert torch.equal(ours, theirs[rank])
            negatives = sharded(drawn, observe=False)
            (ours.sum() + (0 if rank else negatives.sum())).backward()
            ((theirs.sum() + plain(drawn, observe=False).sum()) / 2).backward()
            for optimizer in optimizers:
                if step == 1:  # The ranks' gradients are then averaged before the step.
                    optimizer.clip_grad_value_(100)
                optimizer.step()
        assert_same_table(*tables, exact=True)
        tables[0].evict()
        assert tables[0].to_numpy()[0].tolist() == [-1, 1, 2, 3, 50, 51, 52]
