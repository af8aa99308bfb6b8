"""The compiled scan of RocksDB's files, against RocksDB's own iterator and a dict."""

import random

import numpy as np
import pytest

import emberstore as es
from emberstore.format.streams import ID
from emberstore.tiers.disk import reading
from emberstore.tiers.disk.keys import Entries, Space, as_bytes
from emberstore.tiers.disk.live_files import file_errors
from emberstore.tiers.disk.sst import scan, write
from emberstore.tiers.disk.sst.format import TRAILER_BYTES
from tests.support import ID_POOLS, contents, flip_bit, vectors_for
from tests.tiers.disk.support import read_so_far
from torture.damaging.forgery import mutated_bytes
from torture.damaging.harms import flipped, regions_of


@pytest.fixture
def tier(open_tier, small_partitions, monkeypatch):
    # So that a few thousand ids span several chunks, pieces, blocks of the index and files.
    monkeypatch.setattr("emberstore.format.streams._MAX_CHUNK_RECORDS", 333)
    monkeypatch.setattr(scan, "_MAX_PIECE_BYTES", 10_000)
    monkeypatch.setattr(scan, "_BATCH_BYTES", 25_000)
    monkeypatch.setattr(write, "_BLOCKS_PER_INDEX", 5)
    return open_tier()


def scanning(tier, space=Space.RECORD):
    with file_errors("scan"):
        for chunk in reading.records(tier.family.files, space, ID if space else tier.dtype):
            yield from sorted((v for records in chunk for v in as_bytes(records)), key=id_of)


def scanned(tier, space=Space.RECORD):
    return list(scanning(tier, space))


def id_of(value):
    return int.from_bytes(value[:8], "little", signed=True)


def expected(tier):
    return [value for _, value in sorted(tier.expected.items()) if value]


@pytest.mark.parametrize("pool", ID_POOLS)
def test_it_gives_what_rocksdb_gives(tier, pool):
    ids = ID_POOLS[pool](tier.rng, 4000)
    assert scanned(tier) == []
    for run in range(12):
        kinds = ("row", "counter", "deletion") if run else ("row",)
        some = tier.rng.choice(ids, len(ids) // (1 + run))
        tier.write(some, kinds, other_spaces=[Space.DELETION, Space.WORD][: run % 3])
        if run == 6:
            tier.merge_all()
        with tier.in_rocksdb() as families:
            from_rocksdb = [value for key, value in families["f"].items() if key[0] == Space.RECORD]
        assert scanned(tier) == expected(tier) == from_rocksdb


@pytest.mark.parametrize("pool", ID_POOLS)
def test_each_space_is_found_among_the_others_in_one_file(tier, pool):
    ids, noted = ID_POOLS[pool](tier.rng, 3000), {Space.DELETION: set(), Space.CHANGE: set()}
    for run in range(4):
        chunks = []
        for space in (Space.RECORD, Space.DELETION, Space.WORD, Space.CHANGE)[run % 3 :]:
            some = np.unique(np.append(tier.rng.choice(ids, 3000 >> 3 * run), ids.min()))
            kept = tier.rng.random(len(some)) < 0.8
            values = [
                value * keep for value, keep in zip(as_bytes(some), kept.tolist(), strict=True)
            ]
            chunks.append(Entries.of(space, some, values))
            if space in noted:
                noted[space] = noted[space] - {*some.tolist()} | {*some[kept].tolist()}
        tier.families.add_run(tier.family, chunks, one_space=False, file_bytes=1 << 30)
        for space, wanted in noted.items():
            assert scanned(tier, space) == as_bytes(np.array(sorted(wanted), np.int64))


def test_noted_ids_are_found_without_reading_the_rows_or_the_words(tier):
    ids = np.arange(20_000)
    spaces = {Space.RECORD: ids, Space.WORD: ids, Space.CHANGE: ids[:5]}
    chunks = [Entries.of(space, some, as_bytes(some)) for space, some in spaces.items()]
    tier.families.add_run(tier.family, chunks, one_space=False, file_bytes=1 << 30)
    scanned(tier, Space.DELETION)  # this loads the kernels
    before = read_so_far("rchar")
    assert scanned(tier, Space.CHANGE) == as_bytes(ids[:5])
    assert read_so_far("rchar") - before < tier.family.files[-1].size_bytes / 20


def compiled_part(tier):
    """What a first scan of the files gives, and whether it ends without reporting damage."""
    tier.forget_what_was_read()
    values = []
    try:
        values.extend(scanning(tier))
    except es.CorruptionError:
        return values, False
    return values, True


def test_no_damaged_byte_gives_a_wrong_or_a_shorter_answer(tier):
    tier.write(np.arange(0, 1000, 2))
    (file,) = tier.family.files
    whole, right = file.path.read_bytes(), expected(tier)
    for at in [*range(0, len(whole) - 1500, 197), *range(len(whole) - 1500, len(whole), 3)]:
        file.path.write_bytes(flipped(whole, at, at % 8))
        values, finished = compiled_part(tier)
        assert values == (right if finished else right[: len(values)])
        assert not (finished and at < whole.index(right[-1]))


def test_nonsense_under_a_right_checksum_never_crashes_the_scan(tier):
    xxhash, rng = pytest.importorskip("xxhash"), random.Random(0)
    tier.write(np.arange(0, 1000, 2))
    (listed,) = tier.family.files
    whole, salt, regions = listed.path.read_bytes(), listed.sst.salt, regions_of(listed.path)
    finished = []
    for region in ["data", "index partition"] * 200:
        span = rng.choice(regions[region])
        size = len(span) - TRAILER_BYTES
        block = mutated_bytes(whole[span.start : span.start + size], rng).ljust(size)[:size] + b"\0"
        checksum = (xxhash.xxh64_intdigest(block) + (salt ^ span.start)) % 2**32
        forged = block + checksum.to_bytes(4, "little")
        listed.path.write_bytes(whole[: span.start] + forged + whole[span.stop :])
        finished.append(compiled_part(tier)[1])
    assert {*finished} == {True, False}


def test_a_store_hears_of_damage_in_a_scan(store, path):
    ids, table = np.arange(5000), store.table("t", 8, capacity=10)
    table.assign(ids, vectors_for(ids, 8))
    store.commit()
    assert [row["vector"] for row in contents(table).values()] == vectors_for(ids, 8).tolist()
    store.close()
    flip_bit(next(path.glob("commits/*/db/*.sst")))
    with es.Store(path) as again, pytest.raises(es.CorruptionError, match="checksum"):
        again["t"].scan().read_all()
