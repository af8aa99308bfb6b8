"""`ids_of` and `words`: what is remembered, for how long, and in which files."""

import dataclasses

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import emberstore as es
from emberstore import tools
from emberstore.format import envelope
from emberstore.format.snapshot.manifest import Manifest
from emberstore.tiers.disk import DiskTable
from tests.support import Gates, arrow_files, colliding_salt, flip_bit

ODD = ["", "naïve", "東京", "a\0", "x" * 7, "x" * 8, "x" * 9, "y" * 5000, "z" * 65536]


def named(numbers):
    return [f"word {n}" + "!" * (n % 19) for n in numbers]


def check(store):
    with store._session.whole() as engine:
        engine.check()


def in_files(folder, kind):
    files = sorted(folder.glob(f"*-{kind}-*.arrow"))
    return [row for file in files for row in pa.ipc.open_file(file).read_all().to_pylist()]


def words_in(folder):
    return sorted(row["word"].decode() for row in in_files(folder, "learned"))


def version_of(folder):
    newest = max(folder.glob("**/manifest.msgpack"))
    return msgpack.unpackb(newest.read_bytes())["version"]


def import_words(store, folder, words, ids=None, **how):
    columns = {"word": words, "vector": [[1.0, 2.0]] * len(words)}
    pq.write_table(pa.table(columns | ({"id": ids} if ids else {})), folder / "words.parquet")
    tools.import_table(folder / "words.parquet", store, table="t", **how)
    return store["t"]


def test_words_come_back_in_the_shape_of_the_ids(store):
    table, grid = store.table("t", 2), [["a", "b"], ["c", "a"]]
    token = table.state_token
    for words in (grid, np.array(grid), pa.array(["d", "e"]).dictionary_encode(), "f", [], ODD):
        for salt in (0, 5, "city"):
            ids = table.ids_of(words, salt)
            np.testing.assert_array_equal(ids, es.hash_ids(words, salt), strict=True)
            expected = (
                words.to_pylist()
                if isinstance(words, pa.Array)
                else np.array(words, object).tolist()
            )
            assert table.words(ids) == expected
    assert table.words([[1], [es.hash_ids("a")]]) == [[None], ["a"]]
    assert table.words(table.ids_of([b"\xff"]))[0].encode(errors="surrogateescape") == b"\xff"
    assert (len(table), table.stats().waiting, table.state_token) == (0, 0, token)


@pytest.mark.parametrize(
    ("words", "error", "message"),
    [
        ([1, 2], TypeError, "words must be text"),
        (["new", 2], TypeError, "words must be all text"),
        (["new", None], ValueError, r"words\[1\] is missing"),
        (["new", "x" * 65537], ValueError, r"words\[1\] has 65,537 bytes"),
    ],
)
def test_what_is_not_words_is_refused(store, words, error, message):
    table = store.table("t", 2)
    with pytest.raises(error, match=message):
        table.ids_of(words)
    assert table.words(es.hash_ids(["new"])) == [None]


@pytest.mark.parametrize("where", ["known", "on disk", "imported"])
def test_two_words_with_one_id_are_refused(store, tmp_path, where):
    salt, row_id = colliding_salt("dog", "cat"), int(es.hash_ids("cat"))
    assert es.hash_ids("dog", salt) == row_id
    table = import_words(store, tmp_path, ["cat"]) if where == "imported" else store.table("t", 2)
    table.ids_of(["cat"])
    store.commit()
    if where == "on disk":
        store.rollback()
    with pytest.raises(ValueError, match=f"'cat' and 'dog' both have the id {row_id}"):
        table.ids_of(["new", "dog"], salt)
    assert table.words(es.hash_ids(["new", "dog"], salt)) == [None, "cat"]
    assert not store.changed_since_commit


@pytest.mark.parametrize("direct_io", [False, True])
def test_more_words_than_memory_are_merged_compacted_and_read_by_a_reader(path, clock, direct_io):
    words = named(range(30_000)) + ODD
    with es.Store(path, disk_buffer="1MiB", clock=clock, direct_io=direct_io) as store:
        table = store.table("t", 2, capacity=100)
        ids = np.concatenate([table.ids_of(words[n : n + 3000]) for n in range(0, 30_001, 3000)])
        table.lookup(ids)
        store.commit()
        before = table.stats().disk_bytes
        with es.Store(path, read_only=True, disk_buffer="1MiB", direct_io=direct_io) as reader:
            table.delete(ids[:27_000])
            store.compact()
            store.commit()
            assert table.stats().disk_bytes < before / 5
            assert reader["t"].words(ids) == words
            reader.refresh()
            assert reader["t"].words(ids) == [None] * 27_000 + words[27_000:]
            with pytest.raises(es.ReadOnlyError):
                reader["t"].ids_of(words[-1:])
        assert store._session.engine().tables["t"].residency.known_words.size_bytes <= 2**16
        check(store)
    assert tools.verify(path).ok
    assert tools.inspect(path).tables["t"].words == len(words) - 27_000


@pytest.mark.parametrize("max_cold_secs", [None, 100])
def test_a_known_word_costs_no_read_and_no_change(store, clock, monkeypatch, max_cold_secs):
    table, words = store.table("t", 2, max_cold_secs=max_cold_secs), named(range(100))
    table.lookup(table.ids_of(words))
    store.commit()
    clock.now += 1
    table.ids_of(words)
    clock.now += 1
    monkeypatch.delattr(DiskTable, "read_learned")
    np.testing.assert_array_equal(table.ids_of(words), es.hash_ids(words))
    assert not store.changed_since_commit


def test_a_word_goes_with_its_record_or_else_once_it_is_cold(store, clock, tmp_path):
    store.table("t", 2, admission=es.admit.MinCount(2), max_cold_secs=10)
    table = import_words(store, tmp_path, ["imported"])
    words = ["imported", "row", "counter", "deleted", "never", "asked again"]
    ids = table.ids_of(words)
    clock.now += 8
    table.lookup(ids[[1, 1, 2, 3]])
    table.delete(ids[3])
    table.ids_of(words[5:])
    for secs, left in ((2, [0, 1, 2, 4, 5]), (1, [0, 1, 2, 5]), (7, [0, 1, 2, 5]), (1, [0])):
        clock.now += secs
        table.evict()
        assert table.words(ids) == [word if n in left else None for n, word in enumerate(words)]
        check(store)
    assert len(table) == 0
    assert table.words(table.ids_of(words)) == words


def test_an_evict_of_words_alone_is_a_change_and_a_clock_that_was_ahead_is_repaired(store, clock):
    table = store.table("t", 2, max_cold_secs=10)
    clock.now += 10**6
    ids = table.ids_of(["ahead"])
    clock.now -= 10**6
    assert table.clamp_times() == 1
    store.commit()
    clock.now += 11
    table.evict()
    assert (table.words(ids), store.changed_since_commit) == ([None], True)


def test_calls_that_overtake_a_sweep_find_its_words_gone(store, clock, monkeypatch):
    gates, table = Gates(monkeypatch), store.table("t", 2, capacity=2, max_cold_secs=10)
    words = named(range(12))
    ids = table.ids_of(words)
    table.lookup(ids[6:])
    table.ids_of(words)
    clock.now += 11
    future = table.evict(wait=False)
    clock.now -= 11
    for start in (0, 6):
        table.lookup(ids[start])
        table.assign(ids[start + 1], [1, 2])
        table.ids_of(words[start + 2])
        assert table.words(ids[start + 3]) is None
    gates.finish(future)
    assert future.result() == 6
    assert table.words(ids) == [word if n % 6 == 2 else None for n, word in enumerate(words)]
    check(store)


def test_expiry_looks_at_each_word_once(store, clock, monkeypatch):
    table = store.table("t", 2, max_cold_secs=10)
    table.lookup(ids := table.ids_of(named(range(5000))))
    asked, expire = [], es.tiers.residency.Residency.expire_words
    monkeypatch.setattr(
        "emberstore.tiers.residency.Residency.expire_words",
        lambda self, ids: (asked.append(len(ids)), expire(self, ids)),
    )
    for step in range(4):
        clock.now += 11
        table.touch(ids)
        table.ids_of(f"passing {step}")
        table.evict()
    assert sum(asked) == 5000 + 3


@pytest.mark.parametrize("with_state", [True, False])
def test_deltas_hold_only_changed_words_and_restore_in_place(store, clock, tmp_path, with_state):
    table, words = store.table("t", 2, max_cold_secs=10), named(range(3000)) + ODD
    table.lookup((ids := es.hash_ids(words))[:2990])
    table.ids_of(words[:2995])
    store.snapshot(tmp_path / "0", with_state=with_state)
    clock.now += 5
    table.lookup(table.ids_of(words[:100]))
    table.delete(ids[:3])
    table.ids_of([words[2], *words[2995:]])
    store.snapshot(tmp_path / "1", base=tmp_path / "0", with_state=with_state)
    store.snapshot(tmp_path / "2", base=tmp_path / "1", with_state=with_state)
    assert words_in(tmp_path / "0") == sorted(words[:2995])
    assert words_in(tmp_path / "1") == sorted([words[2], *words[2995:]])
    assert [row["id"] for row in in_files(tmp_path / "1", "forgotten")] == sorted(ids[:2])
    assert not arrow_files(tmp_path / "2")
    assert ("last_seen" in in_files(tmp_path / "1", "learned")[0]) == with_state
    tools.merge(tmp_path / "2", tmp_path / "merged")
    for names in (["0", "2"], ["2"], ["merged"]):
        with es.Store(clock=clock) as other:
            families = set()
            for name in names:
                other.restore(tmp_path / name)
                families.add(other._session.engine().tables["t"].state.family)
                assert tools.verify(tmp_path / name).ok
            assert len(families) == 1
            assert other["t"].words(ids) == [None, None, *words[2:]]
            if with_state:
                clock.now = 1011
                other["t"].evict()
                kept = [w for w in other["t"].words(ids) if w is not None]
                assert kept == words[2:100] + words[2995:]
            check(other)


def test_a_chain_that_is_left_behind_stops_noting_and_then_holds_all_words(store, tmp_path):
    table = store.table("t", 2)
    table.lookup(first := table.ids_of(["stays", "goes"]))
    store.snapshot(tmp_path / "0")
    for step in range(6):
        table.lookup(ids := table.ids_of(named(range(1000 * step, 1000 * step + 1000))))
        table.delete(ids)
    table.delete(first[1])
    store.snapshot(tmp_path / "1", base=tmp_path / "0")
    table.ids_of("later")
    store.snapshot(tmp_path / "2", base=tmp_path / "1")
    assert (words_in(tmp_path / "1"), in_files(tmp_path / "1", "forgotten")) == (["stays"], [])
    assert words_in(tmp_path / "2") == ["later"]
    for names in (["0", "1", "2"], ["0", "2"], ["2"]):
        with es.Store() as other:
            for name in names:
                other.restore(tmp_path / name)
            found = other["t"].words(es.hash_ids(["stays", "goes", "later"]))
            assert found == ["stays", None, "later"]
            check(other)


def test_only_what_holds_learned_words_states_version_2(path, tmp_path):
    with es.Store(path) as store:
        table, versions = import_words(store, tmp_path, ["imported"]), []
        for n, words in enumerate((["imported"], ["learned"], [])):
            table.delete(es.hash_ids(["learned"]))
            table.lookup(table.ids_of(words))
            store.snapshot(tmp_path / str(n))
            store.commit()
            versions.append((version_of(path), version_of(tmp_path / str(n))))
    assert versions == [(1, 1), (2, 2), (1, 1)]


def test_imported_and_learned_words_are_found_and_exported_together(store, tmp_path):
    theirs, ours = named(range(3000)) + ODD[1:], named(range(2000, 5000))
    table = import_words(store, tmp_path, theirs)
    table.lookup(table.ids_of(ours))
    table.lookup([7])
    table.ids_of("no row")
    import_words(store, tmp_path, ["renamed"], [int(es.hash_ids(ours[-1]))], merge=True)
    store.table("t", optimizer=es.optim.Adam(), reset_optimizer=True)
    expected = {int(es.hash_ids(word)): word for word in theirs + ours} | {7: None}
    expected[int(es.hash_ids(ours[-1]))] = "renamed"
    assert table.words([*expected]) == [*expected.values()]
    check(store)
    store.commit()
    store.snapshot(tmp_path / "snapshot")
    assert words_in(tmp_path / "snapshot") == sorted([*ours[1000:-1], "no row"])
    for source in (store.path, tmp_path / "snapshot"):
        tools.export_table(source, tmp_path / "out.parquet", force=True)
        rows = pq.read_table(tmp_path / "out.parquet").to_pydict()
        assert dict(zip(rows["id"], rows["word"], strict=True)) == expected


def test_damaged_words_raise_and_a_refused_restore_changes_nothing(path, tmp_path):
    with es.Store(path) as store:
        ids = store.table("t", 2).ids_of(named(range(2000)))
        store.snapshot(tmp_path / "0")
        store["t"].ids_of(["lost"])
        store.snapshot(tmp_path / "1", base=tmp_path / "0")
    flip_bit(max(path.glob("commits/*/db/*.sst"), key=lambda file: file.stat().st_size))
    assert not tools.verify(path).ok
    with es.Store(path, read_only=True) as reader, pytest.raises(es.CorruptionError):
        reader["t"].words(ids)
    manifest = Manifest.read(tmp_path / "1")
    manifest.tables["t"] = dataclasses.replace(manifest.tables["t"], files=())
    (tmp_path / "1/manifest.msgpack").write_bytes(envelope.seal(Manifest.KIND, manifest.to_data()))
    next((tmp_path / "1").glob("*.arrow")).unlink()
    assert "should have 2001 learned words" in tools.verify(tmp_path / "1").problems[0]
    with es.Store(tmp_path / "other") as other:
        other.restore(tmp_path / "0")
        other.commit()
        with pytest.raises(es.CorruptionError, match="should have 2001 learned words"):
            other.restore(tmp_path / "1")
        assert not other.changed_since_commit
