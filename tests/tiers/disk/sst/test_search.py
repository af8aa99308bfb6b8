"""The compiled search of RocksDB's files, against RocksDB's own reads and a dict."""

import os
import random

import numpy as np
import pytest

import emberstore as es
from emberstore._base.record import HEADER
from emberstore.tiers.disk import rocks
from emberstore.tiers.disk.catalog import Catalog
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.rocks import Database
from emberstore.tiers.disk.sst.file import SstFile
from emberstore.tiers.disk.sst.format import TRAILER_BYTES
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.runtime import Resources
from tests.support import ID_POOLS, vectors_for
from torture.damaging.forgery import mutated_bytes
from torture.damaging.harms import flipped, regions_of


class Family:
    def __init__(self, path, words=6, disk_buffer="64MiB"):
        self.resources = Resources.checked(disk_buffer=disk_buffer)
        self.database = Database(path, self.resources)
        self.database.create_family("f")
        self.catalog = Catalog(self.database, self.resources)
        self.dtype, self.expected = np.dtype(f"V{8 * words}"), {}
        self.rng = np.random.default_rng(words)

    def write(self, ids, kinds=("row",), other_spaces=()):
        ids = np.unique(ids)
        sizes = {"row": self.dtype.itemsize, "counter": HEADER.itemsize, "deletion": 0}
        values = [
            row_id.tobytes() + self.rng.bytes(sizes[kind] - 8) if sizes[kind] else b""
            for row_id, kind in zip(ids, self.rng.choice(kinds, len(ids)), strict=True)
        ]
        notes = [Entries.of(space, ids, [b"not a record"] * len(ids)) for space in other_spaces]
        self.database.ingest("f", [Entries.of(Space.RECORD, ids, values), *notes])
        self.expected.update(zip(ids.tolist(), values, strict=True))

    def search(self, ids):
        """The values found, or None if the search gave up."""
        found = Found.with_room(len(ids), self.dtype)
        if not self.catalog.read("f", np.unique(ids), found):
            assert not found.counts.any()
            return None
        return sorted(record.tobytes() for kind in found.records(self.dtype) for record in kind)

    def check(self, ids):
        ids = np.unique(ids)
        expected = sorted(filter(None, map(self.expected.get, ids.tolist())))
        found = self.search(ids)
        if found is None:  # it gives up if merges remove files under it twice in a row
            found = self.search(ids)
        assert found == expected == sorted(self.database.get("f", Space.RECORD.keys(ids)))

    def merge(self):
        self.database._families["f"].compact_range(None, None)


@pytest.fixture
def family(path):
    made = []
    yield lambda **options: made.append(Family(path, **options)) or made[-1]
    for each in made:
        each.database.close()


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(("words", "size"), [(5, 20_000), (68, 3000), (1500, 300)])
@pytest.mark.parametrize("pool", ID_POOLS)
def test_it_finds_what_rocksdb_finds(family, monkeypatch, pool, words, size, in_memory):
    monkeypatch.setattr(rocks, "_FILE_BYTES", 200_000)
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    family = family(words=words)
    ids = ID_POOLS[pool](family.rng, size)
    probes = np.concatenate([ids, ids + 1, ids - 1])
    family.check(probes)
    for run in range(5):
        kinds = ("row", "counter", "deletion") if run else ("row",)
        some = family.rng.choice(ids, size // (1 + run))
        family.write(some, kinds, other_spaces=[Space.DELETION, Space.WORD][: run % 3])
        family.check(probes)
        for one in family.rng.choice(probes, 10):
            family.check([one])
        if run == 2:
            family.merge()
            family.check(probes)  # its list of files is now out of date
    assert bool(family.catalog.held_bytes) == in_memory


def test_the_newest_of_many_runs_wins_while_rocksdb_merges_them(family):
    family = family()
    for run in range(130):
        family.write(family.rng.integers(0, 300, 100 if run % 7 else 3), ("row", "deletion"))
        family.check(np.arange(300))
    assert len(family.database.files("f")) <= 81


@pytest.mark.parametrize("in_memory", [True, False])
def test_filters_spare_nearly_all_reads_of_new_ids(family, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    family = family(words=68)
    family.write(np.arange(0, 20_000, 2))
    family.check([0])
    before = read_calls()
    assert family.search(np.arange(1, 20_000, 20)) == []
    assert read_calls() - before < 40


def read_calls():
    if not os.path.exists("/proc/thread-self/io"):
        pytest.skip("this system does not count a thread's reads")
    with open("/proc/thread-self/io") as counts:
        return int(counts.read().split("syscr:")[1].split()[0])


def test_no_damaged_byte_gives_a_wrong_answer(family):
    family = family(words=20)
    ids = np.arange(0, 120, 2)
    family.write(ids)
    expected, (file,) = family.search(ids), family.database.files("f")
    whole, outcomes = file.path.read_bytes(), []
    offsets = [*range(0, len(whole) - 1500, 97), *range(len(whole) - 1500, len(whole))]
    damaged = [flipped(whole, at, at % 8) for at in offsets]
    for data in (*damaged, whole[:-1], whole[:5000], b""):
        file.path.write_bytes(data)
        family.catalog = Catalog(family.database, family.resources)
        outcomes.append(family.search(ids))
    assert all(outcome in (None, expected) for outcome in outcomes)
    assert outcomes[:90] == [None] * 90  # those in the rows themselves


@pytest.mark.parametrize("in_memory", [True, False])
def test_nonsense_under_a_right_checksum_never_crashes_the_search(family, monkeypatch, in_memory):
    xxhash = pytest.importorskip("xxhash")
    if not in_memory:
        monkeypatch.setattr(Resources, "index_bytes", 0)
    family, rng = family(), random.Random(0)
    family.write(np.arange(0, 400, 2))
    (listed,) = family.database.files("f")
    whole, salt, regions = listed.path.read_bytes(), SstFile(listed).salt, regions_of(listed.path)
    del regions["footer"], regions["properties"]
    answered = dict.fromkeys(regions, 0)
    for region in list(regions) * 100:
        span = rng.choice(regions[region])
        size = len(span) - TRAILER_BYTES
        block = mutated_bytes(whole[span.start : span.start + size], rng).ljust(size)[:size] + b"\0"
        checksum = (xxhash.xxh64_intdigest(block) + (salt ^ span.start)) % 2**32
        forged = block + checksum.to_bytes(4, "little")
        listed.path.write_bytes(whole[: span.start] + forged + whole[span.stop :])
        family.catalog = Catalog(family.database, family.resources)
        answered[region] += family.search(np.arange(400)) is not None
    assert all(answered.values())  # so the checksums were right


def test_a_record_of_another_size_is_left_to_rocksdb(family):
    family = family()
    family.database.ingest("f", [Entries.of(Space.RECORD, np.array([1]), [b"short"])])
    assert family.search([1]) is None


def test_a_filter_with_another_hash_is_not_trusted(family, monkeypatch):
    family = family()
    family.write(np.arange(100))
    listed = family.database.files("f")[0]._replace(first_key=Space.RECORD.keys(np.array([-5]))[0])
    monkeypatch.setattr(family.database, "files", lambda _: [listed])
    assert family.search([1]) is None


def test_a_store_reads_through_it_and_leaves_no_file_open(store, monkeypatch):
    ids, table = np.arange(5000), store.table("t", 8, capacity=10)
    table.assign(ids, vectors_for(ids, 8))
    store.commit()
    monkeypatch.delattr(Database, "get")
    before = len(os.listdir("/dev/fd"))
    assert (table.lookup(ids, train=False) == vectors_for(ids, 8)).all()
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize("change", ["checksum", "listing"])
def test_files_that_it_does_not_know_are_read_by_rocksdb(path, monkeypatch, change):
    if change == "checksum":
        monkeypatch.setattr(rocks, "_CHECKSUM", rocks.rocksdict.ChecksumType.xxh3)
    else:
        monkeypatch.setattr(rocks, "_LISTED", rocks.re.compile("another format"))
    ids, asked, get = np.arange(500), [], Database.get
    monkeypatch.setattr(Database, "get", lambda *call: asked.append(1) or get(*call))
    with es.Store(path) as store:
        table = store.table("t", 8, capacity=10)
        table.assign(ids, vectors_for(ids, 8))
        store.commit()
        table.touch(ids)  # a second run, so that RocksDB has something to merge and writes a file
        store.commit()
        (family,) = store._session.engine()._disk._database._families.values()
        family.compact_range(None, None)
        assert (table.lookup(ids, train=False) == vectors_for(ids, 8)).all()
    assert asked
