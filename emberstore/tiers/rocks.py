"""RocksDB behind a small interface of bytes. No other module imports rocksdict.

The database runs without its log: only a checkpoint is durable. Every rocksdict object keeps the
database open while it lives, so none leaves this module.
"""

import contextlib
import itertools
import resource
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import rocksdict

from emberstore.errors import ClosedError, CorruptionError, EmberstoreError, StorageError
from emberstore.tiers.resources import Resources

FILE_BYTES = 64 << 20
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
        raise (CorruptionError if damaged else StorageError)(f"cannot {doing}: {error}") from None


def _options(resources: Resources, block_cache: rocksdict.Cache) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_format_version(6)  # the first with a checksum on the footer
    table.set_block_size(4096)
    table.set_bloom_filter(10, False)  # an id that is new costs no read
    # Indexes and filters are split into small blocks and live in the cache, so that their memory
    # stops at the budget however large the table grows.
    table.set_block_cache(block_cache)
    table.set_cache_index_and_filter_blocks(True)
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_metadata_block_size(16 << 10)
    table.set_pin_top_level_index_and_filter(True)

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
    options.set_target_file_size_base(FILE_BYTES)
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

    def __init__(self, iterator: Any, start: bytes) -> None:
        self._iterator = iterator
        self._start: bytes | None = start

    def read(self, limit: int) -> list[bytes]:
        """The next values; none at the end."""
        iterator = self._iterator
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
        self._iterator = None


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
        self._block_cache = rocksdict.Cache(resources.block_cache_bytes)
        self._warm_cache_bytes = resources.block_cache_bytes // 2
        self._options = _options(resources, self._block_cache)
        self._write_options = _write_options()
        self.cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        access = rocksdict.AccessType
        with _translated(f"open {path}"):
            exists = (path / "CURRENT").exists()
            names = rocksdict.Rdict.list_cf(str(path), self._options) if exists else []
            self._database = rocksdict.Rdict(
                str(path),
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
        with _translated("create a table"):
            self._database.create_column_family(name, self._options)
            self._families[name] = _Family(self._database, name)

    def drop_family(self, name: str) -> None:
        with _translated("drop a table"):
            self._database.drop_column_family(name)
            del self._families[name]

    def get(self, name: str, keys: list[bytes]) -> list[bytes | None]:
        """One batched read, without the GIL."""
        family = self._families[name]
        # Caching a data block is wasted work, since its row goes to the hot tier. But the same
        # switch admits index and filter blocks, so once the cache is warm a few reads keep it on.
        fill = (
            next(family.reads) % _FILL_CACHE_EVERY == 0
            or self._block_cache.get_usage() < self._warm_cache_bytes
        )
        handle: Any = family.filling if fill else family.passing
        with _translated("read rows"):
            values: list[bytes | None] = handle.get(keys)
        return values

    def write(self, name: str, keys: Sequence[bytes], values: Sequence[bytes] | None) -> None:
        """Put the values, or with None delete the keys. Waits while compaction is behind."""

        def fill(batch: rocksdict.WriteBatch) -> None:
            deque(map(batch.delete, keys) if values is None else map(batch.put, keys, values), 0)

        self._write(name, fill)

    def delete_range(self, name: str, start: bytes, stop: bytes) -> None:
        self._write(name, lambda batch: batch.delete_range(start, stop))

    def _write(self, name: str, fill: Any) -> None:
        with _translated("write rows"):
            while True:
                batch = rocksdict.WriteBatch(raw_mode=True)
                batch.set_default_column_family(self._families[name].handle)
                fill(batch)
                try:
                    return self._database.write(batch, self._write_options)
                except Exception as error:
                    if "Write stall" not in str(error):
                        raise
                time.sleep(_STALL_POLL_SECS)

    def cursor(self, name: str, start: bytes, stop: bytes) -> Cursor:
        options = _read_options(fill_cache=False)
        options.set_iterate_upper_bound(stop)
        options.set_readahead_size(1 << 18)
        with _translated("scan the table"):
            cursor = Cursor(self._families[name].passing.iter(options), start)
        self.cursors.add(cursor)
        return cursor

    def ingest(self, name: str, chunks: Iterable[tuple[list[bytes], list[bytes]]]) -> None:
        """Load keys and values that ascend across all chunks, bypassing the memtable."""
        paths: list[Path] = []
        writer = None
        try:
            for keys, values in chunks:
                with _translated("load rows"):
                    if writer is None:
                        paths.append(self.path / f"{name}-{len(paths)}.load")
                        writer = rocksdict.SstFileWriter(self._options)
                        writer.open(str(paths[-1]))
                    deque(map(writer.__setitem__, keys, values), 0)
                    if writer.file_size() >= FILE_BYTES:
                        writer.finish()
                        writer = None
            with _translated("load rows"):
                if writer is not None:
                    writer.finish()
                if paths:
                    options = rocksdict.IngestExternalFileOptions()
                    options.set_move_files(True)
                    self._families[name].passing.ingest_external_file(
                        list(map(str, paths)), options
                    )
        finally:
            for path in paths:
                path.unlink(missing_ok=True)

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
