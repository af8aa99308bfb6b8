"""RocksDB behind a small interface of bytes. No other module imports rocksdict.

The database runs without its log: only a checkpoint is durable. Every rocksdict object keeps the
database open while it lives, so none leaves this module.

Nor does it use its memtables: every write arrives as a sorted file. So its files hold all that it
has, which is what lets the `sst` package search them. That package depends on the table options.
"""

import contextlib
import functools
import itertools
import os
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import rocksdict

from emberstore._base.files import drop_from_page_cache, sync
from emberstore.errors import ClosedError, CorruptionError, EmberstoreError, StorageError
from emberstore.tiers.disk.keys import Entries
from emberstore.tiers.disk.rocks_guards import Checksums
from emberstore.tiers.disk.sst.file import LiveFile
from emberstore.tiers.disk.sst.format import BLOCK_BYTES, FILTER_BITS
from emberstore.tiers.disk.sst.write import SstWriter
from emberstore.tiers.runtime import Resources

_CHECKSUM = rocksdict.ChecksumType.xxhash64
_FILE_BYTES = 128 << 20
# RocksDB merges nothing until there are so many runs. A probe of one more filter costs far less
# than merging a row once more, so a table gets as many as its share of stale rows allows.
_FEWEST_TO_MERGE, _MOST_TO_MERGE = 3, 40
_MAX_RUNS = 80
_MAX_STALE_PERCENT = 60  # all runs are merged once the newer have this much of the oldest's size
# Only scans and merges need open files. A process may have several databases: a rollback and a
# refresh each open one beside another, and a writer also keeps a folder open for each table.
_MAX_OPEN_FILES = 128
_POLL_SECS = 0.005
_LISTED = re.compile(r" (\d+):(\d+)\[.*?\]\['([0-9A-F]+)' .*? \.\. '([0-9A-F]+)' .*")
_STORED_RUNS = re.compile(r'CFOptions "(\w+)".*?level0_file_num_compaction_trigger=(\d+)', re.S)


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
    resources: Resources, cache: rocksdict.Cache, runs: int, *, files_at: Path | None = None
) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_format_version(6)  # it is the first with a checksum on the footer
    table.set_checksum_type(_CHECKSUM())
    table.set_block_size(BLOCK_BYTES)
    table.set_bloom_filter(FILTER_BITS, False)  # an id that is new costs no read
    # Indexes and filters come in small blocks, so that nobody has to hold a whole one in memory.
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_metadata_block_size(BLOCK_BYTES)
    table.set_cache_index_and_filter_blocks(True)
    table.set_block_cache(cache)

    # The file OPTIONS-000001 turns off merging by age. To do that after the open would be too late,
    # and would rewrite all families' options for each. These are in raw mode, which never pickles.
    options = rocksdict.Options.load_latest(os.path.dirname(__file__))[1]["default"]
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # floats do not compress
    options.set_use_direct_reads(resources.direct_io)
    options.set_use_direct_io_for_flush_and_compaction(resources.direct_io)
    if files_at:
        options.set_db_paths([rocksdict.DBPath(str(files_at), 0)])

    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    universal = rocksdict.UniversalCompactOptions()
    universal.max_size_amplification_percent = _MAX_STALE_PERCENT
    options.set_universal_compaction_options(universal)
    options.set_level_zero_file_num_compaction_trigger(runs)
    options.set_level_zero_slowdown_writes_trigger(_MAX_RUNS)
    options.set_level_zero_stop_writes_trigger(2 * _MAX_RUNS)
    options.set_compaction_readahead_size(min(1 << 20, resources.disk_buffer_bytes // 1024))
    options.set_target_file_size_base(_FILE_BYTES)
    options.set_max_background_jobs(resources.threads)

    options.set_max_open_files(_MAX_OPEN_FILES)
    options.set_max_manifest_file_size(4 << 20)  # each commit copies it
    options.set_max_log_file_size(4 << 20)
    options.set_keep_log_file_num(2)
    options.set_stats_dump_period_sec(0)
    return options


def _stored_runs(path: Path) -> dict[str, int]:
    """At how many runs each family was last set to merge, by RocksDB's file of options."""
    files = sorted(path.glob("OPTIONS-*[0-9]"), key=lambda file: (len(file.name), file.name))
    text = files[-1].read_text(errors="replace") if files else ""
    return {name: int(runs) for name, runs in _STORED_RUNS.findall(text)}


class Cursor:
    """Part of a family in key order, as of the moment the cursor was made."""

    def __init__(
        self, iterator: Any, family: object, start: bytes, files: list[LiveFile] | None
    ) -> None:
        self.files = files  # the family's at that moment; no merge removes them while it is open
        self._iterator = iterator
        self._family = family  # the iterator points into it, even once the table is dropped
        self._start: bytes | None = start
        self._finished = False

    def read(self, limit: int) -> list[bytes]:
        """The next values; none at the end."""
        _family, iterator = self._family, self._iterator
        self.require_open()
        if self._finished:
            return []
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

    def start_after(self, key: bytes) -> None:
        self._start = key + b"\0"

    def finish(self) -> None:
        """Have nothing more to read, without walking over deletions to find that out."""
        self._finished = True

    def require_open(self) -> None:
        if self._iterator is None:
            raise ClosedError("the store was closed or rolled back during this scan")

    def close(self) -> None:
        self._iterator = self._family = None


class Database:
    """A database with one column family for each table."""

    def __init__(self, path: Path, resources: Resources, *, read_only: bool = False) -> None:
        self.path = path
        self.cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._resources = resources
        cache = rocksdict.Cache(resources.block_cache_bytes)
        # RocksDB aligns direct reads for the drive of the folder in which it finds a file. A
        # reader's folder holds only links, so RocksDB is sent to where they lead.
        link = next(path.glob("*.sst"), None) if read_only and resources.direct_io else None
        options_for = functools.cache(
            functools.partial(_options, resources, cache, files_at=link and link.readlink().parent)
        )
        self._options = options_for(_FEWEST_TO_MERGE)
        self.versions: dict[str, int] = {}  # by family; each changes whenever a file is loaded
        self._numbers = itertools.count(1)
        access = rocksdict.AccessType
        with _translated(f"open {path}"):
            self.checksums = Checksums(path)
            exists = (path / "CURRENT").exists()
            names = rocksdict.Rdict.list_cf(str(path), self._options) if exists else []
            stored = _stored_runs(path)
            self._runs_to_merge = {name: stored.get(name, _MOST_TO_MERGE) for name in names}
            self._database = rocksdict.Rdict(
                str(path),
                self._options,
                # A family that is not given options here gets those that are on disk.
                {name: options_for(runs) for name, runs in self._runs_to_merge.items()},
                access.read_only(False) if read_only else access.read_write(),
            )
            self._families: dict[str, Any] = {
                name: self._database.get_column_family(name) for name in names if name != "default"
            }

    @property
    def families(self) -> list[str]:
        return list(self._families)

    def create_family(self, name: str) -> None:
        with _translated("create a table"):
            self._families[name] = self._database.create_column_family(name, self._options)
            self._runs_to_merge[name] = _FEWEST_TO_MERGE

    def drop_family(self, name: str) -> None:
        with _translated("drop a table"):
            self._database.drop_column_family(name)
            del self._families[name], self._runs_to_merge[name]
            self.versions.pop(name, None)

    def get(self, name: str, keys: Sequence[bytes]) -> list[bytes]:
        """The values that there are for these keys, in one batched read without the GIL."""
        with _translated("read rows"):
            return list(filter(None, self._families[name].get(keys)))

    def files(self, name: str) -> list[LiveFile] | None:
        """A family's files in the order that a read tries them; None if RocksDB's list is odd."""
        with _translated("list a table's files"):
            lines = self._families[name].property_value("rocksdb.sstables").splitlines()
        files: list[LiveFile] = []
        level = -1
        for line in lines:
            if line.startswith(f"--- level {level + 1} "):
                level += 1
            elif level >= 0 and (match := _LISTED.fullmatch(line)):
                path = self.path / f"{match[1]:0>6}.sst"
                keys = map(bytes.fromhex, match.group(3, 4))
                run = level or -1 - len(files)  # in level 0 each file is a run, newest first
                files.append(LiveFile(path, int(match[2]), run, *keys))
            else:
                return None
        return files if level >= 0 else None

    def cursor(self, name: str, start: bytes, stop: bytes) -> Cursor:
        options: Any = rocksdict.ReadOptions()
        options.fill_cache(False)
        options.set_iterate_upper_bound(stop)
        options.set_readahead_size(1 << 18)
        with _translated("scan the table"):
            family, cursor = self._families[name], None
            # The iterator holds the files that were listed, unless a merge ended in between.
            while cursor is None or cursor.files != self.files(name):
                files = self.files(name)
                cursor = Cursor(family.iter(options), family, start, files)
        self.cursors.add(cursor)
        return cursor

    def ingest(
        self, name: str, chunks: Iterable[Entries], check: Callable[[], None] = lambda: None
    ) -> None:
        """Write entries whose keys ascend across all chunks.

        It waits while merging is behind, calling `check`, which may raise to end that.
        """
        filled = (chunk for chunk in chunks if len(chunk.ids))
        path = self.path / f"{next(self._numbers)}.load"
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(True)
        try:
            for first in filled:
                self._write_file(path, itertools.chain([first], filled))
                with _translated("write rows"):
                    self._tune_merging(name)
                    while self._merging_is_behind(name):
                        check()
                        time.sleep(_POLL_SECS)
                    try:
                        self._families[name].ingest_external_file([str(path)], options)
                    finally:
                        self.versions[name] = next(self._numbers)
                    self.checksums.update()
        finally:
            path.unlink(missing_ok=True)

    def _write_file(self, path: Path, chunks: Iterator[Entries]) -> None:
        """What `chunks` raises is not the disk's fault, so it passes as it is."""
        with _translated("write rows"):
            file = path.open("xb", buffering=0)  # RocksDB may have linked to an older one
        try:
            writer = SstWriter(file)
            for chunk in chunks:
                with _translated("write rows"):
                    writer.add(chunk)
                if writer.size_bytes >= _FILE_BYTES:
                    break
            with _translated("write rows"):
                writer.finish()
                sync(path)  # RocksDB would sync it next, but holds the GIL while it waits
                if self._resources.direct_io:
                    drop_from_page_cache(file)
        finally:
            with contextlib.suppress(OSError):  # it is either synced or about to be removed
                file.close()

    def _tune_merging(self, name: str) -> None:
        files = self.files(name) or []
        oldest_bytes = sum(file.size_bytes for file in files if file.run == files[-1].run)
        # A write buffer makes a file of about half of `write_bytes`.
        affordable = oldest_bytes * _MAX_STALE_PERCENT / 100 / (self._resources.write_bytes / 2)
        # Without this margin, the new runs would be merged with each other just before all are.
        runs = min(_FEWEST_TO_MERGE + int(1.15 * affordable), _MOST_TO_MERGE)
        current = self._runs_to_merge[name]
        # A change rewrites RocksDB's file of options, so it waits until the next run would tell.
        if runs != current and len({file.run for file in files}) + 1 >= min(runs, current):
            self._families[name].set_options({"level0_file_num_compaction_trigger": str(runs)})
            self._runs_to_merge[name] = runs

    def _merging_is_behind(self, name: str) -> bool:
        if self._database.property_int_value("rocksdb.background-errors"):
            with _translated("merge files"):
                self._database.flush()  # there is nothing to flush, but it raises the cause
            raise StorageError(f"RocksDB could not merge files; {self.path / 'LOG'} says why")
        runs = int(self._families[name].property_value("rocksdb.num-files-at-level0"))
        return runs >= _MAX_RUNS

    def running_jobs(self) -> int:
        """The merges that are on a thread now."""
        with _translated("count RocksDB's work"):
            return self._database.property_int_value("rocksdb.num-running-compactions") or 0

    def file_bytes(self, name: str) -> int:
        with _translated("measure a table"):
            family = self._families[name]
            return family.property_int_value("rocksdb.live-sst-files-size") or 0

    def checkpoint(self, path: Path) -> None:
        """Make a folder of links to the database's files."""
        with _translated("commit"):
            rocksdict.Checkpoint(self._database).create_checkpoint(str(path))
            for file in path.glob("*.sst"):
                self.checksums.check(file)

    def close(self) -> None:
        for cursor in list(self.cursors):
            cursor.close()
        # What has not reached a checkpoint is about to be thrown away, so errors do not matter.
        with contextlib.suppress(Exception):
            self._database.cancel_all_background(True)
        self._families.clear()
        with contextlib.suppress(Exception):
            self._database.close()
