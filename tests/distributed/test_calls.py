"""A sharded store does what one store does with the ranks' batches laid end to end."""

import inspect
import itertools
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore import tools
from emberstore.distributed import ShardedStore, ShardedTable
from emberstore.distributed._store import gather_notes
from emberstore.format.shards import Shard, owners
from tests.distributed.ranks import on_ranks
from tests.distributed.support import assert_same_rows, assert_same_table, local_state, on_all
from tests.support import EDGE_IDS, Clock, run_python

TABLES = {
    "a": {"dim": 5, "optimizer": es.optim.Adam(0.05), "admission": es.admit.MinCount(3)},
    "b": {
        "dim": 16,
        "dtype": "float64",
        "optimizer": es.optim.Adagrad(0.1),
        "admission": es.admit.Probability(0.3),
        "padding_id": 3,
        "max_cold_secs": 12,
    },
    "c": {"dim": 1, "optimizer": es.optim.SGD(0.1), "demote_after_secs": 2, "max_cold_secs": 20},
}
IDS = np.array([*EDGE_IDS, *range(1, 400)])


def halve_or_delete(vector, id):
    vector[0] /= 2
    if id % 17 == 0:
        return es.DELETE
    return 0


def fail_on_77(vector, id):
    vector[0] = 1.0 / (id - 77)


class Draw:
    """A global batch of bags, and this rank's part of it. Parts are uneven, and often empty."""

    def __init__(self, rng, group, dim):
        bags = rng.choice([0, 1, 30, 90], group.size())
        self.offsets = np.append(0, rng.integers(0, 5, bags.sum()).cumsum())
        self.ids = IDS[(len(IDS) * rng.random(self.offsets[-1]) ** 2).astype(int)]
        self.weights = rng.uniform(0.5, 2, len(self.ids))
        self.grads = rng.standard_normal((len(self.ids), dim))
        self.bag_grads = rng.standard_normal((bags.sum(), dim))
        first, last = np.append(0, bags.cumsum())[group.rank() : group.rank() + 2]
        self.bags, self.mine = slice(first, last), slice(*self.offsets[[first, last]])
        self.my_offsets = self.offsets[first : last + 1] - self.offsets[first]


def close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@on_ranks(2)
def test_each_rank_has_its_own_budget_and_looks_ahead(group, folder):
    rng, pool_bytes = np.random.default_rng(0), 60_000 * (1 + group.rank())
    options = {"memory": 2**20 + pool_bytes, "disk_buffer": 2**20, "clock": Clock()}
    with ShardedStore(folder, group, **options) as store, es.Store(clock=Clock()) as single:
        for each, name in itertools.product((store, single), "ab"):
            each.table(name, 8, optimizer=es.optim.SGD(1)).assign(range(4000), np.ones((4000, 8)))
        store.table("a", capacity=500)
        with pytest.raises(ValueError, match="raise memory"):
            store.table("c", 8, capacity="50KB")  # only rank 1 has room for it
        assert "c" not in store
        before = store["a"].stats().disk_reads
        batches = rng.integers(0, 4000, (60, 2, 100))
        for ids in es.prefetched(batches, lambda ids: (store["a"], ids[group.rank()]), 20):
            mine, ones = ids[group.rank()], np.ones((2, 100, 8))
            for name in "ab":
                close(store[name].lookup(mine), single[name].lookup(ids)[group.rank()])
                store[name].update(mine, ones[0])
                single[name].update(ids, ones)
        stats = [table.stats() for table in store.tables.values()]
        assert 0.8 * pool_bytes < sum(each.share_bytes for each in stats) <= pool_bytes
        assert stats[0].prefetched > 0.9 * (stats[0].disk_reads - before) > 0
        for name in "ab":
            assert_same_table(store[name], single[name])


@on_ranks(1, 2, 4)
def test_the_same_global_batches_give_what_a_single_store_has(group, folder):
    rng, clock = np.random.default_rng(0), Clock()
    own_clock = clock if group.rank() == 0 else lambda: 1 / 0  # only rank 0's is ever read
    with ShardedStore(folder, group, clock=own_clock) as store, es.Store(clock=clock) as single:
        for name, settings in TABLES.items():
            store.table(name, capacity=10 + 40 * group.rank(), **settings)
            single.table(name, capacity=None, **settings)
        deleted = 0
        for step in range(90):
            clock.now += 1
            name = "abc"[step % 3]
            ours, theirs = store[name], single[name]
            d = Draw(rng, group, ours.dim)
            ids, weights = d.ids[d.mine], d.weights[d.mine]
            match step // 3 % 6:
                case 0 | 3:
                    ours.prefetch(ids)
                    close(ours.lookup(ids), theirs.lookup(d.ids)[d.mine])
                    ours.update(ids, d.grads[d.mine])
                    theirs.update(d.ids, d.grads)
                case 1:
                    mode = rng.choice(["sum", "mean", "sqrtn"])
                    how, whole = (
                        {"mode": mode, "weights": weights},
                        {"mode": mode, "weights": d.weights},
                    )
                    pooled = theirs.pool(d.ids, d.offsets, **whole)
                    close(ours.pool(ids, d.my_offsets, **how), pooled[d.bags])
                    ours.update_pooled(ids, d.my_offsets, d.bag_grads[d.bags], **how)
                    theirs.update_pooled(d.ids, d.offsets, d.bag_grads, **whole)
                case 2:
                    matrix, whole = (d.my_offsets, ids, weights), (d.offsets, d.ids, d.weights)
                    close(ours.matmul(matrix), theirs.matmul(whole)[d.bags])
                    ours.update_matmul(matrix, d.bag_grads[d.bags])
                    theirs.update_matmul(whole, d.bag_grads)
                case 4:
                    close(ours.lookup(ids, train=False), theirs.lookup(d.ids, train=False)[d.mine])
                    assert (ours.contains(ids) == theirs.contains(d.ids)[d.mine]).all()
                    assert_same_rows(ours.rows(ids), theirs.rows(ids))
                    ours.touch(ids)
                    theirs.touch(d.ids)
                    deleted += (count := ours.evict())
                    assert count == theirs.evict()
                case 5:
                    ours.assign(ids, d.grads[d.mine])
                    theirs.assign(d.ids, d.grads)
                    assert ours.delete(ids[ids % 5 == 0]) == theirs.delete(d.ids[d.ids % 5 == 0])
            if step == 60:
                assert ours.transform(halve_or_delete) == theirs.transform(halve_or_delete)
            assert len(ours) == len(theirs)
            assert (5 in ours) == (5 in theirs)
        assert deleted
        for name in TABLES:
            assert_same_table(store[name], single[name], exact=False)
            stats = store[name].stats()
            assert sum(on_all(group, stats.waiting)) == single[name].stats().waiting
            assert stats.cached_rows <= 10 + 40 * group.rank()
            assert stats.rows == len(store[name].scan().read_all()) > 0
            assert sum(on_all(group, stats.rows)) == len(single[name])
            assert len(set(on_all(group, int(store[name].state_token[:15], 16)))) == 1


@on_ranks(1, 3)
def test_calls_over_several_tables(group, folder):
    rng = np.random.default_rng(1)
    with ShardedStore(None, group, clock=Clock()) as store, es.Store(clock=Clock()) as single:
        for name, settings in TABLES.items():
            store.table(name, capacity=30, **settings)
            single.table(name, **settings)
        for _ in range(12):
            a, b = Draw(rng, group, 5), Draw(rng, group, 16)
            ours = {"a": a.ids[a.mine, None], "b": es.Bags(b.ids[b.mine], b.my_offsets, "mean")}
            theirs = {"a": a.ids[:, None], "b": es.Bags(b.ids, b.offsets, "mean")}
            if group.rank() % 2:
                ours = dict(reversed(ours.items()))
            found, expected = store.lookup(ours), single.lookup(theirs)
            assert list(found) == list(ours)
            close(found["a"], expected["a"][a.mine])
            close(found["b"], expected["b"][b.bags])
            store["a"].store.update(
                {"a": (ours["a"], a.grads[a.mine, None]), "b": (ours["b"], b.bag_grads[b.bags])}
            )
            single.update({"a": (theirs["a"], a.grads[:, None]), "b": (theirs["b"], b.bag_grads)})
        assert store.lookup({}) == {}
        store.update({})
        for name in TABLES:
            assert_same_table(store[name], single[name], exact=group.size() == 1)
        scratch = store.path
    assert not scratch.exists()


@on_ranks(3)
def test_bad_input_on_one_rank_raises_on_all_and_changes_none(group, folder):
    ids, ones = np.arange(70), np.ones((70, 2))
    with ShardedStore(folder / "store", group) as store:
        t, u = (store.table(name, 2, capacity=8, optimizer=es.optim.SGD(10)) for name in "tu")
        picky = store.table("picky", 2, initializer=es.init.Custom(fail_on_77))
        store.lookup({"t": ids, "u": ids})
        t.lookup([77])
        store.commit(1)

        def with_first(value):
            return np.vstack([[[value, 1]], ones[1:]])

        cases = [
            (TypeError, "integers", lambda bad: t.lookup(ids * 1.0 if bad else ids + 100)),
            (TypeError, "train", lambda bad: t.lookup(ids, train=1 if bad else True)),
            (ValueError, "shape", lambda bad: t.update(ids, ones[bad:])),
            (ValueError, "position 0", lambda bad: t.update(ids, with_first(np.nan if bad else 1))),
            # These three are found by an owner, when other owners have done their part.
            (ValueError, "overflows", lambda bad: t.update(ids, with_first(3e38 if bad else 1))),
            (ValueError, "id 77", lambda bad: picky.lookup([77] if bad else ids)),
            (ValueError, "id 77", lambda bad: t.transform(fail_on_77)),
            (ValueError, "sum of", lambda bad: t.update([1, 1], [[3e38 * bad, 0]] * 2)),
            (ValueError, "offsets", lambda bad: t.pool(ids, [0, 70 + bad], mode="sum")),
            (
                ValueError,
                "bag 0",
                lambda bad: t.update_pooled([], [0, 0], [[np.inf if bad else 0, 0]], mode="sum"),
            ),
            (ValueError, "finite", lambda bad: t.assign(ids, with_first(np.inf if bad else 1))),
            (TypeError, "integers", lambda bad: t.delete(["x"] if bad else ids)),
            (KeyError, "no table", lambda bad: store.lookup({"x" if bad else "t": ids})),
            (
                ValueError,
                "'u'.*overflows",
                lambda bad: store.update({"t": (ids, ones), "u": (ids, with_first(3e38 * bad))}),
            ),
            (ValueError, "dim", lambda bad: store.table("new", 0 if bad else 4)),
            (ValueError, "capacity", lambda bad: store.table("t", seed=5, capacity=1 - bad)),
            (TypeError, "colour", lambda bad: store.table("t", **{"colour": 1} if bad else {})),
            (ValueError, "padding_id", lambda bad: store.table("t", padding_id=5)),
            (KeyError, "no table", lambda bad: store.drop("x" if bad else "t")),
            (TypeError, "extra", lambda bad: store.commit(2, object() if bad else None)),
            (ValueError, "kept", lambda bad: store.rollback("best")),
            # Each is right in itself, but the ranks disagree.
            (ValueError, "same calls", lambda bad: t.delete(ids) if bad else t.lookup(ids)),
            (ValueError, "same calls", lambda bad: store.commit() if bad else t.update(ids, ones)),
            (ValueError, "same tables", lambda bad: (u if bad else t).lookup(ids)),
            (ValueError, "same train", lambda bad: t.lookup(ids, train=bool(bad))),
            (ValueError, "same dim", lambda bad: store.table("new", 4 + bad)),
            (ValueError, "same step", lambda bad: store.commit(2 + bad)),
            (ValueError, "one extra", lambda bad: store.commit(2, [bad])),
        ]
        before = [local_state(table) for table in (t, u, picky)]
        for (error, message, call), culprit in itertools.product(cases, (0, 2)):
            with pytest.raises(error, match=message):
                call(int(group.rank() == culprit))
            assert [local_state(table) for table in (t, u, picky)] == before, message
            assert (store.step, store.changed_since_commit, len(store.tables)) == (1, False, 3)

        with pytest.raises(
            TypeError, match="^ids must" if group.rank() == 1 else "^on rank 1: ids"
        ):
            t.lookup(np.ones(1) if group.rank() == 1 else [1])
        t.optimizer.lr = 1 + group.rank() // 2
        for call in (lambda: t.update(ids, ones), store.commit):
            with pytest.raises(ValueError, match=r"'lr'.* rank 0 has 1.0 and rank 2 has 2.0"):
                call()
        t.optimizer.lr = 1
        vectors = t.lookup(ids)
        t.update(ids, ones)
        close(t.lookup(ids), vectors - 3)


@on_ranks(2)
def test_prefetched_ids_are_read_ahead_by_their_owners(group, folder):
    rng = np.random.default_rng(2)
    with ShardedStore(folder, group) as store:
        table = store.table("t", 4, capacity=500)
        vectors = table.lookup(np.arange(5000))
        # Each rank asks only for ids that the other owns.
        foreign = rng.permutation(np.flatnonzero(owners(np.arange(5000), 2) != group.rank()))
        before, sent = table.stats(), store._coordinator.wire.bytes_sent
        table.prefetch(foreign[:5])
        assert store._coordinator.wire.bytes_sent == sent
        for ids in es.prefetched(np.split(foreign[:2000], 40), lambda ids: (table, ids), depth=3):
            assert (table.lookup(ids) == vectors[ids]).all()
        after = table.stats()
        assert after.prefetched == after.disk_reads - before.disk_reads > 1000


@on_ranks(2)
def test_a_samplers_next_draws_overtake_the_batches_on_their_owners(group, folder):
    with ShardedStore(folder, group) as store:
        table = store.table("t", 4, capacity=100)
        vectors, sampler = table.lookup(np.arange(5000)), table.sampler()
        batches = np.split(np.arange(4000) // 2 + 2000 * group.rank(), 100)
        for ids in es.prefetched(batches, lambda ids: (table, ids), depth=30):
            sampler.prefetch(20)
            ids = np.append(ids, sampler.draw(20)[0])
            assert (table.lookup(ids) == vectors[ids]).all()
        assert table.stats().prefetched > 0.9 * table.stats().disk_reads


@on_ranks(2)
def test_equal_ids_cross_the_wire_once(group, folder):
    with ShardedStore(folder, group) as store:
        table, wire = store.table("t", 64, optimizer=es.optim.SGD()), store._coordinator.wire
        sent = []
        for repeats in (1, 20):
            ids, before = np.arange(1000).repeat(repeats), wire.bytes_sent
            table.update(ids, table.lookup(ids))
            sent.append(wire.bytes_sent - before)
        assert sent[0] == sent[1] < 1.1 * 500 * (2 * 256 + 20)
        assert table.rows([7])["count"].to_pylist() == [2 * 21]


@on_ranks(2)
def test_what_one_rank_may_ask_alone(group, folder):
    with ShardedStore(folder / "store", group) as store:
        table = store.table("t", 2)
        store.commit(1, "extra")
        token = table.state_token
        table.touch([5])
        table.lookup([])
        assert (table.state_token, store.changed_since_commit) == (token, False)
        table.lookup([5] if group.rank() else [])  # one shard changes
        assert table.state_token != token
        assert store.changed_since_commit
        token = table.state_token
        table.touch([5])
        if group.rank() == 1:
            assert (len(store["t"]), table.state_token, table.updates) == (1, token, 0)
            assert (store.step, store.extra, list(store.tables)) == (1, "extra", ["t"])
            assert (store.rank, store.world_size, store.path) == (1, 2, folder / "store")
            (folder / "in.txt").write_text("1 2\n3 0.5 0.5\n")
            with pytest.raises(ValueError, match="only one of the 2 shards"):
                tools.import_table(folder / "in.txt", store, table="t", merge=True)
        table.optimizer = es.optim.Adam()
        assert table.rows(pa.array([5])).column_names[-1] == "exp_avg_sq"
        assert (len(table), table.state_token) == (1, token)
        store.drop("t")
        with pytest.raises(es.ClosedError, match="dropped"):
            table.lookup([5])
    with pytest.raises(es.ClosedError, match="closed"):
        store.commit()


@on_ranks(2)
def test_a_bad_config_on_one_rank_raises_on_all(group, folder):
    config = folder / f"{group.rank()}.toml"
    config.write_text("[tables.t\n" if group.rank() else "[tables.t]\ndim = 2\n")
    with pytest.raises(ValueError, match=r"1\.toml"):
        ShardedStore.from_config(config, group=group)
    config.write_text("[tables.t]\ndim = 2\n")
    with ShardedStore.from_config(config, group=group) as store:
        assert (store.world_size, store["t"].dim) == (2, 2)


@on_ranks(2)
def test_two_threads_on_one_group_get_their_own_answer_or_an_error(group, folder):
    def look_up(store, dim):
        for _ in range(40):
            try:
                assert (store.lookup({"t": np.arange(500)})["t"] == dim).all()
            except ValueError as error:
                assert "nothing was changed" in str(error)  # noqa: PT017

    with ShardedStore(None, group) as one, ShardedStore(None, group) as two:
        for store, dim in ((one, 3), (two, 8)):
            store.table("t", dim, initializer=es.init.Constant(dim))
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(look_up, (one, two), (3, 8)))


@on_ranks(2)
def test_a_hint_may_be_for_a_table_that_its_owner_has_not_used_yet(group, folder):
    with ShardedStore(folder, group) as store:
        store.table("t", 2)
        store.table("u", 2).lookup(IDS)
    with ShardedStore(folder, group) as store, pytest.MonkeyPatch.context() as patch:
        complaints = []
        patch.setattr(logging.getLogger("emberstore"), "handle", complaints.append)
        if group.rank() == 0:
            store["u"].prefetch(IDS)
        store.lookup({"t": [1]})
        store._session.work_ahead("u")  # as the background thread does, sooner or later
        assert not complaints


def test_no_call_acts_on_one_shard_by_inheritance():
    def inherited_calls(sharded, plain):
        """Those that are the plain class's, and reach neither the coordinator nor the router."""
        hooks = [name for name in ("_calling", "_announce") if name in vars(sharded)]
        if "_calling" in hooks and "._calling(" in inspect.getsource(plain._read):
            hooks.append("_read")
        ways = "|".join([r"_collective\(", r"coordinator\.call\(", *(rf"\.{h}\(" for h in hooks)])
        return {
            name
            for name, call in inspect.getmembers(plain, inspect.isroutine)
            if not name.startswith("_") and name not in vars(sharded)
            if not re.search(ways, inspect.getsource(call))
        }

    # A sampler's scans are collective, and it is the sampler that begins them.
    assert inherited_calls(ShardedTable, es.Table) == {"scan", "stats", "sampler"}
    assert inherited_calls(ShardedStore, es.Store) == {"pinned", "metrics", "warm_up"}


@on_ranks(2)
def test_one_rank_warms_up_and_measures_its_own_shard(group, folder):
    with ShardedStore(folder, group) as store:
        store.table("t", 2).assign(range(100), np.ones((100, 2)))
    with ShardedStore(folder, group, read_only=True) as reader:
        if group.rank() == 1:
            reader.warm_up()
        figures = reader.metrics()
        assert sum(on_all(group, figures["t/rows"])) == 100
        assert figures["t/cached_rows"] == group.rank() * figures["t/rows"]
        assert reader["t"].lookup(range(100)).sum() == 200


def test_owners_never_change_and_are_even():
    def owner(row_id, world_size):
        x = (0x5348415244 + (row_id + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return ((x ^ x >> 31) >> 32) * world_size >> 32

    assert owners(IDS, 1000).tolist() == [owner(int(i), 1000) for i in IDS]
    ids = np.arange(60_000) * 12
    assert np.ptp(np.bincount(owners(ids, 6))) < 500
    for ours, theirs in itertools.product(range(1, 8), repeat=2):
        for shard in (Shard(rank, ours) for rank in range(ours)):
            assert set(owners(ids[shard.owns(ids)], theirs)) == set(shard.among(theirs))


@on_ranks(2)
def test_notes_are_gathered_between_other_calls(group, folder):
    with ShardedStore(folder, group) as store:
        assert gather_notes(store, "turn", ["items", 7][store.rank]) == ["items", 7]
        assert store.table("t", 1).lookup([1, 2]).all()


def test_without_a_group_or_without_torch_the_error_says_what_to_do():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedStore()
    script = """
        import sys
        sys.modules["torch"] = None
        try:
            import emberstore.distributed
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install ".[torch]"' in run_python(script)
