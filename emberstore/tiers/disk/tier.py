"""The records that are not cached, and the words behind ids.

A write waits in a buffer, and then becomes part of a sorted file. A read tries the buffers, and
then searches the files, so it sees every earlier write wherever that is by now. Each table is a
column family, and from its first learned word on has a second one for those. Each checkpoint is a
database that RocksDB opens.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from emberstore._base.files import storage_errors
from emberstore._base.record import HEADER, Chunk, Ints, Records, as_matrix
from emberstore.cache.index import Words
from emberstore.errors import ClosedError, CorruptionError, EmberstoreError
from emberstore.format.layout import values_of
from emberstore.format.manifest import TableState
from emberstore.format.streams import ID, Progress
from emberstore.format.words import NO_WORDS, WordBatch
from emberstore.tiers.disk import difference, opening, reading, word_values
from emberstore.tiers.disk.catalog import Catalog
from emberstore.tiers.disk.checkpoint import Checkpoint
from emberstore.tiers.disk.difference import Difference
from emberstore.tiers.disk.families import LEARNED, Family, Version
from emberstore.tiers.disk.keys import CHANGES, DELETIONS, Entries, Space, as_bytes
from emberstore.tiers.disk.live_files import MAX_FILE_BYTES, Files, bytes_of, file_errors, runs_of
from emberstore.tiers.disk.merger import Merger
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.disk.write_buffer import DELETED, WriteBuffers
from emberstore.tiers.runtime import Runtime

Item = TypeVar("Item")

_WORDS_PER_READ = 2048


class DiskTier:
    """What all of a store's tables share on disk, in a folder that nobody else uses."""

    def __init__(
        self, path: Path, runtime: Runtime, *, read_only: bool, checked: Checkpoint | None = None
    ) -> None:
        """It starts from a `checked` checkpoint, or else from what the folder holds."""
        self.path, self._runtime, direct_io = path, runtime, runtime.resources.direct_io
        if direct_io and not read_only:
            _require_direct_io(path)
        self._families = opening.open_families(
            path, checked, direct_io=direct_io, read_only=read_only
        )
        self._catalog = Catalog(runtime.resources)
        self._families.on_change = self._catalog.follow
        self._merger = Merger(self._families, runtime)
        self._buffers = WriteBuffers(self._families, self._merger, runtime)

    @property
    def families(self) -> list[str]:
        """One name for each table."""
        return [name for name in self._families.by_name if not name.endswith(LEARNED)]

    def create(self, family: str) -> None:
        self._families.by_name[family] = Family(family)

    def drop(self, family: str) -> None:
        for name in (family + LEARNED, family):
            if dropped := self._families.by_name.get(name):
                self._buffers.discard(dropped)
                self._families.drop(dropped)

    def catch_up(self) -> None:
        """Write the buffers, and wait for the merging that a commit must not leave behind."""
        self._buffers.drain()
        self._merger.before_commit()

    def freeze(self) -> Callable[[Path], Checkpoint]:
        """Gives a function, for one call, that makes every write so far durable in a new folder."""
        versions = {family.name: self._buffers.version(family) for family in self._families.all()}

        def write(folder: Path) -> Checkpoint:
            files = {name: self._buffers.files_of(versions.pop(name)) for name in list(versions)}
            with file_errors("commit"):
                return Checkpoint.write(folder, files)

        return write

    def close(self) -> None:
        """Abandon what no checkpoint holds. The runtime must be closed first."""
        self._merger.stop()
        self._buffers.stop()


class DiskTable:
    """One table in the disk tier. Only `read_here` and `compact` need no lock of the table's."""

    def __init__(self, tier: DiskTier, state: TableState) -> None:
        self._tier, self._buffers, self._runtime = tier, tier._buffers, tier._runtime
        self._family, self._dtype = (
            tier._families.by_name[state.family],
            state.settings.layout.record,
        )
        self._family.state = state
        self._learned = tier._families.by_name.get(state.family + LEARNED)
        if self._learned:
            self._learned.state = state
        elif state.learned:
            raise CorruptionError(f"there is no data for the learned words of table {state.name!r}")

    @property
    def size_bytes(self) -> int:
        return sum(bytes_of(family.files) for family in self._families)

    def read(self, ids: Ints) -> Chunk:
        """The records of these distinct ids, in any order. Several threads share the work."""
        return Chunk.joined(self._runtime.read_in_parts(self.read_here, np.sort(ids)))

    def read_here(self, ascending: Ints) -> Chunk:
        """As `read`, on this thread alone."""
        found = Found.with_room(len(ascending), self._dtype)
        if len(ids := self._buffers.read(self._family, ascending, found)):
            try:
                self._tier._catalog.read(self._family, ids, found)
            except Exception:  # a `with` around the read would slow down small calls
                with _reading(self._runtime):
                    raise
        return found.records(self._dtype)

    def difference(self, former: "DiskTable", most_bytes: int) -> Difference:
        """The ids whose records may differ from those of a reader's former commit.

        It reads at most so many bytes of files to list them, and beyond that gives ranges.
        """
        return difference.between(former._family.files, self._family.files, most_bytes)

    def load_indexes(self, former: "DiskTable | None" = None) -> None:
        """Get ready for reads; with a reader's `former` commit, only if that one was read."""
        if former is None or former._tier._catalog.has_read(former._family):
            difference.share_indexes(former._family.files if former else (), self._family.files)
            self._tier._catalog.load(self._family)

    def read_all(self, chains: Iterable[int]) -> tuple[Chunk, dict[int, Ints]]:
        """Every record, and for each of some chains the ids noted as changed.

        It is for checks: it holds them all at once and, unlike a scan, leaves the buffers alone.
        """
        noted = {chain: self._read_all(self._family, CHANGES[chain], ID).ids for chain in chains}
        return self._read_all(self._family, Space.RECORD, self._dtype), noted

    def write(self, ids: Ints, records: Records, positions: Ints) -> None:
        """Buffer copies of the rows or counters at `positions`, which have these distinct ids."""
        self._buffers.put(self._family, Space.RECORD, ids, as_matrix(records, "int64"), positions)

    def delete(self, ids: Ints) -> None:
        self._put(Space.RECORD, ids, DELETED)

    def load(self, chunks: Iterable[Chunk]) -> None:
        """Fill an empty table, without the buffers, from chunks that follow each other by id."""
        self._add_run(map(_encode_records, chunks), file_bytes=MAX_FILE_BYTES)

    def note_changes(self, chain: int, ids: Ints) -> None:
        """Note for a chain's next delta that the records of distinct ids are about to change."""
        self._put(CHANGES[chain], ids, ids.reshape(-1, 1))

    def note_deletions(self, chain: int, ids: Ints) -> None:
        self._put(DELETIONS[chain], ids, ids.reshape(-1, 1))

    def freeze(self) -> "DiskView":
        """The table as of this call, which returns at once."""
        view = DiskView(self._tier, self._family, self._dtype)
        if self._learned is not None:
            view._learned = DiskView(self._tier, self._learned, HEADER)
        return view

    def scan(self) -> Iterator[Chunk]:
        return DiskView(self._tier, self._family, self._dtype).scan()

    def words(self) -> Iterator[pa.RecordBatch]:
        """As a view's. Imported words never wait in the buffers, so this leaves those alone."""
        return _checked(self._runtime, reading.words(self._family.files))

    def load_words(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Give words to a table that has none, from batches in the order of the ids."""
        self._add_run(map(_encode_words, batches))

    def put_words(self, batch: pa.RecordBatch, among: Ints | None = None) -> int:
        """Set the words of distinct ids. Returns how many had none.

        It spares reads to say `among` which ids any that have one must be.
        """
        entries = _encode_words(batch.sort_by("id"))
        doubtful = entries.ids if among is None else entries.ids[np.isin(entries.ids, among)]
        known = self.read_words(doubtful).size
        self._tier._merger.admit(self._family, int(entries.sizes.sum()))
        self._add_run([entries])
        self._tier._merger.wake()
        return len(entries.ids) - known

    def read_words(self, ids: Ints) -> WordBatch:
        """The imported words of these distinct ids, in any order."""
        files, ids, catalog = self._family.files, np.sort(ids), self._tier._catalog
        with _reading(self._runtime):
            # Release 0.1.0 wrote files with several spaces, which can be searched only for records.
            if not len(ids) or any(f.space is None and f.covers(Space.WORD) for f in files):
                return reading.words_by_scan(files, ids)
            search = functools.partial(catalog.read_from, files, ids, space=Space.WORD)
            return reading.searched(files, word_values.decode_imported, len(ids), search)

    def read_learned(self, ids: Ints) -> WordBatch:
        """The learned words of these distinct ids, in any order. Several threads share the work."""
        if not ((family := self._learned) and len(ids)):
            return NO_WORDS

        def read_part(part: Ints) -> WordBatch:
            def search(found: Found) -> None:
                if len(rest := self._buffers.read(family, part, found)):
                    self._tier._catalog.read(family, rest, found)

            with _reading(self._runtime):
                return reading.searched(family.files, word_values.decode_learned, len(part), search)

        return WordBatch.joined(self._runtime.read_in_parts(read_part, np.sort(ids)))

    def read_all_learned(self, chains: Iterable[int]) -> tuple[WordBatch, dict[int, Ints]]:
        """As `read_all`, for learned words."""
        if not (family := self._learned):
            return NO_WORDS, dict.fromkeys(chains, NO_WORDS.ids)
        buffered = self._buffers.ids(family, Space.RECORD)
        in_files = _checked(self._runtime, reading.learned(family.files))
        ids = np.unique(np.concatenate([buffered, *(batch.ids for batch in in_files)]))
        noted = {chain: self._read_all(family, CHANGES[chain], ID).ids for chain in chains}
        return self.read_learned(ids), noted

    def write_learned(self, batch: WordBatch) -> None:
        """Buffer the words of distinct ids."""
        for ids, values in word_values.learned_by_size(batch):
            self._put(Space.RECORD, ids, values, self._made_learned())

    def delete_learned(self, ids: Ints) -> None:
        self._put(Space.RECORD, ids, DELETED, self._made_learned())

    def note_learned(self, chain: int, ids: Ints) -> None:
        """Note for a chain's next delta that the words of distinct ids come, change or go."""
        self._put(CHANGES[chain], ids, ids.reshape(-1, 1), self._made_learned())

    def load_learned(self, batches: Iterable[WordBatch]) -> None:
        """Replace all learned words and their notes, from batches in the order of the ids."""
        if self._learned:
            self._tier.drop(self._learned.name)
            self._learned = None
        chunks = (
            Entries.within(Space.RECORD, b.ids, *word_values.encode_learned(b)) for b in batches
        )
        if first := next(chunks, None):
            every = itertools.chain([first], chunks)
            self._tier._families.add_run(self._made_learned(), every, file_bytes=MAX_FILE_BYTES)

    def compact(self, progress: Progress) -> None:
        """Merge away every replaced and deleted record. What `progress` raises ends that."""
        families = self._families
        for family in families:
            self._buffers.drain(family)
        sizes = [bytes_of(family.files) for family in families]
        for number, family in enumerate(families):

            def report(done: int, total: int, number: int = number) -> None:
                progress(sum(sizes[:number]) + sizes[number] * done // max(1, total), sum(sizes))

            self._tier._merger.compact(family, report if len(families) > 1 else progress)

    @property
    def _families(self) -> list[Family]:
        return [family for family in (self._family, self._learned) if family]

    def _made_learned(self) -> Family:
        if not self._learned:
            self._tier.create(name := self._family.name + LEARNED)
            self._learned = self._tier._families.by_name[name]
            self._learned.state = self._family.state
        return self._learned

    def _put(self, space: Space, ids: Ints, values: Words, family: Family | None = None) -> None:
        self._buffers.put(family or self._family, space, ids, values, np.arange(len(ids)))

    def _add_run(self, chunks: Iterable[Entries], **how: int) -> None:
        self._buffers.wait_for_versions(self._family)
        self._tier._families.add_run(self._family, chunks, **how)

    def _read_all(self, family: Family, space: Space, dtype: np.dtype[np.void]) -> Chunk:
        # The buffers go first, since the writer thread moves records from them into files.
        buffered, known = self._buffers.read_all(family, space, dtype)
        in_files = _checked(self._runtime, reading.records(family.files, space, dtype))
        older = [chunk.where(lambda records: ~np.isin(records["id"], known)) for chunk in in_files]
        return Chunk.joined([buffered, *older])


class DiskView:
    """A table in the disk tier at one moment. It needs no lock, and outlasts the table."""

    def __init__(self, tier: DiskTier, family: Family, dtype: np.dtype[np.void]) -> None:
        self._tier, self._family, self._dtype = tier, family, dtype
        self._learned: DiskView | None = None  # of the family of learned words
        self._version = self._tier._buffers.version(self._family)
        self._fence = self._version.fence

    def read(self, ids: Ints) -> Chunk:
        """The records of these distinct ids, in any order.

        A delta's ids were written lately, so the older files are opened only if need be. The
        newest runs may have deleted an id that they do not give, so each try includes them.
        """
        runs = runs_of(tuple(file for file in self._files if file.has_records))
        parts, count = [], 1
        while True:
            parts.append(self._read_from(tuple(itertools.chain(*runs[:count])), ids))
            ids = np.setdiff1d(ids, parts[-1].ids, assume_unique=True)
            if count >= len(runs) or not len(ids):
                return Chunk.joined(parts)
            count *= 8

    def scan(self) -> Iterator[Chunk]:
        """Every record, in the order of their ids."""
        return self._stream(reading.records, Space.RECORD, self._dtype)

    def changes(self, chain: int) -> Iterator[Ints]:
        """The ids noted by `note_changes`, in order."""
        return (chunk.ids for chunk in self._stream(reading.records, CHANGES[chain], ID))

    def deletions(self, chain: int) -> Iterator[Ints]:
        """The ids noted by `note_deletions`, in order. Some may have come back since."""
        return (chunk.ids for chunk in self._stream(reading.records, DELETIONS[chain], ID))

    def words(self) -> Iterator[pa.RecordBatch]:
        """The imported words, in the order of their ids."""
        return self._stream(reading.words)

    def learned(self) -> Iterator[WordBatch]:
        """The learned words, in the order of their ids."""
        return self._learned._stream(reading.learned) if self._learned else iter(())

    def learned_changes(self, chain: int) -> Iterator[WordBatch]:
        """The words of the ids noted by `note_learned`, in order, and null for those without."""
        if not (view := self._learned):
            return
        for noted in view.changes(chain):
            for start in range(0, len(noted), _WORDS_PER_READ):
                ids, files = noted[start : start + _WORDS_PER_READ], view._files
                search = functools.partial(self._tier._catalog.read_from, files, ids)
                with _reading(self._tier._runtime):
                    found = reading.searched(files, word_values.decode_learned, len(ids), search)
                # The position -1 is that of a null, which is added at the end.
                every = WordBatch.joined([found, WordBatch.of(ids[:1])])
                changes = every.take(found.positions_of(ids) % every.size)
                changes.headers["id"] = ids
                yield changes

    def learned_between(self, start: int, stop: int) -> Iterator[Ints]:
        """As `seen_between`, for learned words."""
        return self._learned.seen_between(start, stop) if self._learned else iter(())

    def seen_between(self, start: int, stop: int) -> Iterator[Ints]:
        """The ids of the records with `start <= last_seen < stop`, and of some that once had that.

        Each array ascends, but an id may come again in a later one.
        """
        return self._stream(reading.seen_between, self._dtype, start, stop)

    def forget_notes(self, chain: int) -> None:
        """Have the table forget the ids that were noted for a chain up to this view's moment."""
        while self._fence.run is None:
            self._tier._runtime.check_running()
            self._tier._buffers.wait_for_versions(self._family)
        self._tier._families.forget_notes(self._family, chain, self._fence.run)
        if self._learned:
            self._learned.forget_notes(chain)

    def close(self) -> None:
        """Let go of the files. Streams that were asked for go on, and `forget_notes` works."""
        vars(self).pop("_version", None)
        if self._learned:
            self._learned.close()

    @property
    def _files(self) -> Files:
        return self._tier._buffers.files_of(self._version)

    def _read_from(self, files: Files, ids: Ints) -> Chunk:
        found = Found.with_room(len(ids), self._dtype)
        with _reading(self._tier._runtime):
            if len(ids):
                self._tier._catalog.read_from(files, np.sort(ids), found)
        return found.records(self._dtype)

    def _stream(self, read: Callable[..., Iterator[Item]], *arguments: object) -> Iterator[Item]:
        def later(buffers: WriteBuffers, version: Version) -> Iterator[Item]:
            items = read(buffers.files_of(version), *arguments)
            del version  # a long scan must not keep notes from being merged
            yield from items

        return _checked(self._tier._runtime, later(self._tier._buffers, self._version))


@contextlib.contextmanager
def _reading(runtime: Runtime) -> Iterator[None]:
    try:
        with file_errors("read rows"):
            yield
    except EmberstoreError:
        _require_open(runtime)  # a close removes the files
        raise


def _checked(runtime: Runtime, items: Iterator[Item]) -> Iterator[Item]:
    with _reading(runtime):
        for item in items:
            _require_open(runtime)
            yield item


def _require_open(runtime: Runtime) -> None:
    if runtime.closed:
        raise ClosedError("the store was closed or rolled back during this scan") from None


def _require_direct_io(folder: Path) -> None:
    """Refuse at the open a filesystem that would refuse the first read."""
    flags = os.O_CREAT | os.O_RDONLY | getattr(os, "O_DIRECT", 0)
    with storage_errors(f"use direct_io in {folder}"):
        os.close(os.open(folder / "trial", flags))
        os.unlink(folder / "trial")


def _encode_records(chunk: Chunk) -> Entries:
    ids, data = chunk.ids, np.concatenate([records.view(np.uint8) for records in chunk])
    sizes = np.repeat([records.itemsize for records in chunk], [*map(len, chunk)])
    order = ids.argsort() if len(chunk.counters) else slice(None)
    starts = sizes.cumsum() - sizes
    return Entries.within(Space.RECORD, ids[order], data, starts[order], sizes[order])


def _encode_words(batch: pa.RecordBatch) -> Entries:
    """A value is the id's eight bytes, then the word's."""
    ids: Ints = values_of(batch["id"])
    values = list(map(bytes.__add__, as_bytes(ids), batch["word"].to_pylist()))
    return Entries.of(Space.WORD, ids, values)
