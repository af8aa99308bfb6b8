"""RocksDB behind a small interface of bytes. No other module imports rocksdict.

The database runs without its log: only a checkpoint is durable. Every rocksdict object keeps the
database open while it lives, so none leaves this module.

Each file's index and filter are held whole in memory while all of them fit in half their budget,
which makes a read about a quarter cheaper. Past that the database is "paged": new files have them
in small blocks, which pass through a cache of fixed size, so memory stops following the table.
"""

import contextlib
import itertools
import os
import re
import resource
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import rocksdict

from emberstore.errors import ClosedError, CorruptionError, EmberstoreError, StorageError
from emberstore.tiers.resources import Resources

_FILE_BYTES = 64 << 20
_BLOCK_BYTES = 4096
_FILTER_BITS = 10
_INDEX_BYTES_PER_BLOCK = 22
_PAGED_OPTIONS = (
    "{cache_index_and_filter_blocks=true;index_type=kTwoLevelIndexSearch;partition_filters=true}"
)
_FILL_CACHE_EVERY = 61  # a prime, so that no part of the key range is always left out
_STALL_POLL_SECS = 0.002


@contextlib.contextmanager
def _translated(doing: str) -> Iterator[None]:
    """rocksdict raises plain Exception, with RocksDB's status as the text."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EmberstoreError | MemoryError):
            raise
        damaged = any(sign in str(error) for sign in ("Corruption", "No such file"))
        # A reader goes through links in a temporary folder, whose name would help nobody.
        cause = re.sub(r"/\S+\.sst", lambda path: os.path.realpath(path[0]), str(error))
        raise (CorruptionError if damaged else StorageError)(f"cannot {doing}: {cause}") from None


def _options(
    resources: Resources, block_cache: rocksdict.Cache, *, paged: bool
) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_format_version(6)  # the first with a checksum on the footer
    table.set_block_size(_BLOCK_BYTES)
    table.set_bloom_filter(_FILTER_BITS, False)  # an id that is new costs no read
    table.set_block_cache(block_cache)
    table.set_metadata_block_size(16 << 10)
    if paged:  # the same as _PAGED_OPTIONS
        table.set_cache_index_and_filter_blocks(True)
        table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
        table.set_partition_filters(True)

    options = rocksdict.Options(raw_mode=True)  # otherwise rocksdict pickles
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # floats do not compress
    options.set_use_direct_reads(resources.direct_io)
    options.set_use_direct_io_for_flush_and_compaction(resources.direct_io)

    # Half of the memtables' budget fills while the other half is flushed.
    options.set_write_buffer_manager(rocksdict.WriteBufferManager(resources.memtable_bytes, False))
    options.set_write_buffer_size(resources.memtable_bytes // 2)
    options.set_arena_block_size(min(1 << 18, resources.memtable_bytes // 32))
    options.set_memtable_whole_key_filtering(True)  # most reads then skip the skip list
    options.set_memtable_prefix_bloom_ratio(0.002)
    options.set_allow_concurrent_memtable_write(False)

    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    universal = rocksdict.UniversalCompactOptions()
    universal.max_size_amplification_percent = 60
    options.set_universal_compaction_options(universal)
    # A read probes one more filter for each sorted run, which costs less than merging it early.
    options.set_level_zero_file_num_compaction_trigger(12)
    options.set_target_file_size_base(_FILE_BYTES)
    options.set_max_background_jobs(resources.threads)

    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    options.set_max_open_files(512 if open_files < 0 else min(512, open_files // 2))
    options.set_max_manifest_file_size(4 << 20)  # each commit copies it
    options.set_max_log_file_size(4 << 20)
    options.set_keep_log_file_num(2)
    options.set_stats_dump_period_sec(0)
    return options


def _read_options(*, fill_cache: bool) -> Any:
    options: Any = rocksdict.ReadOptions()
    options.fill_cache(fill_cache)
    return options


def _write_options() -> Any:
    options: Any = rocksdict.WriteOptions()
    options.disable_wal = True
    options.no_slowdown = True  # a stalled write would wait with the GIL held
    options.memtable_insert_hint_per_batch = True
    return options


class Cursor:
    """Part of a family in key order, as of the moment the cursor was made."""

    def __init__(self, iterator: Any, family: object, start: bytes) -> None:
        self._iterator = iterator
        self._family = family  # the iterator points into it, even once the table is dropped
        self._start: bytes | None = start

    def read(self, limit: int) -> list[bytes]:
        """The next values; none at the end."""
        _family, iterator = self._family, self._iterator
        if iterator is None:
            raise ClosedError("the store was closed or rolled back during this scan")
        values = []
        with _translated("scan the table"):
            if self._start is not None:
                iterator.seek(self._start)
                self._start = None
            valid, value, advance = iterator.valid, iterator.value, iterator.next
            for _ in range(limit):
                if not valid():
                    iterator.status()  # a damaged block looks like the end until this is asked
                    break
                values.append(value())
                advance()
        return values

    def close(self) -> None:
        self._iterator = self._family = None


class _Family:
    def __init__(self, database: rocksdict.Rdict, name: str) -> None:
        self.handle = database.get_column_family_handle(name)
        # A batched read takes its options from the handle, so each kind has a handle.
        self.filling = database.get_column_family(name)
        self.passing = database.get_column_family(name)
        self.passing.set_read_options(_read_options(fill_cache=False))
        self.reads = itertools.count()


class Database:
    """A database with one column family for each table."""

    def __init__(self, path: Path, resources: Resources, *, read_only: bool = False) -> None:
        self.path = path
        self.cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._resources = resources
        self._block_cache = rocksdict.Cache(resources.index_bytes)
        self._write_options = _write_options()
        self._reshaping = threading.Lock()  # held while families or their options change
        self._written_bytes = 0  # since the indexes were last weighed
        self._open(read_only=read_only, paged=False)
        if self._indexes_outgrow_memory():
            self.close()
            self._open(read_only=read_only, paged=True)

    def _open(self, *, read_only: bool, paged: bool) -> None:
        self.paged = paged
        self._options = _options(self._resources, self._block_cache, paged=paged)
        access, path = rocksdict.AccessType, str(self.path)
        with _translated(f"open {path}"):
            exists = (self.path / "CURRENT").exists()
            names = rocksdict.Rdict.list_cf(path, self._options) if exists else []
            self._database = rocksdict.Rdict(
                path,
                self._options,
                dict.fromkeys(names, self._options),  # or the options on disk win
                access.read_only(False) if read_only else access.read_write(),
            )
            self._families = {
                name: _Family(self._database, name) for name in names if name != "default"
            }

    @property
    def families(self) -> list[str]:
        return list(self._families)

    def create_family(self, name: str) -> None:
        with self._reshaping, _translated("create a table"):
            self._database.create_column_family(name, self._options)
            self._families[name] = _Family(self._database, name)

    def drop_family(self, name: str) -> None:
        with self._reshaping, _translated("drop a table"):
            self._database.drop_column_family(name)
            del self._families[name]

    def get(self, name: str, keys: list[bytes]) -> list[bytes | None]:
        """One batched read, without the GIL."""
        family = self._families[name]
        # Caching a data block is wasted work, since its row goes to the hot tier. But the same
        # switch admits index and filter blocks, so once the cache is warm a few reads keep it on.
        fill = self.paged and (
            next(family.reads) % _FILL_CACHE_EVERY == 0
            or self._block_cache.get_usage() < self._resources.index_bytes // 4
        )
        handle: Any = family.filling if fill else family.passing
        with _translated("read rows"):
            values: list[bytes | None] = handle.get(keys)
        return values

    def write(self, name: str, keys: Sequence[bytes], values: Sequence[bytes] | None) -> None:
        """Put the values, or with None delete the keys. Waits while compaction is behind."""

        with _translated("write rows"):
            while True:
                batch = rocksdict.WriteBatch(raw_mode=True)
                batch.set_default_column_family(self._families[name].handle)
                deque(
                    map(batch.delete, keys) if values is None else map(batch.put, keys, values), 0
                )
                self._written_bytes += batch.size_in_bytes()
                try:
                    self._database.write(batch, self._write_options)
                    break
                except Exception as error:
                    if "Write stall" not in str(error):
                        raise
                time.sleep(_STALL_POLL_SECS)
        if self._written_bytes > self._resources.memtable_bytes // 2:
            self._balance_memory()

    def cursor(self, name: str, start: bytes, stop: bytes) -> Cursor:
        options = _read_options(fill_cache=False)
        options.set_iterate_upper_bound(stop)
        options.set_readahead_size(1 << 18)
        with _translated("scan the table"):
            family = self._families[name]
            cursor = Cursor(family.passing.iter(options), family, start)
        self.cursors.add(cursor)
        return cursor

    def ingest(self, name: str, chunks: Iterable[tuple[list[bytes], list[bytes]]]) -> None:
        """Load keys and values that ascend across all chunks, bypassing the memtable."""
        chunks, path = iter(chunks), self.path / f"{name}.load"
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(True)
        try:
            while self._write_file(path, chunks):
                with _translated("load rows"):
                    self._families[name].passing.ingest_external_file([str(path)], options)
                self._balance_memory()
        finally:
            path.unlink(missing_ok=True)

    def _write_file(self, path: Path, chunks: Iterator[tuple[list[bytes], list[bytes]]]) -> bool:
        writer = None
        for keys, values in chunks:
            with _translated("load rows"):
                if writer is None:
                    writer = rocksdict.SstFileWriter(self._options)
                    writer.open(str(path))
                deque(map(writer.__setitem__, keys, values), 0)
                if writer.file_size() >= _FILE_BYTES:
                    break
        if writer is not None:
            with _translated("load rows"):
                writer.finish()
        return writer is not None

    def _indexes_outgrow_memory(self) -> bool:
        with _translated("list the database's files"):
            files = self._database.live_files()
        blocks = sum(file["size"] for file in files) // _BLOCK_BYTES
        keys = sum(file["num_entries"] for file in files)
        size_bytes = blocks * _INDEX_BYTES_PER_BLOCK + keys * _FILTER_BITS // 8
        # Half, because a compaction holds those of its inputs and its outputs at once.
        return bool(size_bytes > self._resources.index_bytes // 2)

    def _balance_memory(self) -> None:
        self._written_bytes = 0
        with self._reshaping, _translated("tune the database"):
            families = [family.passing for family in self._families.values()]
            if not self.paged and self._indexes_outgrow_memory():
                self.paged = True
                self._options = _options(self._resources, self._block_cache, paged=True)
                for family in families:
                    family.set_options({"block_based_table_factory": _PAGED_OPTIONS})
            if self.paged:  # the cache gets what the files from before no longer hold
                whole = "rocksdb.estimate-table-readers-mem"
                held = sum(family.property_int_value(whole) or 0 for family in families)
                budget = self._resources.index_bytes
                self._block_cache.set_capacity(max(budget - held, budget // 2))

    def running_jobs(self) -> int:
        """The flushes and compactions that are on a thread now."""
        with _translated("count RocksDB's work"):
            names = ("rocksdb.num-running-flushes", "rocksdb.num-running-compactions")
            return sum(self._database.property_int_value(name) or 0 for name in names)

    def file_bytes(self, name: str) -> int:
        with _translated("measure a table"):
            family = self._families[name].passing
            return family.property_int_value("rocksdb.live-sst-files-size") or 0

    def checkpoint(self, path: Path) -> None:
        """Flush every family, then make a folder of links to the database's files."""
        with _translated("commit"):
            rocksdict.Checkpoint(self._database).create_checkpoint(str(path))

    def close(self) -> None:
        for cursor in list(self.cursors):
            cursor.close()
        # What has not reached a checkpoint is about to be thrown away, so errors do not matter.
        with contextlib.suppress(Exception):
            self._database.cancel_all_background(True)
        self._families.clear()
        with contextlib.suppress(Exception):
            self._database.close()
