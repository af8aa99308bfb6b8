"""The compiled search of RocksDB's files, against RocksDB's own reads and a dict."""

import logging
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
from tests.tiers.disk.support import Merges
from torture.damaging.forgery import mutated_bytes
from torture.damaging.harms import flipped, regions_of


class Family:
    def __init__(self, path, words=6, disk_buffer="64MiB"):
        self.resources = Resources.checked(disk_buffer=disk_buffer)
        self.database = Database(path, self.resources)
        self.database.create_family("f")
        self.catalog = Catalog(self.database, self.resources)
        self.merges = Merges(self.database, "f")
        self.dtype, self.expected = np.dtype(f"V{8 * words}"), {}
        self.rng = np.random.default_rng(words)

    def write(self, ids, kinds=("row",), other_spaces=(), **options):
        ids = np.unique(ids)
        sizes = {"row": self.dtype.itemsize, "counter": HEADER.itemsize, "deletion": 0}
        values = [
            row_id.tobytes() + self.rng.bytes(sizes[kind] - 8) if sizes[kind] else b""
            for row_id, kind in zip(ids, self.rng.choice(kinds, len(ids)), strict=True)
        ]
        notes = [Entries.of(space, ids, [b"not a record"] * len(ids)) for space in other_spaces]
        self.database.ingest("f", [Entries.of(Space.RECORD, ids, values), *notes], **options)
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
        assert self.search(ids) == expected
        assert sorted(self.database.get("f", Space.RECORD.keys(ids))) == expected


@pytest.fixture
def family(path):
    made = []
    yield lambda **options: made.append(Family(path, **options)) or made[-1]
    for each in made:
        each.database.close()


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("words", "size"), [pytest.param(5, 20_000, marks=pytest.mark.slow), (68, 3000), (1500, 300)]
)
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
            family.merges.merge_all()
            family.check(probes)  # its list of files is now out of date
    assert bool(family.catalog.held_bytes) == in_memory


def test_the_newest_of_many_runs_wins_while_rocksdb_merges_them(family):
    family, waits = family(), []

    def let_it_merge():
        waits.append(len(family.merges.files()))
        family.merges.release()

    family.merges.hold()
    for run in range(130):
        ids = family.rng.integers(0, 300, 100 if run % 7 else 3)
        family.write(ids, ("row", "deletion"), check=let_it_merge)
        family.check(np.arange(300))
    assert waits[0] == 6 + 80  # a run in each of the lower levels, and all that level 0 may have
    family.merges.wait_for_runs(3)
    assert len(family.merges.files()) <= 3
    family.check(np.arange(300))


@pytest.mark.parametrize("stage", ["_open_all", "_search"])
def test_a_search_follows_merges_that_remove_its_files_time_after_time(family, monkeypatch, stage):
    family, lost = family(), []
    family.merges.hold()
    for _ in range(3):
        family.write(family.rng.integers(0, 300, 100), ("row", "counter", "deletion"))
    proceed = getattr(family.catalog, stage)

    def merge_first(*arguments):
        if len(lost) < 5:
            lost.append([file.path for file in family.merges.files()])
            family.merges.merge_all()
            assert not any(path.exists() for path in lost[-1])
        return proceed(*arguments)

    monkeypatch.setattr(family.catalog, stage, merge_first)
    family.check(np.arange(300))
    assert (list(map(len, lost)), family.catalog.fallbacks) == ([3, 1, 1, 1, 1], 0)


def test_the_list_of_files_is_the_one_that_rocksdb_and_the_disk_have(family):
    """`Database.files` parses a text that RocksDB may change in any release."""
    family = family()
    folder, written = family.database.path, []
    assert family.database.files("f") == []
    family.merges.hold()

    def write(first, last, spaces=()):
        before = set(folder.glob("*.sst"))
        family.write([first, last], ("row", "deletion"), spaces)
        (path,) = set(folder.glob("*.sst")) - before
        first_key = Space.RECORD.keys(np.array([first]))[0]
        last_key = max([Space.RECORD, *spaces]).keys(np.array([last]))[0]
        written.append((path, path.stat().st_size, first_key, last_key))

    def listed():
        files = family.database.files("f")
        assert {file.path for file in files} == set(folder.glob("*.sst"))
        assert all(file.size_bytes == file.path.stat().st_size for file in files)
        found = {(f.path.name, max(f.run, 0), f.first_key, f.last_key) for f in files}
        assert found == {
            (live["name"].lstrip("/"), live["level"], live["start_key"], live["end_key"])
            for live in family.database._families["f"].live_files()
        }
        return files

    # Files that do not overlap share the lowest level. One that does goes above those before it.
    for first, last in [(5, 9), (-(2**63), -5), (10, 2**63 - 1)]:
        write(first, last)
    for run in range(9):
        write(-10 - run, 10 + run, [Space.DELETION, Space.WORD][: run % 3])
    files = listed()
    assert [file.run for file in files] == [-1, -2, -3, -4, 1, 2, 3, 4, 5, 6, 6, 6]
    newest_first, by_key = written[:2:-1], [written[1], written[0], written[2]]
    assert [(f.path, f.size_bytes, f.first_key, f.last_key) for f in files] == newest_first + by_key
    family.merges.merge_all()  # now RocksDB has written the file itself
    assert [file.run for file in listed()] == [6]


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, None),
        ("checksum", "a file's layout is not known"),
        ("listing", "RocksDB lists its files in a form that is not known"),
    ],
)
def test_files_that_it_does_not_know_are_read_by_rocksdb(path, monkeypatch, caplog, change, cause):
    if change == "checksum":
        monkeypatch.setattr(rocks, "_CHECKSUM", rocks.rocksdict.ChecksumType.xxh3)
    elif change == "listing":
        monkeypatch.setattr(rocks, "_LISTED", rocks.re.compile("another format"))
    ids, asked, get = np.arange(500), [], Database.get
    monkeypatch.setattr(Database, "get", lambda *call: asked.append(1) or get(*call))
    caplog.set_level(logging.DEBUG, "emberstore")
    with es.Store(path) as store:
        table = store.table("t", 8)
        table.assign(ids, vectors_for(ids, 8))
        store.commit()
        table.touch(ids)  # a second run, so that RocksDB has something to merge and writes a file
        store.commit()
        Merges(store._session.engine()._disk._database).merge_all()
        store.table("t", capacity=10)
    with es.Store(path, threads=1) as store:  # so that a lookup is one read
        disk = store._session.engine()._disk
        for reads in range(1, 10):
            assert (store["t"].lookup(ids, train=False) == vectors_for(ids, 8)).all()
            assert disk._catalog.fallbacks == len(asked) == (reads if change else 0)
    assert caplog.record_tuples == [
        (
            "emberstore",
            logging.WARNING,
            f"{disk.path}: {count} read(s) so far went through RocksDB, which is slower, "
            f"because {cause}",
        )
        for count in ((1, 2, 4, 8) if change else ())
    ]
