"""`Store.warm_up` and `Store.metrics`."""

import json

import numpy as np
import pytest

import emberstore as es
from tests.support import contents, run_python, vectors_for
from tests.tiers.test_budget import cached, room_for

IDS = np.arange(1000)


def trained(store, name, counts, dim=2):
    table = store.table(name, dim, capacity=50)
    table.lookup(IDS.repeat(counts))
    store.commit()
    return table


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("capacity", [1, 100, 130, 5000])
def test_the_rows_with_the_highest_counts_are_cached(store, path, read_only, capacity):
    counts = np.random.default_rng(0).permutation(1 + IDS // 20)
    before = contents(trained(store, "t", counts)), store["t"].state_token
    store.close()
    with es.Store(path, read_only=read_only) as opened:
        table = opened.table("t", capacity=capacity)
        opened.warm_up()
        with opened._session.whole() as engine:
            engine.check()
            rows = engine.tables["t"].residency.rows
            assert sorted(counts[rows.records["id"][: rows.size]]) == sorted(counts)[-capacity:]
        assert [opened.metrics()[key] for key in ("hits", "misses", "lookups")] == [0, 0, 0]
        assert (contents(table), table.state_token) == before
        assert not opened.changed_since_commit


def test_a_budget_goes_to_the_hottest_rows_of_all_tables(store, path):
    trained(store, "hot", np.where(IDS < 300, 9, 1))
    trained(store, "warm", np.where(IDS < 100, 5, 1))
    trained(store, "fixed", 1)
    with es.Store(path, read_only=True, **room_for(440)) as reader:
        reader.table("fixed", capacity=40)
        reader.warm_up(fill=False)
        assert not any(cached(reader).values())
        reader.warm_up()
        assert cached(reader) == {"hot": 300, "warm": 100, "fixed": 40}
        reader.lookup({"hot": IDS[:300], "warm": IDS[:100]})
        assert reader.metrics()["hit_rate"] == 1


def test_a_writer_keeps_its_changes_and_caches_no_deleted_row(store):
    table = trained(store, "t", 1)
    store.table("t", capacity=2000).assign(IDS[:10], vectors_for(IDS[:10], 2))
    table.delete(IDS[10:20])
    store.table("empty", 3)
    before = contents(table)
    store.warm_up()
    store._session.engine().check()
    assert (contents(table), table.stats().cached_rows) == (before, 990)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reader", "budget", "writer"])
def test_no_call_loads_a_kernel_afterwards(store, path, kind):
    rules = {"optimizer": es.optim.Adagrad(), "admission": es.admit.MinCount(3)}
    store.table("a", 16, capacity=300, dtype="float16", **rules).lookup(IDS.repeat(3))
    store.table("b", 64, capacity=300, dtype="int8", fallback_id=-1)
    store["b"].assign(IDS, vectors_for(IDS, 64))
    store.close()
    script = """
        import subprocess, sys, numpy as np, emberstore as es
        from numba.core.caching import Cache
        path, kind = sys.argv[1:]
        options = {"memory": 2**20 + 40_000, "disk_buffer": 2**20} if kind == "budget" else {}
        store, real = es.Store(path, read_only=kind != "writer", **options), Cache.load_overload
        store.warm_up()
        Cache.load_overload = lambda cache, *rest: print(cache._name) or real(cache, *rest)
        for size in [1, 0, 30_000, *[200] * 100]:
            ids = np.random.default_rng(size).integers(0, 1200, size)
            for table in store.tables.values():
                vectors, _ = table.lookup(ids, return_found=True)
                table.pool(ids, [0, size // 2, size], mode="sqrtn")
                if kind == "writer" and table.optimizer:
                    table.update(ids, vectors)
        if kind == "writer":
            store.commit()
        else:
            subprocess.run([sys.executable, "-c", f'''if True:
                import emberstore as es
                with es.Store({path!r}) as store:
                    store["a"].lookup(range(500))
                    store["b"].delete(range(500))
            '''], check=True)
            assert store.refresh()
        store.close()
    """
    assert run_python(script, path, kind) == ""


def test_metrics_count_what_happened(store, path, clock):
    trained(store, "a", 1)
    store.table("b.c", 2, padding_id=0).assign([1], [[1, 1]])
    store.commit(step=7)
    clock.now += 30
    with es.Store(path, read_only=True, clock=clock) as reader:
        assert "hit_rate" not in reader.metrics()
        reader["a"].lookup([1, 1, 2, -5])
        reader["a"].pool([1, 2, 3], [0, 3], mode="sum")
        reader.lookup({"a": [1], "b.c": [0, 8]})
        figures = reader.metrics()
        assert figures["disk_bytes"] == sum(t.stats().disk_bytes for t in reader.tables.values())
    expected = {
        "hits": 3,
        "misses": 5,
        "hit_rate": 3 / 8,
        "unknown_ids": 2,
        "disk_reads": 3,
        "a/hit_rate": 3 / 7,
        "a/unknown_ids": 1,
        "b.c/misses": 1,
        "b.c/rows": 1,
        "rows": 1001,
        "lookups": 3,
        "step": 7,
        "commit": 2,
        "commit_age_secs": 30,
    }
    assert {key: figures[key] for key in expected} == expected
    assert 0 < figures["lookup_p50_secs"] <= figures["lookup_p99_secs"] < figures["lookup_secs"]
    assert {type(value) for value in json.loads(json.dumps(figures)).values()} == {int, float}


def test_metrics_show_failed_pulls_and_the_lag(store, tmp_path, clock):
    table, feed = trained(store, "t", 1), tmp_path / "feed"
    store.publish(feed)
    with es.Store(tmp_path / "follower", clock=clock) as follower:
        assert not {"pulls", "step", "commit_age_secs"} & follower.metrics().keys()
        follower.pull(feed)
        before = set(feed.rglob("*.arrow"))
        for _ in range(2):
            clock.now += 10
            table.lookup([1])
            store.publish(feed)
        for file in set(feed.rglob("*.arrow")) - before:
            file.unlink()
        with pytest.raises(es.CorruptionError):
            follower.pull(feed)
        keys = "pulls", "failed_pulls", "lag_links", "lag_secs"
        assert [follower.metrics()[key] for key in keys] == [2, 1, 2, 20]
