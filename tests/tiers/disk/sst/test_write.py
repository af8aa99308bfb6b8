"""The compiled writer of table files, against what RocksDB reads from them and writes itself."""

import io
import re

import numpy as np
import pytest
import rocksdict

from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.sst.file import SstFile
from emberstore.tiers.disk.sst.write import MAX_VALUE_BYTES, SstWriter
from tests.support import ID_POOLS
from tests.tiers.disk.support import keys_of, released_options
from torture.damaging.harms import flipped, regions_of


@pytest.fixture
def tier(open_tier):
    return open_tier()


def made_up(rng, space, ids, sizes, cuts=3):
    """Chunks of entries, and the same as a dict."""
    ids = np.unique(ids)
    values = [rng.bytes(size) for size in rng.choice(sizes, len(ids))]
    edges = [0, *np.sort(rng.integers(0, len(ids), cuts)), len(ids)]
    parts = map(slice, edges, edges[1:])
    chunks = [Entries.of(space, ids[part], values[part]) for part in parts]
    return chunks, dict(zip(keys_of(space, ids), values, strict=True))


def check_reads(family, expected):
    live = {k: v for k, v in sorted(expected.items()) if v}
    assert list(family.items()) == list(live.items())
    assert list(family.keys(backwards=True)) == list(live)[::-1]
    assert family.get(list(expected)) == list(map(live.get, expected))
    for key in list(expected)[::37]:
        assert family.get(key) == live.get(key)


# The sizes lie on both sides of each length of a varint, of a block and of the longest row.
@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        ([1], 1),
        ([0, 1, 31, 32], 12_000),
        ([127, 128, 544], 6000),
        ([0, 8, 3600, 4096, 16_383, 16_384], 600),
        ([3, 2**21 - 1, 2**21], 4),
    ],
)
@pytest.mark.parametrize("pool", ID_POOLS)
def test_rocksdb_reads_and_merges_what_was_written(tier, pool, sizes, count):
    rng, expected = np.random.default_rng(count), {}
    ids = ID_POOLS[pool](rng, count)
    for run in range(2):
        chunks = []
        for space in (Space.RECORD, Space.WORD, Space.END)[: 3 - 2 * run]:
            some, entries = made_up(rng, space, rng.choice(ids, count), sizes)
            chunks, expected = chunks + some, expected | entries
        tier.add(chunks)
    with tier.in_rocksdb() as families:
        check_reads(families["f"], expected)
        families["f"].compact_range(None, None)  # it checks the count of entries
        check_reads(families["f"], expected)


def both_files(tmp_path, count, sizes):
    rng = np.random.default_rng(0)
    chunks, entries = made_up(rng, Space.RECORD, ID_POOLS["random"](rng, count), sizes, cuts=0)
    ours, theirs = tmp_path / "ours.sst", tmp_path / "theirs.sst"
    with ours.open("wb") as file:
        writer = SstWriter(file)
        writer.add(*chunks)
        writer.finish()
    writer = rocksdict.SstFileWriter(released_options())
    writer.open(str(theirs))
    for key, value in entries.items():
        writer.__setitem__(key, value) if value else writer.__delitem__(key)
    writer.finish()
    return ours, theirs


def test_blocks_have_the_bytes_that_rocksdb_gives_them(tmp_path):
    def blocks(path, region):
        return [path.read_bytes()[span.start : span.stop - 4] for span in regions_of(path)[region]]

    # RocksDB adds a restart point after 16 entries, so these are too long for that.
    ours, theirs = both_files(tmp_path, 2000, [544])
    assert blocks(ours, "data") == blocks(theirs, "data")
    assert blocks(ours, "filter partition") == blocks(theirs, "filter partition")


def test_rocksdb_finds_the_properties_of_its_own_files(tmp_path):
    def properties(path):
        database = rocksdict.Rdict(str(path.with_suffix("")), rocksdict.Options(raw_mode=True))
        database.ingest_external_file([str(path)])
        text = database.property_value("rocksdb.aggregated-table-properties")
        database.close()
        return dict(re.findall(r"([^=;]+)=([\d.]+);", text.replace("; ", ";")))

    ours, theirs = map(properties, both_files(tmp_path, 9000, [0, 544]))
    for name in ("# entries", "# deletions", "raw key size", "raw value size"):
        assert ours[name] == theirs[name] != "0"
    for name in ("# data blocks", "data block size", "filter block size"):
        assert int(ours[name]) == pytest.approx(int(theirs[name]), rel=0.03)


def test_rocksdb_uses_the_filters(tier):
    ids = np.arange(0, 40_000, 2)
    tier.add([Entries.of(Space.RECORD, ids, [bytes(200)] * len(ids))])
    with tier.in_rocksdb(released_options()) as families:
        # It asks only the filters that it has in memory.
        families["f"].get(keys_of(Space.RECORD, ids[::500]))
        passed = sum(map(families["f"].key_may_exist, keys_of(Space.RECORD, ids + 1)))
    assert 0 < passed < len(ids) / 150


def test_rocksdb_checks_the_checksums(tmp_path):
    ours, _ = both_files(tmp_path, 50, [544])
    whole, regions = ours.read_bytes(), regions_of(ours)
    SstFile(ours).check_all_blocks()
    for region in ("data", "index partition", "footer"):
        ours.write_bytes(flipped(whole, regions[region][0][9]))
        database = rocksdict.Rdict(str(tmp_path / region), rocksdict.Options(raw_mode=True))
        with pytest.raises(Exception, match="checksum"):
            database.ingest_external_file([str(ours)])
        database.close()


def test_equal_contents_make_files_that_cannot_be_mistaken(tier):
    for _ in range(2):
        tier.add([Entries.of(Space.RECORD, np.arange(1), [b"."])])
    files = [file.path for file in tier.family.files]
    assert len({SstFile(path).salt for path in files}) == 2
    assert len({re.search(rb"session.identity(\w{20})", f.read_bytes())[1] for f in files}) == 2


@pytest.mark.parametrize(
    "chunks",
    [
        [(Space.RECORD, [1, 0])],
        [(Space.RECORD, [0, -1])],
        [(Space.RECORD, [3, 3])],
        [(Space.RECORD, [1, 5]), (Space.RECORD, [5, 6])],
        [(Space.WORD, [1]), (Space.RECORD, [2])],
    ],
)
def test_keys_out_of_order_are_refused_and_leave_nothing(tier, chunks):
    entries = [Entries.of(space, np.array(ids), [b"."] * len(ids)) for space, ids in chunks]
    with pytest.raises(ValueError, match="keys must ascend"):
        tier.add(entries)
    assert [*tier.family.files] == [*tier.disk.path.iterdir()] == []


def test_a_value_is_written_whole_or_refused(tier):
    ids, values = np.arange(3), [b"a" * 3600, b"b" * MAX_VALUE_BYTES, b"c"]
    tier.add([Entries.of(Space.WORD, ids, values)])
    with pytest.raises(ValueError, match="a value is over"):
        tier.add([Entries.of(Space.WORD, ids[:1], [values[1] + b"b"])])
    with tier.in_rocksdb() as families:
        check_reads(families["f"], dict(zip(keys_of(Space.WORD, ids), values, strict=True)))


def test_a_file_that_takes_a_little_at_a_time_gets_it_all(tmp_path):
    class Slow(io.FileIO):
        def write(self, data):
            return super().write(data[:7])

    with Slow(tmp_path / "slow.sst", "w") as file:
        writer = SstWriter(file)
        writer.add(Entries.of(Space.RECORD, np.arange(100), [bytes(100)] * 100))
        writer.finish()
    assert (tmp_path / "slow.sst").stat().st_size == writer.size_bytes
    SstFile(tmp_path / "slow.sst").check_all_blocks()
