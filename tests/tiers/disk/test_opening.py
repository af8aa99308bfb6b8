"""Checkpoints that RocksDB wrote open here, and those written here open in RocksDB."""

import contextlib
import shutil

import numpy as np
import pytest
import rocksdict

import emberstore as es
from emberstore.format.manifest import FULL
from emberstore.format.streams import MAX_WORD_BYTES
from emberstore.tiers.disk import descriptor, reading, rocks
from emberstore.tiers.disk.keys import NOTES, Entries, Space, as_bytes
from emberstore.tiers.disk.sst.file import SstFile
from tests.support import ID_POOLS, ROOT, flip_bit
from tests.tiers.disk.support import (
    catch_up,
    keys_of,
    opened_by_rocksdb,
    released_options,
    written_by_rocksdb,
)

ID = np.dtype([("id", "<i8")])


def made_up_runs(rng, ids, count=6):
    """Runs of records, words and notes with deletions among them, and what they add up to."""
    runs, total = [], {}
    for run in range(count):
        runs.append({})
        for space in (Space.RECORD, Space.DELETION, Space.WORD)[run % 2 : 1 + run % 4]:
            some = np.unique(rng.choice(ids, len(ids) // (1 + run)))
            tail = 0 if space in NOTES else 40
            values = [(i.tobytes() + rng.bytes(tail)) * (rng.random() < 0.8) for i in some]
            runs[-1].update(zip(keys_of(space, some), values, strict=True))
        total |= runs[-1]
    return runs, {key: value for key, value in sorted(total.items()) if value}


def check_all(tier, expected, ids):
    def of(space):
        return [value for key, value in expected.items() if key[0] == space]

    files = tier.family.files
    for space, dtype in ((Space.RECORD, tier.dtype), (Space.DELETION, ID)):
        assert [v for c in reading.records(files, space, dtype) for v in as_bytes(c.rows)] == of(
            space
        )
    words = [word for batch in reading.words(files) for word in batch["word"].to_pylist()]
    assert words == [value[8:] for value in of(Space.WORD)]
    assert tier.search(ids) == sorted(of(Space.RECORD))
    with tier.in_rocksdb() as families:
        for _ in range(2):
            assert {k: v for k, v in families["f"].items() if k[0] != Space.END} == expected
            assert families["f"].get(list(expected)) == list(expected.values())
            families["f"].compact_range(None, None)


@pytest.mark.parametrize("merged", [0, 3])
@pytest.mark.parametrize("odd", [None, "checksum", "listing"])
def test_what_rocksdb_wrote_is_read_written_on_and_merged(
    open_tier, path, tmp_path, monkeypatch, caplog, small_partitions, odd, merged
):
    rng = np.random.default_rng(0)
    ids = np.unique(ID_POOLS["random"](rng, 1500))
    runs, expected = made_up_runs(rng, ids)
    checksum = getattr(rocksdict.ChecksumType, "xxh3" if odd == "checksum" else "xxhash64")
    written_by_rocksdb(path, runs, released_options(checksum), merged)
    with monkeypatch.context() as patch:
        if odd == "listing":
            patch.setattr(rocks, "_LISTED", rocks.re.compile("another format"))
        tier = open_tier()
    assert ("only RocksDB can read" in caplog.text) == bool(odd)
    check_all(tier, expected, ids)
    for stage in range(3):
        tier.write(ids[stage::5], ("row", "deletion"))
        expected |= zip(keys_of(Space.RECORD, tier.expected), tier.expected.values(), strict=True)
        expected = {k: v for k, v in sorted(expected.items()) if v}
        if stage == 1:
            tier.families.forget_notes(tier.family, FULL, next(tier.families.runs))
            expected = {k: v for k, v in expected.items() if k[0] not in NOTES}
        tier.merge_all() if stage == 2 else tier.disk._merger.catch_up()
        check_all(tier, expected, ids)
        with tier.checkpoint() as folder:
            tier = open_tier(shutil.copytree(folder, tmp_path / f"again{stage}"))
        check_all(tier, expected, ids)
    assert all(file.space is not None for file in tier.family.files)


def test_damage_in_a_file_that_only_rocksdb_can_read_raises(open_tier, path):
    runs, _ = made_up_runs(np.random.default_rng(0), np.arange(2000), 1)
    written_by_rocksdb(path, runs, released_options(rocksdict.ChecksumType.xxh3))
    flip_bit(next(path.glob("*.sst")))
    with pytest.raises(es.CorruptionError, match="checksum"):
        open_tier()


def test_the_files_are_listed_as_they_were_written(open_tier, tmp_path, small_partitions):
    """`Database.files` parses a text that RocksDB may change in any release."""

    def described(tier):
        return [(f.path.name, f.size_bytes, f.first, f.last, f.sequence) for f in tier.family.files]

    tier = open_tier()
    for first, last in [
        (5, 9),
        (-(2**63), -5),
        (10, 2**63 - 1),
        *((-10 - n, 10 + n) for n in range(9)),
    ]:
        tier.write([first, last], ("row", "deletion"))
    with tier.checkpoint() as folder:
        again = open_tier(shutil.copytree(folder, tmp_path / "again"))
        own = descriptor.files_in((folder / descriptor.MANIFEST).read_bytes(), folder)
        with contextlib.closing(rocks.Database(folder)) as database:
            assert own == {"f": database.files("f")}
    assert sorted(described(again)) == sorted(described(tier))
    assert described(again)[:9] == described(tier)[:9]


@pytest.mark.parametrize("length", [*range(32_660, 32_690), 70_000])
def test_edits_may_end_anywhere_in_a_block_of_the_log(tmp_path, length):
    names = ["f" * length, "g", "h"]
    for name, data in descriptor.small_files(dict.fromkeys(names, ())).items():
        (tmp_path / name).write_bytes(data)
    assert rocksdict.Rdict.list_cf(str(tmp_path)) == ["default", *names]
    manifest = (tmp_path / descriptor.MANIFEST).read_bytes()
    assert descriptor.files_in(manifest, tmp_path) == {name: [] for name in names}


def test_a_reader_leaves_a_manifest_that_it_does_not_know_to_rocksdb(store, monkeypatch):
    store.table("t", 2).assign([1], [[3, 4]])
    store.commit()
    monkeypatch.setattr(descriptor, "_NEW_FILE", 104)  # as if a later RocksDB's tag were expected
    with es.Store(store.path, read_only=True) as reader:
        assert reader["t"].lookup([1]).tolist() == [[3, 4]]
        assert [*reader._session.engine().work_folder.glob("*.sst")]


def test_a_released_store_is_merged_into_files_that_rocksdb_reads_alike(path):
    def contents():
        with opened_by_rocksdb(max(path.glob("commits/*/db"))) as families:
            return {
                name: {k: v for k, v in family.items() if k[0] != Space.END}
                for name, family in families.items()
            }

    shutil.copytree(ROOT / "tests/released/0.1.0/store", path)
    before = contents()
    with es.Store(path, clock=lambda: 0) as store:
        for table in store._session.engine().tables.values():
            table.residency.disk.compact(lambda *_: None)
        catch_up(store)
        store.commit()
    assert contents() == before
    released = {file.name for file in (ROOT / "tests/released/0.1.0/store").rglob("*.sst")}
    assert released.isdisjoint(file.name for file in max(path.glob("commits/*/db")).iterdir())


def test_words_of_any_length_come_back_and_are_counted_in_any_range(
    open_tier, small_partitions, monkeypatch
):
    tier, ids = open_tier(), np.arange(-3000, 3000, 3)
    words = [tier.rng.bytes(size) for size in tier.rng.choice([0, 1, 7, 300], len(ids))]
    for part in (slice(0, None, 2), slice(1, None, 2), slice(0, None, 5)):
        tier.add(
            [Entries.of(Space.WORD, ids[part], [*map(bytes.__add__, as_bytes(ids), words)][part])]
        )
    batches = list(reading.words(tier.family.files))
    assert [word for batch in batches for word in batch["word"].to_pylist()] == words
    for start in range(-3100, 3100, 97):
        asked = np.arange(start, start + 200, 2)
        assert reading.words_by_scan(tier.family.files, asked).size == np.isin(asked, ids).sum()
    monkeypatch.setattr(reading, "_WORDS_PER_BATCH", 20)
    for size in (1, 5, 50, 5000):
        asked = np.unique(tier.rng.integers(-3100, 3100, size))
        assert reading.words_by_scan(tier.family.files, asked).size == np.isin(asked, ids).sum()


def test_rocksdb_may_merge_some_files_of_a_run_and_leave_others(open_tier):
    """Release 0.1.0 has it merge the newest files, up to one that outweighs them."""
    tier, ids = open_tier(), np.arange(20_000)
    tier.write(ids)
    for cut, some in [(3000, [*ids[:3000], 19_000]), (0, [5, 19_000]), (0, [6, 19_000])]:
        entries = Entries.of(Space.RECORD, np.array(some), [b"%048d" % some[0]] * len(some))
        tier.families.add_run(tier.family, [entries], cuts=[Space.RECORD.key(cut or 20_000)])
    tier.add([Entries.of(Space.RECORD, ids[[7, -1]], [bytes(48)] * 2)])
    options = released_options()
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_disable_auto_compactions(False)
    with tier.in_rocksdb(options) as families:
        while families["f"].property_int_value("rocksdb.num-files-at-level0") == 5:
            families["f"].flush()  # there is nothing to flush, but it raises what a merge met
        assert families["f"].property_int_value("rocksdb.num-files-at-level0") == 2
        newest = families["f"].get(keys_of(Space.RECORD, [4, 5, 6, 19_000]))
        assert [*map(int, newest)] == [0, 5, 6, 6]


@pytest.mark.parametrize("count", [1, 2, 300])
def test_the_last_records_may_share_their_block_with_the_longest_word(open_tier, path, count):
    ids = np.arange(300)
    run = dict(zip(keys_of(Space.RECORD, ids), (i.tobytes() + bytes(40) for i in ids), strict=True))
    word = dict.fromkeys(keys_of(Space.WORD, [0]), bytes(8 + MAX_WORD_BYTES))
    written_by_rocksdb(path, [run | word], released_options())
    assert open_tier().search(ids[-count:]) == sorted([*run.values()][-count:])


def test_two_threads_that_open_a_file_at_once_agree_on_it(open_tier, monkeypatch):
    """A search holds addresses into the `SstFile` that it was given, so that must stay."""
    tier, seen = open_tier(), []
    tier.write(np.arange(10), ("deletion",))
    (file,) = tier.family.files
    file._sst = file._deletions = None

    def overtaken(*arguments, **options):
        monkeypatch.undo()
        SstFile.__init__(*arguments, **options)
        seen.append((file.sst, file.deletions))

    monkeypatch.setattr(SstFile, "__init__", overtaken)
    assert (file.deletions, file.sst) == (10, seen[0][0])
    assert seen[0][1] == 10
