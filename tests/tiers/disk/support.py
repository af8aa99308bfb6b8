import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import rocksdict

from emberstore._base.record import HEADER
from emberstore.tiers.disk import DiskTier
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.live_files import file_errors
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.runtime import Resources, Runtime


def keys_of(space, ids):
    return [space.key(row_id).to_bytes(9) for row_id in ids]


@contextlib.contextmanager
def opened_by_rocksdb(checkpoint, options=None):
    """Each family of a private copy, opened as anyone would who has only the folder."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = str(shutil.copytree(checkpoint, Path(scratch) / "db"))
        names = rocksdict.Rdict.list_cf(copy)
        database = rocksdict.Rdict(copy, options, options and dict.fromkeys(names, options))
        families = {name: database.get_column_family(name) for name in names[1:]}
        try:
            yield families
        finally:
            families.clear()
            database.close()


def released_options(checksum=rocksdict.ChecksumType.xxhash64):
    """Those with which release 0.1.0 had RocksDB lay out its files."""
    table, options = rocksdict.BlockBasedOptions(), rocksdict.Options(raw_mode=True)
    table.set_format_version(6)
    table.set_checksum_type(checksum())
    table.set_bloom_filter(12, False)
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_disable_auto_compactions(True)
    return options


def written_by_rocksdb(folder, runs, options, merged=0):
    """A database with one family. Each run maps keys to values, and an empty value deletes."""
    database = rocksdict.Rdict(str(folder), options)
    family = database.create_column_family("f", options)
    for count, run in enumerate(runs, 1):
        for key, value in run.items():
            family.put(key, value) if value else family.delete(key)
        family.flush()
        if count == merged:
            family.compact_range(None, None)
    del family
    database.close()


class Tier:
    """A disk tier with one family, and a dict beside it. It merges only when it is told to."""

    def __init__(self, path, words=6, disk_buffer="64MiB"):
        path.mkdir(exist_ok=True)
        self.runtime = Runtime(Resources.checked(disk_buffer=disk_buffer))
        self.disk = DiskTier(path, self.runtime, read_only=False)
        if not self.disk.families:
            self.disk.create("f")
        self.families, self.catalog = self.disk._families, self.disk._catalog
        self.family = self.families.by_name["f"]
        self.dtype = np.dtype([("id", "<i8"), ("rest", f"V{8 * words - 8}")])
        self.expected, self.rng = {}, np.random.default_rng(words)

    def add(self, chunks):
        self.families.add_run(self.family, chunks)

    def write(self, ids, kinds=("row",), other_spaces=()):
        ids = np.unique(ids)
        sizes = {"row": self.dtype.itemsize, "counter": HEADER.itemsize, "deletion": 0}
        values = [
            row_id.tobytes() + self.rng.bytes(sizes[kind] - 8) if sizes[kind] else b""
            for row_id, kind in zip(ids, self.rng.choice(kinds, len(ids)), strict=True)
        ]
        others = [Entries.of(space, ids, [b"not a record"] * len(ids)) for space in other_spaces]
        self.add([Entries.of(Space.RECORD, ids, values), *others])
        self.expected.update(zip(ids.tolist(), values, strict=True))

    def merge_all(self):
        self.disk._merger.compact(self.family, lambda *_: None)

    def search(self, ids):
        found = Found.with_room(len(ids), self.dtype)
        with file_errors("search"):
            self.catalog.read(self.family, np.unique(ids), found)
        return sorted(record.tobytes() for kind in found.records(self.dtype) for record in kind)

    def check(self, ids, *, with_rocksdb=True):
        ids = np.unique(ids)
        expected = sorted(filter(None, map(self.expected.get, ids.tolist())))
        assert self.search(ids) == expected
        if with_rocksdb:
            with self.in_rocksdb() as families:
                assert (
                    sorted(filter(None, families["f"].get(keys_of(Space.RECORD, ids)))) == expected
                )

    def forget_what_was_read(self):
        for file in self.family.files:
            file._sst = None
        self.catalog = type(self.catalog)(self.runtime.resources)

    @contextlib.contextmanager
    def checkpoint(self):
        with tempfile.TemporaryDirectory(dir=self.disk.path.parent) as scratch:
            yield self.disk.freeze()(Path(scratch) / "db").folder

    @contextlib.contextmanager
    def in_rocksdb(self, options=None):
        with self.checkpoint() as folder, opened_by_rocksdb(folder, options) as families:
            yield families

    def close(self):
        self.runtime.close()
        self.disk.close()


def read_so_far(measure):
    """This thread's calls to read, as "syscr", or their bytes, as "rchar"."""
    if not (counts := Path("/proc/thread-self/io")).exists():
        pytest.skip("this system does not count a thread's reads")
    return int(counts.read_text().split(f"{measure}:")[1].split()[0])


def disk_of(store):
    return store._session.engine()._disk


def family_of(table):
    return table._live().residency.disk._family


def compact(table):
    table._live().residency.disk.compact(lambda *_: None)


def catch_up(store):
    """Let the merges that are due run to their end."""
    disk_of(store)._merger.catch_up()
