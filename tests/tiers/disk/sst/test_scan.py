"""The compiled scan of RocksDB's files, against RocksDB's own iterator and a dict."""

import random

import numpy as np
import pytest

import emberstore as es
from emberstore.format.streams import ID
from emberstore.tiers.disk import rocks
from emberstore.tiers.disk.keys import Entries, Space, as_bytes
from emberstore.tiers.disk.sst import scan, write
from emberstore.tiers.disk.sst.file import SstFile
from emberstore.tiers.disk.sst.format import TRAILER_BYTES
from tests.support import ID_POOLS, contents, flip_bit, vectors_for
from tests.tiers.disk.sst.test_search import Family
from torture.damaging.forgery import mutated_bytes
from torture.damaging.harms import flipped, regions_of


@pytest.fixture
def family(path, monkeypatch):
    # So that a few thousand ids span several chunks, pieces, blocks of the index and files.
    monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", 333)
    monkeypatch.setattr(scan, "_MAX_PIECE_BYTES", 10_000)
    monkeypatch.setattr(write, "_BLOCKS_PER_INDEX", 5)
    monkeypatch.setattr(rocks, "_FILE_BYTES", 100_000)
    family = Family(path)
    family.merges.hold()
    yield family
    family.database.close()


def with_ids(family):
    """The family's records have no fields, and a scan goes by the first."""
    return np.dtype([("id", "<i8"), ("rest", f"V{family.dtype.itemsize - 8}")])


def scanned(family, space=Space.RECORD, cursor=None):
    """The values that the compiled scan gives, and those that it leaves to RocksDB."""
    cursor = cursor or family.database.cursor("f", *space.bounds)
    values = []
    for chunk in family.catalog.scan(cursor, space, ID if space else with_ids(family)):
        assert all((np.diff(records["id"].astype(object)) > 0).all() for records in chunk)
        values += sorted((v for records in chunk for v in as_bytes(records)), key=id_of)
    return values, cursor.read(10**6)


def id_of(value):
    return int.from_bytes(value[:8], "little", signed=True)


def expected(family):
    return [value for _, value in sorted(family.expected.items()) if value]


@pytest.mark.parametrize("pool", ID_POOLS)
def test_it_gives_what_rocksdb_gives(family, pool):
    ids = ID_POOLS[pool](family.rng, 4000)
    assert scanned(family) == ([], [])
    for run in range(12):
        kinds = ("row", "counter", "deletion") if run else ("row",)
        some = family.rng.choice(ids, len(ids) // (1 + run))
        family.write(some, kinds, other_spaces=[Space.DELETION, Space.WORD][: run % 3])
        if run == 6:
            family.merges.merge_all()
        from_rocksdb = family.database.cursor("f", *Space.RECORD.bounds).read(10**6)
        assert scanned(family) == (expected(family), []) == (from_rocksdb, [])


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("pool", ID_POOLS)
def test_each_space_is_found_among_the_others(family, pool, merged):
    ids, noted = ID_POOLS[pool](family.rng, 3000), {Space.DELETION: set(), Space.CHANGE: set()}
    for run in range(4):
        chunks = []
        for space in (Space.RECORD, Space.DELETION, Space.WORD, Space.CHANGE)[run % 3 :]:
            some = np.unique(np.append(family.rng.choice(ids, 3000 >> 3 * run), ids.min()))
            kept = family.rng.random(len(some)) < 0.8
            values = [
                value * keep for value, keep in zip(as_bytes(some), kept.tolist(), strict=True)
            ]
            chunks.append(Entries.of(space, some, values))
            if space in noted:
                noted[space] = noted[space] - {*some.tolist()} | {*some[kept].tolist()}
        family.database.ingest("f", chunks)
        if merged:
            family.merges.merge_all()
        for space, wanted in noted.items():
            assert scanned(family, space) == (as_bytes(np.array(sorted(wanted), np.int64)), [])


def test_noted_ids_are_found_without_reading_the_rows_or_the_words(family, monkeypatch):
    ids, read, real = np.arange(20_000), [], SstFile._read
    monkeypatch.setattr(rocks, "_FILE_BYTES", 1 << 30)
    spaces = {Space.RECORD: ids, Space.WORD: ids, Space.CHANGE: ids[:5]}
    family.database.ingest("f", [Entries.of(s, some, as_bytes(some)) for s, some in spaces.items()])
    monkeypatch.setattr(SstFile, "_read", lambda f, a, b: read.append(b - a) or real(f, a, b))
    assert scanned(family, Space.CHANGE) == (as_bytes(ids[:5]), [])
    assert sum(read) < family.database.file_bytes("f") / 20


def test_it_keeps_to_its_moment_while_its_files_are_merged_away(family):
    for _ in range(2):
        family.write(family.rng.integers(0, 5000, 3000))
    before, cursor = expected(family), family.database.cursor("f", *Space.RECORD.bounds)
    family.write(np.arange(5000), ("deletion",))
    family.merges.merge_all()
    assert not family.database.files("f")
    assert scanned(family, cursor=cursor) == (before, [])


def test_a_merge_between_listing_the_files_and_holding_them_is_noticed(family, monkeypatch):
    for _ in range(2):
        family.write(np.arange(100))
    real, calls = family.database.files, []

    def files(name):
        listing = real(name)
        if not calls:
            calls.append(family.merges.merge_all())
        return listing

    monkeypatch.setattr(family.database, "files", files)
    assert scanned(family) == (expected(family), [])


def test_rocksdb_goes_on_from_where_the_scan_gave_up(family, monkeypatch, caplog):
    family.write(np.arange(0, 6000, 2), ("row", "counter"))
    family.write(np.arange(0, 6000, 3), ("row", "deletion"))
    real, calls = SstFile._read, iter(range(40))

    def read(*arguments):
        if next(calls, None) is None:
            raise OSError("too many open files")
        return real(*arguments)

    monkeypatch.setattr(SstFile, "_read", read)
    compiled, rest = scanned(family)
    assert compiled
    assert rest
    assert compiled + rest == expected(family)
    assert family.catalog.fallbacks == 1
    assert "too many open files" in caplog.text


def compiled_part(family):
    cursor = family.database.cursor("f", *Space.RECORD.bounds)
    chunks, before = (
        family.catalog.scan(cursor, Space.RECORD, with_ids(family)),
        family.catalog.fallbacks,
    )
    values = sorted((v for chunk in chunks for kind in chunk for v in as_bytes(kind)), key=id_of)
    return values, family.catalog.fallbacks == before


def test_no_damaged_byte_gives_a_wrong_or_a_shorter_answer(family):
    family.write(np.arange(0, 1000, 2))
    (file,) = family.database.files("f")
    whole, right = file.path.read_bytes(), expected(family)
    for at in [*range(0, len(whole) - 1500, 197), *range(len(whole) - 1500, len(whole), 3)]:
        file.path.write_bytes(flipped(whole, at, at % 8))
        values, finished = compiled_part(family)
        assert values == (right if finished else right[: len(values)])
        assert not (finished and at < whole.index(right[-1]))


def test_nonsense_under_a_right_checksum_never_crashes_the_scan(family):
    xxhash, rng = pytest.importorskip("xxhash"), random.Random(0)
    family.write(np.arange(0, 1000, 2))
    (listed,) = family.database.files("f")
    whole, salt, regions = listed.path.read_bytes(), SstFile(listed).salt, regions_of(listed.path)
    finished = []
    for region in ["data", "index partition"] * 200:
        span = rng.choice(regions[region])
        size = len(span) - TRAILER_BYTES
        block = mutated_bytes(whole[span.start : span.start + size], rng).ljust(size)[:size] + b"\0"
        checksum = (xxhash.xxh64_intdigest(block) + (salt ^ span.start)) % 2**32
        forged = block + checksum.to_bytes(4, "little")
        listed.path.write_bytes(whole[: span.start] + forged + whole[span.stop :])
        finished.append(compiled_part(family)[1])
    assert {*finished} == {True, False}


def test_a_store_scans_without_rocksdb_and_still_hears_of_damage(store, path, monkeypatch):
    ids, table = np.arange(5000), store.table("t", 8, capacity=10)
    table.assign(ids, vectors_for(ids, 8))
    store.commit()
    with monkeypatch.context() as patch:
        patch.setattr("emberstore.tiers.disk.DiskTable._decode", None)
        assert [row["vector"] for row in contents(table).values()] == vectors_for(ids, 8).tolist()
    store.close()
    flip_bit(next(path.glob("commits/*/db/*.sst")))
    with es.Store(path) as again, pytest.raises(es.CorruptionError, match="checksum"):
        again["t"].scan().read_all()
