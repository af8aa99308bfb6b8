"""`Store(memory=)`: the caches keep to one budget, which follows the traffic and changes no bit."""

import logging
import threading
import warnings
from functools import partial

import numpy as np
import pytest

import emberstore as es
from benchmarks.budget import Tables, contest
from tests.support import Background, Clock, contents, run_python, vectors_for
from tests.test_structure import files_crossed

MIB = 2**20
ROW_BYTES = 58  # at dim 2 with no state: a header, the vector, the index and the marks
IDS = np.arange(4000)


@pytest.fixture(autouse=True)
def no_background_errors(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


@pytest.fixture
def background(monkeypatch):
    return Background(monkeypatch)


def room_for(rows, row_bytes=ROW_BYTES):
    return {"memory": MIB + rows * row_bytes, "disk_buffer": MIB}


def cached(store):
    """Each table's cached rows, once the budget is seen to hold by what the arenas have."""
    with store._session.whole() as engine:
        engine.check()
        arenas = [arena for table in engine.tables.values() for arena in table.residency.arenas]
        least = sum(arena.dtype.itemsize + 18 for arena in arenas)
        assert (
            sum(a.used_bytes for a in arenas) <= 1.04 * engine.resources.budget.pool_bytes + least
        )
    return {name: table.stats().cached_rows for name, table in store.tables.items()}


def use(traffic, steps, settle=lambda: None, batch=100, seed=0):
    """Each table gets ids evenly from its first so many. Returns the disk reads."""
    rng, before = np.random.default_rng(seed), sum(t.stats().disk_reads for t in traffic)
    for _ in range(steps):
        for table, count in traffic.items():
            table.lookup(rng.integers(0, count, batch))
        settle()
    return sum(table.stats().disk_reads for table in traffic) - before


@pytest.mark.parametrize(
    ("options", "buffer_mib"),
    [
        ({"memory": "2GiB"}, 256),
        ({"memory": "64MiB"}, 16),
        ({"memory": 2 * MIB}, 1),
        ({"memory": "512MiB", "disk_buffer": "256MiB"}, 256),
        ({}, 256),
    ],
)
def test_the_disk_buffer_is_a_part_of_it(options, buffer_mib):
    with es.Store(**options) as store:
        assert store._session.engine().resources.disk_buffer_bytes == buffer_mib * MIB


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"memory": "lots"}, ValueError, "memory must be a size"),
        ({"memory": 8}, ValueError, 'such as "8GiB"'),
        ({"memory": 8.5}, TypeError, "memory must be an integer"),
        ({"memory": True}, TypeError, "memory must be an integer"),
        ({"memory": "64MiB", "disk_buffer": "64MiB"}, ValueError, "bytes of disk_buffer"),
    ],
)
def test_a_wrong_budget_opens_nothing(path, options, error, cause):
    with pytest.raises(error, match=cause):
        es.Store(path, **options)
    assert not path.exists()


def test_tables_that_fit_together_read_nothing_and_are_not_watched():
    with es.Store(**room_for(5000)) as store:
        traffic = {store.table(name, 2): n for name, n in (("a", 3), ("b", 500), ("c", 4000))}
        assert use(traffic, 100, batch=1000) == 0
        assert cached(store) == {"a": 3, "b": 500, "c": 4000}
        assert not store._session.engine().resources.budget.contended


def test_stats_show_each_share():
    with es.Store(**room_for(1000)) as store:
        tables = [store.table("a", 2), store.table("b", 2), store.table("c", 2, capacity=100)]
        use(dict.fromkeys(tables[:2], 2000), 30)
        stats = [table.stats() for table in tables]
    assert [s.share_bytes for s in stats] == [s.capacity_rows * ROW_BYTES for s in stats]
    assert stats[2].capacity_rows == 100
    assert 800 <= stats[0].capacity_rows + stats[1].capacity_rows <= 900
    with es.Store() as store:
        assert store.table("a", 2).stats().share_bytes is None


def test_an_idle_table_gives_way_and_gets_its_memory_back(background):
    with es.Store(**room_for(2000)) as store:
        a, b = store.table("a", 2), store.table("b", 2)
        for busy, idle in ((a, b), (b, a), (a, b)):
            use({busy: 1800}, 150, background.settle)
            busy.lookup(IDS[:1800])
            assert use({busy: 1800}, 20, background.settle) == 0
            assert cached(store)[idle.name] <= 200
            assert idle.stats().reserved_bytes <= 2 * 4096


def test_nobody_grows_into_memory_that_is_still_in_use(background):
    with es.Store(**room_for(2000)) as store:
        a, b = store.table("a", 2), store.table("b", 2)
        a.lookup(IDS[:2000])
        use({b: 1500}, 50)
        assert cached(store) == {"a": 2000, "b": 1}
        a.lookup([0])  # a table's own call pays its debt if the planner has not
        use({b: 1500}, 50)
        assert cached(store)["b"] > 1000


def test_memory_goes_where_a_byte_saves_most(background):
    """One-time ids and wide rows earn less than narrow rows that return."""
    with es.Store(**room_for(2500)) as store:
        scanned, wide, narrow = store.table("s", 2), store.table("w", 64), store.table("n", 2)
        for step in range(150):
            scanned.lookup(100 * step + np.arange(20))
            use({wide: 2000, narrow: 2000}, 1, background.settle, batch=50, seed=step)
        assert use({narrow: 2000}, 5, seed=999) < 25
        assert cached(store)["s"] <= 40


def test_tables_that_are_alike_do_not_pass_memory_to_and_fro(background):
    with es.Store(**room_for(3000)) as store:
        traffic, shares = {store.table(name, 2): 4000 for name in "abc"}, []
        use(traffic, 150, background.settle)
        for step in range(150):
            use(traffic, 1, background.settle, seed=1 + step)
            shares.append([table.stats().capacity_rows for table in traffic])
    assert -np.diff(shares, axis=0).clip(max=0).sum() < 300


def test_many_tables_reread_little_more_than_one_merged_table():
    tables = Tables(count=8, largest=30_000, batch=256, dim=1)
    outcomes = contest(tables, list(tables.steps(200)), sum(tables.sizes) // 20)
    merged, equal, budget = (outcome.rereads for outcome in outcomes.values())
    assert budget < 1.15 * merged < equal


def test_counters_share_it_too(background):
    with es.Store(**room_for(2000)) as store:
        table = store.table("t", 2, admission=es.admit.MinCount(10**6))
        store.table("idle", 2).lookup(IDS)
        use({table: 2000}, 200, background.settle)
        assert use({table: 2000}, 10) == 0
        assert cached(store)["idle"] < 300
        assert table.stats().share_bytes >= 50 * table.stats().cached_counters == 50 * 2000


def test_the_known_words_of_all_tables_share_one_allowance():
    words = [f"word {n}" for n in range(20_000)]
    with es.Store(memory="64MiB") as store:
        tables = [store.table(f"t{n}", 2) for n in range(4)]
        for table in 4 * tables:
            table.lookup(ids := table.ids_of(words))
        sizes = [table._live().residency.known_words.size_bytes for table in tables]
        assert min(sizes) >= MIB // 8
        assert sum(sizes) <= MIB  # a 16th of disk_buffer
        assert all(table.words(ids) == words for table in tables)
        cached(store)


def test_what_a_table_gives_up_returns_to_the_system():
    run_python(
        """
        import numpy as np, emberstore as es
        from benchmarks.budget import resident_bytes

        def resident_at_rest():  # A write or a merge under way holds some MiB of its own.
            disk = store._session.engine()._disk
            disk.catch_up()
            disk._merger.catch_up()
            return resident_bytes("RssAnon")

        with es.Store(memory="68MiB", disk_buffer="4MiB") as store:
            table = store.table("t", 256)
            for ids in np.split(np.arange(60_000), 60):
                table.lookup(ids)
            store.table("empty", 256, capacity=1)
            before, full = resident_at_rest(), table.stats().cache_bytes
            store.table("empty", capacity="56MiB")
            freed = full - table.stats().cache_bytes
            assert freed > 50 << 20
            assert before - resident_at_rest() > freed - (12 << 20)
        """
    )


def test_a_capacity_is_taken_from_it_at_once_and_kept(background):
    with es.Store(**room_for(1000)) as store:
        shared = store.table("shared", 2)
        shared.lookup(IDS)
        fixed = store.table("fixed", 2, capacity=600)
        fixed.lookup(IDS)
        assert cached(store) == {"shared": 400, "fixed": 600}
        use({shared: 900}, 100, background.settle)
        assert cached(store) == {"shared": 400, "fixed": 600}
        store.table("fixed", capacity=100)
        use({shared: 900}, 100, background.settle)
        assert cached(store) == {"shared": 900, "fixed": 100}
        store.drop("fixed")
        shared.lookup(IDS)
        assert cached(store) == {"shared": 1000}


@pytest.mark.parametrize("name", ["new", "b"])
@pytest.mark.parametrize(
    ("capacity", "cause"), [(None, "leave capacity out"), (401, "of a take 34,800.* leaves 23,200")]
)
def test_a_capacity_that_does_not_fit_changes_nothing(name, capacity, cause):
    with es.Store(**room_for(1000)) as store:
        store.table("a", 2, capacity=600)
        store.table("b", 2)
        with pytest.raises(ValueError, match=cause):
            store.table(name, 2, capacity=capacity, max_cold_secs=5)
        assert [(t.capacity, t.max_cold_secs) for t in store.tables.values()] == [
            (600, None),
            ("1GiB", None),
        ]
        assert store.table(name, 2, capacity=400).stats().capacity_rows == 400


def test_wider_rows_must_fit_too():
    with es.Store(**room_for(1000)) as store:
        table = store.table("t", 2, capacity=1000)
        with pytest.raises(ValueError, match="raise memory"):
            table.optimizer = es.optim.Adam()
        assert table.optimizer is None


def test_stored_capacities_are_ignored_and_left_as_they_are(path):
    capacities = {"small": 5, "unbounded": None}
    with es.Store(path) as store:
        for name, capacity in capacities.items():
            store.table(name, 2, capacity=capacity)
    with es.Store(path, **room_for(1000)) as store:
        store.table("small", 2).lookup(IDS[:300])
        store["unbounded"].lookup(IDS)
        assert cached(store)["small"] == 300
        assert cached(store)["unbounded"] <= 700
    with es.Store(path) as store:
        assert {name: t.stats().capacity_rows for name, t in store.tables.items()} == capacities


def test_a_dropped_table_that_a_rollback_brings_back_shares_it(path):
    with es.Store(path) as store:
        store.table("unbounded", 2, capacity=None)
        store.table("other", 2)
        store.commit()
    with es.Store(path, **room_for(1000)) as store:
        store.table("unbounded", capacity=10)
        store.drop("unbounded")
        store.rollback()
        store["other"].lookup(IDS[:900])
        assert cached(store) == {"unbounded": 0, "other": 900}


@pytest.mark.parametrize("call", ["rollback", "restore", "reset"])
def test_tables_that_are_replaced_keep_their_terms(path, tmp_path, call):
    with es.Store(path, **room_for(1000)) as store:
        store.table("fixed", 2, capacity=300).lookup(IDS)
        store.table("shared", 2).lookup(IDS)
        store.commit()
        store.snapshot(tmp_path / "snapshot", track=False)
        if call == "reset":
            store.table("shared", optimizer=es.optim.Adagrad())
        else:
            store.rollback() if call == "rollback" else store.restore(tmp_path / "snapshot")
        for name in ("shared", "fixed"):
            store[name].lookup(IDS)
        assert cached(store) == {"fixed": 300, "shared": 615 if call == "reset" else 700}


def test_fixed_capacities_are_cut_if_a_rollback_widens_their_rows(path):
    with es.Store(path, **room_for(1000)) as store:
        table = store.table("t", 2, capacity=10, optimizer=es.optim.Adam())
        store.commit()
        store.table("t", capacity=1000, optimizer=es.optim.SGD(1), reset_optimizer=True)
        store.rollback()
        table.lookup(IDS)
        assert cached(store) == {"t": 1000 * ROW_BYTES // (ROW_BYTES + 16)}


@pytest.fixture
def trainer(path):
    with es.Store(path) as trainer:
        for name in "ab":
            trainer.table(name, 2, capacity=7).assign(IDS, vectors_for(IDS, 2))
        trainer.commit()
        yield trainer


@pytest.mark.parametrize(
    ("room", "carried", "in_both", "warmed"),
    [(1000, True, 1000, 500), (4000, False, 2000, 500), (1000, False, 1000, 250)],
)
def test_a_refresh_keeps_within_it(path, trainer, monkeypatch, room, carried, in_both, warmed):
    if not carried:  # as if too many rows had changed
        monkeypatch.setattr("emberstore.tiers.carrying.Carrying.prepare", lambda *_: False)
    with es.Store(path, read_only=True, **room_for(room)) as reader:
        reader.table("a", capacity=500)
        for table in reader.tables.values():
            table.lookup(IDS[:500])
        trainer["a"].assign(IDS, -vectors_for(IDS, 2))
        trainer.commit()
        former, both = reader._session.engine().tables.values(), []

        def count(tables, *_):
            both.append(sum(table.residency.rows.size for table in (*former, *tables)))

        monkeypatch.setattr(reader._coordinator, "conclude", count)
        assert reader.refresh()
        assert both == [in_both]
        assert cached(reader) == {"a": warmed, "b": warmed}
        assert (reader["a"].lookup(IDS[:500]) == -vectors_for(IDS[:500], 2)).all()
        reader["b"].lookup(IDS[:500])
        assert cached(reader) == {"a": 500, "b": 500}


def test_a_refresh_that_fails_gives_the_memory_back(path, trainer, monkeypatch):
    with es.Store(path, read_only=True, **room_for(1000)) as reader:
        reader["a"].lookup(IDS[:1000])
        trainer.commit(step=1)
        monkeypatch.setattr(reader._coordinator, "conclude", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            reader.refresh()
        reader["a"].lookup(IDS[:1000])
        assert cached(reader) == {"a": 1000, "b": 0}


@pytest.mark.parametrize("warm", [True, False])
def test_a_pinned_commit_gives_up_its_cache(path, trainer, background, warm):
    with es.Store(path, read_only=True, **room_for(1000)) as reader:
        reader["a"].lookup(IDS[:1000])
        trainer["a"].assign([0], [[9, 9]])
        trainer.commit()
        with reader.pinned():
            reader.refresh(warm=warm)
            background.settle()
            assert reader["a"].stats().cached_rows == (0 if warm else 1)
            assert (reader["a"].lookup(IDS) == vectors_for(IDS, 2)).all()
        assert reader["a"].lookup(IDS)[0].tolist() == [9, 9]
        assert cached(reader)["a"] == 1000


def test_a_config_file_gives_it(tmp_path):
    file = tmp_path / "store.toml"
    file.write_text(
        '[store]\nmemory = "8MiB"\n[tables.a]\ndim = 2\n[tables.b]\ndim = 2\ncapacity = 9'
    )
    with es.Store.from_config(file) as store:
        assert [table.stats().share_bytes for table in store.tables.values()] == [0, 9 * ROW_BYTES]
    with es.Store.from_config(file, memory=None) as store:
        assert store["a"].stats().share_bytes is None
    file.write_text('[store]\nmemory = "1KiB"')
    with pytest.raises(ValueError, match=r"in \[store\]: memory must be"):
        es.Store.from_config(file)


def train_on_threads(**options):
    """Each table has its own thread, and a burst of traffic at another time."""
    with es.Store(clock=Clock(), **options) as store:
        rules = {"optimizer": es.optim.Adagrad(0.1), "admission": es.admit.MinCount(2)}
        tables, seen = [store.table(f"t{n}", 4, **rules) for n in range(3)], {}

        def train(n):
            rng, sums = np.random.default_rng(n), []
            batches = [rng.zipf(1.1, 600 if k // 20 == n else 30) % 5000 for k in range(60)]
            for ids in es.prefetched(batches, lambda ids: (tables[n], ids), 20 * n):
                tables[n].update(ids, (vectors := tables[n].lookup(ids)) + 1)
                sums.append(vectors.tobytes())
            seen[n] = sums, contents(tables[n])

        threads = [threading.Thread(target=train, args=(n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(seen) == 3
        assert not options or sum(cached(store).values()) < sum(map(len, tables))
        return seen


def test_threads_that_compete_for_it_change_no_bit():
    assert train_on_threads(**room_for(1500)) == train_on_threads()


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr("emberstore._base.machine.memory_bytes", lambda: 5 << 29)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def test_capacities_that_together_exceed_the_machine_warn_once(path, small_machine):
    with es.Store(path) as store:
        for name in "abab":
            store.table(name, 4)
        with pytest.warns(UserWarning, match=r"3 tables would take 3\.0 GiB.*memory=") as caught:
            store.table("c", 4)
        assert caught[0].filename == __file__
        store.table("d", 4)
    with es.Store(path) as store:
        for name in "abcd":
            store.table(name, capacity="600MiB")
        with pytest.warns(UserWarning, match=r"4 tables would take 2\.8 GiB"):
            store.table("d", capacity="1GiB")
    with es.Store(path, read_only=True) as store, pytest.warns(UserWarning, match="4 tables"):
        assert all(store[name] for name in "abcd")
    with es.Store(path, memory="2GiB") as store:
        assert all(store.table(name, 4) for name in "abcde")


def test_a_budget_beyond_the_machine_warns(small_machine):
    with pytest.warns(UserWarning, match=r"memory is 3\.0 GiB, but this machine has 2\.5 GiB"):
        es.Store(memory="3GiB").close()


def test_between_reviews_a_miss_crosses_no_more_files(path):
    def crossed(capacity, **options):
        with es.Store(path, **options) as store:
            table = store.table("t", 2, **capacity)
            for ids in np.split(IDS, 200) * 2:
                table.lookup(ids)
            store.commit()
            calls = [files_crossed(partial(table.lookup, ids)) for ids in np.split(IDS[:200], 10)]
        return set.intersection(*calls)

    assert crossed({"capacity": 20}) == crossed({}, **room_for(20))
