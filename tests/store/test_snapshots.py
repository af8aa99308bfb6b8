import shutil
import threading

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import emberstore as es
from emberstore import tools
from tests.support import EDGE_IDS, column, contents, files_in, run_python, vectors_for
from torture.crashing.trainer import Trainer, digests


def read_plain(folder, kind):
    """A snapshot's files of one kind, through pyarrow alone."""
    paths = sorted(folder.glob(f"*-{kind}-*.arrow"))
    return pa.concat_tables(pa.ipc.open_file(path.read_bytes()).read_all() for path in paths)


def restored(folder):
    with es.Store() as other:
        other.restore(folder)
        return {name: contents(table) for name, table in other.tables.items()}


@pytest.mark.slow
@pytest.mark.parametrize("deltas", [0, 3])
def test_training_goes_on_from_a_snapshot_in_a_new_process_to_the_bit(tmp_path, deltas):
    trainer = Trainer(tmp_path / "first", capacity=200)
    with trainer.store as store:
        trainer.declare()
        for step in range(1, 21):
            trainer.train(step)
            if step in range(12 - 2 * deltas, 13, 2):
                base = tmp_path / str(step - 2) if step > 12 - 2 * deltas else None
                store.snapshot(tmp_path / str(step), base=base)
        expected = digests(store)
    assert len(tools.inspect(tmp_path / "12").bases) == deltas
    script = """
        import sys
        from torture.crashing.trainer import Trainer, digests
        trainer = Trainer(None, capacity=7)
        with trainer.store as store:
            store.restore(sys.argv[1])
            trainer.declare()
            for step in range(13, 21):
                trainer.train(step)
            print(digests(store))
    """
    assert run_python(script, tmp_path / "12").strip() == str(expected)


def test_plain_pyarrow_and_msgpack_read_a_snapshot(store, tmp_path):
    table = store.table(
        "t", 3, capacity=2, optimizer=es.optim.Adam(), admission=es.admit.MinCount(2)
    )
    table.update(EDGE_IDS, table.lookup([*EDGE_IDS, *EDGE_IDS, 77])[:7])
    store.commit(5, {"offset": 9})
    store.snapshot(tmp_path / "s")
    assert read_plain(tmp_path / "s", "rows").equals(table.rows(sorted(EDGE_IDS)))
    counters = read_plain(tmp_path / "s", "counters").to_pylist()
    assert counters == [{"id": 77, "count": 1, "last_seen": 1000}]
    manifest = msgpack.unpackb((tmp_path / "s/manifest.msgpack").read_bytes())
    assert (manifest["version"], manifest["step"], manifest["tables"][0]["rows"]) == (1, 5, 7)
    assert msgpack.unpackb((tmp_path / "s/extra.msgpack").read_bytes()) == {"offset": 9}


def test_files_are_of_bounded_size(store, tmp_path, monkeypatch):
    monkeypatch.setattr("emberstore.format.snapshot.writer.FILE_BYTES", 3 << 20)
    ids = np.random.default_rng(0).permutation(60_000)
    store.table("t", 64, capacity=25_000).assign(ids, vectors_for(ids, 64))
    seen = []
    store.snapshot(tmp_path / "s", progress=lambda *done: seen.append(done))
    sizes = [file.stat().st_size for file in (tmp_path / "s").glob("*.arrow")]
    assert len(sizes) > 3
    assert max(sizes) < 6 << 20
    assert (seen[-1], seen) == ((60_000, 60_000), sorted(seen))
    store.restore(tmp_path / "s")
    assert (store["t"].lookup(ids) == vectors_for(ids, 64)).all()


def test_waiting_counts_and_idle_times_travel(store, clock, tmp_path):
    table = store.table("t", 4, admission=es.admit.MinCount(3), max_cold_secs=10)
    table.lookup([1, 1, 1, 7, 7])
    clock.now += 500  # far past the limit, but only evict deletes
    table.lookup([2, 2, 2, 8, 8])
    store.commit()
    store.snapshot(tmp_path / "s")
    assert (len(table), store.changed_since_commit) == (2, False)
    with es.Store(clock=clock) as other:
        other.restore(tmp_path / "s")
        assert other["t"].evict() == 1
        other["t"].lookup([7, 8])
        assert sorted(contents(other["t"])) == [2, 8]


def test_restore_into_a_small_cache_keeps_the_untouched_rows(store, tmp_path):
    table = store.table("t", 4, optimizer=es.optim.Adagrad(0.1))
    table.lookup(range(1000))
    store.snapshot(tmp_path / "a")
    before = contents(table)
    store.table("t", capacity=16, optimizer=es.optim.SGD(1), reset_optimizer=True).delete([500])
    store.restore(tmp_path / "a")
    table.update(range(20), table.lookup(range(20)))
    store.snapshot(tmp_path / "b")
    after = restored(tmp_path / "b")["t"]
    assert [i for i in before if before[i] != after[i]] == list(range(20))
    assert (table.stats().cached_rows, table.optimizer) == (16, es.optim.Adagrad(0.1))


def test_restore_sets_step_and_extra_only_with_all_tables_and_waits_for_a_commit(store, tmp_path):
    for name in "ab":
        store.table(name, 1).assign([1], [[1]])
    store.commit(1)
    store.snapshot(tmp_path / "s")
    for name in "abc":
        store.table(name, 1).assign([1], [[2]])
    store.commit(2, "two")

    def state():
        return store.step, store.extra, [store[n].lookup(1, train=False).item() for n in "abc"]

    store.restore(tmp_path / "s", tables=["a"])
    assert state() == (2, "two", [1, 2, 2])
    store.restore(tmp_path / "s")
    assert (state(), store.changed_since_commit) == ((1, None, [1, 1, 2]), True)
    store.rollback()
    assert state() == (2, "two", [2, 2, 2])
    store.restore(tmp_path / "s")
    store.close()
    with es.Store(store.path) as store:
        assert state() == (1, None, [1, 1, 2])


def test_a_snapshot_is_one_step_while_another_thread_trains(store, tmp_path):
    rules = {"initializer": es.init.Constant(), "optimizer": es.optim.Adam(0.1)}
    table, ids, stop = store.table("t", 4, capacity=50, **rules), np.arange(500), threading.Event()
    table.lookup(ids)

    def train():
        while not stop.is_set():
            table.update(ids, np.ones((500, 4)))

    thread = threading.Thread(target=train)
    thread.start()
    try:
        for number in range(5):
            store.snapshot(tmp_path / str(number))
    finally:
        stop.set()
        thread.join()
    for number in range(5):
        updates = tools.inspect(tmp_path / str(number)).tables["t"].updates
        rows = read_plain(tmp_path / str(number), "rows")
        np.testing.assert_allclose(rows["exp_avg"].to_pylist(), 1 - 0.9**updates, rtol=1e-4)
        np.testing.assert_allclose(rows["vector"].to_pylist(), -0.1 * updates, rtol=1e-3)


def test_a_snapshot_never_overwrites(store, tmp_path):
    store.table("t", 4)
    (tmp_path / "empty").mkdir()
    store.snapshot(tmp_path / "empty")
    before = files_in(tmp_path / "empty")
    for taken in (tmp_path / "empty", tmp_path / "empty/manifest.msgpack"):
        with pytest.raises(FileExistsError):
            store.snapshot(taken)
    assert files_in(tmp_path / "empty") == before
    assert read_plain(tmp_path / "empty", "rows").column_names[:2] == ["id", "vector"]


def test_a_reader_writes_full_snapshots_only(store, path, tmp_path):
    store.table("t", 4).lookup([1, 2])
    store.commit()
    with es.Store(path, read_only=True) as reader:
        reader.snapshot(tmp_path / "s")
        with pytest.raises(es.ReadOnlyError):
            reader.snapshot(tmp_path / "d", base=tmp_path / "s")
        with pytest.raises(es.ReadOnlyError):
            reader.restore(tmp_path / "s")
    assert restored(tmp_path / "s") == {"t": contents(store["t"])}


@pytest.mark.parametrize(
    ("tables", "error"), [("t", TypeError), (["u"], ValueError), ([], ValueError)]
)
def test_wrong_table_lists_are_refused(store, tmp_path, tables, error):
    store.table("t", 4)
    store.snapshot(tmp_path / "s")
    with pytest.raises(error, match="tables must"):
        store.snapshot(tmp_path / "x", tables=tables)
    with pytest.raises(error, match="tables must"):
        store.restore(tmp_path / "s", tables=tables)
    assert not (tmp_path / "x").exists()


@pytest.fixture
def chain(store, tmp_path):
    """A table of 1,000 rows, its full snapshot 0 and deltas 1 and 2, in one folder."""
    table, folder = store.table("t", 16, capacity=50), tmp_path / "chain"
    table.lookup(range(1000))
    store.snapshot(folder / "0")
    for number in (1, 2):
        table.delete([number])
        table.lookup([10 * number, 5000 + number])
        store.snapshot(folder / str(number), base=folder / str(number - 1))
    return folder


def test_a_delta_holds_just_what_changed(store, clock, chain):
    table = store.table("t", admission=es.admit.MinCount(2), max_cold_secs=10)
    clock.now -= 100
    table.assign([600, 6000], np.ones((2, 16)))  # one changes; one is new, and expires unseen
    clock.now += 100
    table.delete([3, 4])
    table.lookup([4, 4, 7000])
    store.commit()
    store.snapshot(chain / "untracked", track=False)
    assert table.evict() == 1
    store.snapshot(chain / "3", base=chain / "2")
    ids = {k: read_plain(chain / "3", k)["id"].to_pylist() for k in ("rows", "counters", "deleted")}
    assert ids == {"rows": [4, 600], "counters": [7000], "deleted": [3, 4]}
    assert restored(chain / "3") == {"t": contents(table)}
    assert column(table, "count", [4]) == [2]
    store.snapshot(chain / "4", base=chain / "3")
    assert [file.name for file in (chain / "4").iterdir()] == ["manifest.msgpack"]


def test_a_delta_writes_new_tables_whole_and_records_dropped_ones(store, chain):
    store.table("new", 4).lookup([1])
    store.drop("t")
    store.snapshot(chain / "3", base=chain / "2")
    store.drop("new")
    store.table("new", 2).lookup([2])
    store.snapshot(chain / "4", base=chain / "3")
    with es.Store() as replica:
        replica.restore(chain / "0")
        replica.table("own", 1)
        replica.restore(chain / "4")
        assert sorted(replica.tables) == ["new", "own"]
        assert contents(replica["new"]) == contents(store["new"])


def test_any_other_base_is_refused_by_name(store, chain, tmp_path):
    with es.Store() as other:
        other.table("u", 16)
        other.snapshot(tmp_path / "foreign")
    for base in (chain / "1", tmp_path / "foreign", tmp_path / "absent"):
        with pytest.raises(ValueError, match=str(base)):
            store.snapshot(chain / "3", base=base)
    assert sorted(folder.name for folder in chain.iterdir()) == ["0", "1", "2"]


def test_a_crash_forgets_a_snapshot_made_after_the_commit(store, path, tmp_path):
    store.table("t", 4).lookup([1])
    store.commit()
    store["t"].lookup([2])
    store.snapshot(tmp_path / "s")
    store.close(commit=False)
    with es.Store(path) as reopened:
        with pytest.raises(ValueError, match="crash or a rollback"):
            reopened.snapshot(tmp_path / "d", base=tmp_path / "s")
        reopened.snapshot(tmp_path / "again")
    with es.Store(path) as reopened:  # a close remembers
        reopened.snapshot(tmp_path / "d", base=tmp_path / "again")


def test_a_chain_restores_after_it_is_moved_or_renamed(store, chain, tmp_path):
    moved = shutil.move(chain, tmp_path / "elsewhere")
    (moved / "0").rename(moved / "first")
    assert restored(moved / "2") == {"t": contents(store["t"])}


def test_a_missing_or_swapped_base_is_named(store, chain):
    shutil.rmtree(chain / "0")
    with pytest.raises(es.CorruptionError, match="chain/0' is missing"):
        restored(chain / "2")
    store.snapshot(chain / "0")
    with pytest.raises(es.CorruptionError, match="chain/0' is another snapshot"):
        restored(chain / "2")
    assert "is another snapshot" in tools.verify(chain / "2").problems[0]


def test_a_merged_chain_stands_for_its_last_delta(store, chain):
    store["t"].lookup([-1])
    store.snapshot(chain / "3", base=chain / "2")
    tools.merge(chain / "2", chain / "merged2")
    tools.merge(chain / "3", chain / "merged3")
    for name in "01":
        shutil.rmtree(chain / name)
    assert restored(chain / "3") == {"t": contents(store["t"])}
    store["t"].delete([-1])
    store.snapshot(chain / "4", base=chain / "merged3")
    assert tools.inspect(chain / "4").bases == (str(chain / "merged3"),)
    assert restored(chain / "4") == {"t": contents(store["t"])}


def test_a_damaged_merged_copy_does_not_harm_a_whole_chain(store, chain):
    tools.merge(chain / "1", chain / "merged")
    next((chain / "merged").glob("*.arrow")).unlink()
    assert restored(chain / "2") == {"t": contents(store["t"])}


def test_a_drop_is_recorded_past_a_delta_of_other_tables_but_not_in_a_full_snapshot(store, chain):
    store.table("a", 1)
    store.snapshot(chain / "3", base=chain / "2", tables=["a"])
    store.drop("t")
    store.snapshot(chain / "4", base=chain / "3")
    tools.merge(chain / "4", chain / "merged")
    with es.Store() as replica:
        for name, tables in (("2", ["t"]), ("3", ["a", "t"]), ("merged", ["a", "t"]), ("4", ["a"])):
            replica.restore(chain / name)
            assert sorted(replica.tables) == tables


def test_verify_checks_the_part_of_a_chain_that_it_finds(chain):
    shutil.rmtree(chain / "0")
    (file,) = chain.glob("1/*rows*")
    file.unlink()
    gap, missing = tools.verify(chain / "2").problems
    assert ("chain/0" in gap, missing) == (True, f"{file} is missing")
