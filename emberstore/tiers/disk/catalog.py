"""Which files each table has, and whose filters and indexes get the memory there is.

A list of files stays right until more are loaded: merging changes no record. It removes files,
though, and a search that finds one gone makes a new list. Any other failure is left to RocksDB.
"""

import functools
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emberstore._base import aio
from emberstore._base.record import Chunk, Ints
from emberstore.errors import CorruptionError
from emberstore.format.streams import chunk_records
from emberstore.tiers.disk.keys import Space
from emberstore.tiers.disk.rocks import Cursor, Database
from emberstore.tiers.disk.sst import scan, search
from emberstore.tiers.disk.sst.file import LiveFile, SstFile, Unreadable
from emberstore.tiers.disk.sst.format import BLOCK_BYTES
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.runtime import Resources

_ALIGNMENTS = (512, 4096)
_UNKNOWN_LAYOUT = "a file's layout is not known"
_UNKNOWN_LISTING = "RocksDB lists its files in a form that is not known"


class _View(NamedTuple):
    """A table's files at one moment. A search uses it without a lock."""

    version: int  # the family's, when this was made
    paths: frozenset[Path]
    files: Any = None  # what the kernel takes, or None if a file could not be opened
    held: Any = None  # what the addresses in `files` point into
    unreadable: str | None = None  # why the files cannot be searched, if a new list would not help


class Catalog:
    def __init__(self, database: Database, resources: Resources) -> None:
        self.fallbacks = 0  # reads that were left to RocksDB
        self._database, self._resources = database, resources
        self._files: dict[str, list[SstFile]] = {}  # newest first
        self._views: dict[str, _View] = {}
        self._alignment: int | None = None  # for direct I/O
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(
                (file.filters.data.nbytes if file.filters else 0)
                + (0 if file.index is None else file.index.nbytes)
                for files in self._files.values()
                for file in files
            )

    def read(self, family: str, ascending: Ints, found: Found) -> bool:
        """Deliver the records of these ids, or else deliver none and return False."""
        view, before = self._views.get(family), found.counts.copy()
        if view is None or view.version != self._database.versions.get(family, 0):
            view = self._renew(family, view)
        while view.files is None or not self._search(view.files, ascending, found):
            found.counts[:] = before
            if view.unreadable or view.paths <= _paths(self._database.files(family)):
                self._note_fallback(view.unreadable or "a file could not be read, or is damaged")
                return False
            view = self._renew(family, view)
        return True

    def scan(self, cursor: Cursor, space: Space, dtype: np.dtype[np.void]) -> Iterator[Chunk]:
        """A cursor's records, from its files. What they do not give is left in the cursor."""
        room = functools.partial(Found.with_room, chunk_records(dtype), dtype)
        try:
            if cursor.files is None:
                raise Unreadable(_UNKNOWN_LISTING)
            for found in scan.scan(cursor.files, space, self._open, room):
                chunk = found.records(dtype)
                cursor.require_open()
                cursor.start_after(space.keys(chunk.ids.max(keepdims=True))[0])
                yield chunk
            cursor.finish()
        except (Unreadable, OSError) as error:
            cursor.require_open()  # a close removes the files
            self._note_fallback(str(error) or _UNKNOWN_LAYOUT)

    def forget(self, family: str) -> None:
        with self._lock:
            self._files.pop(family, None)
            self._views.pop(family, None)

    def _search(self, files: Any, ids: Ints, found: Found) -> bool:
        # Whoever wrote it, a block ends at the latest with the record that fills it.
        space = search.Workspace.for_ids(
            len(ids), 2 * BLOCK_BYTES + found.rows.strides[0], self._alignment
        )
        return search.search(files, ids, space, found)

    def _note_fallback(self, cause: str) -> None:
        with self._lock:
            count = self.fallbacks = self.fallbacks + 1
        if count.bit_count() == 1:  # a job of months must not fill its log with these
            logging.getLogger("emberstore").warning(
                "%s: %d read(s) so far went through RocksDB, which is slower, because %s",
                *(self._database.path, count, cause),
            )

    def _renew(self, family: str, outdated: _View | None) -> _View:
        with self._lock:
            view, version = self._views.get(family), self._database.versions.get(family, 0)
            if view is not None and view is not outdated and view.version == version:
                return view  # another thread has just renewed it
            listing = self._database.files(family)
            view = _View(version, _paths(listing))
            try:
                files = self._open_all(family, listing)
            except Unreadable as error:
                view = view._replace(unreadable=str(error) or _UNKNOWN_LAYOUT)
            except OSError:  # most likely a merge has just removed a file
                self._views.pop(family, None)
                return view
            else:
                held = [(file, file.filters, file.index) for file in files]
                view = view._replace(
                    files=np.array([*map(_describe, files)], search.FILE), held=held
                )
            self._views[family] = view
            return view

    def _open_all(self, family: str, listing: list[LiveFile] | None) -> list[SstFile]:
        known = {file.listed.path: file for file in self._files.pop(family, [])}
        self._files[family] = files = []
        if listing is None:
            raise Unreadable(_UNKNOWN_LISTING)
        for listed in listing:
            if listed.first_key[0] == Space.RECORD:
                file = known.get(listed.path) or self._open(listed)
                file.listed = listed  # it may have moved to another level
                files.append(file)
        known.clear()
        if files and self._resources.direct_io and self._alignment is None:
            self._alignment = _direct_alignment(files[0].listed.path)
        filtered, indexed = self._share_memory()
        for file in files:
            if file in indexed and file.index is None:
                file.load_index()
            if file in filtered and file.filters is None:
                file.load_filters()
        return files

    def _open(self, listed: LiveFile) -> SstFile:
        file = SstFile(listed, direct_io=self._resources.direct_io)
        try:
            self._database.checksums.check(listed.path)
        except CorruptionError as error:  # RocksDB has the right file open, or will refuse this one
            raise Unreadable(str(error)) from None
        return file

    def _share_memory(self) -> tuple[set[SstFile], set[SstFile]]:
        """The files that may hold their filters, and their indexes. The others let go of them.

        A filter spares the reads of ids that are in an older run, so the oldest needs its own
        least: only new ids gain by it. Of each kind, small runs come first.
        """
        wishes = []
        for files in self._files.values():
            runs: dict[int, int] = {}
            for file in files:
                runs[file.listed.run] = runs.get(file.listed.run, 0) + file.listed.size_bytes
            for file in files:
                run_bytes, oldest = runs[file.listed.run], file.listed.run == files[-1].listed.run
                wishes.append((2 if oldest else 0, run_bytes, file.filter_bytes, file))
                wishes.append((1, run_bytes, file.index_bytes, file))
        filtered: set[SstFile] = set()
        indexed: set[SstFile] = set()
        left = self._resources.index_bytes
        for rank, _, size_bytes, file in sorted(wishes, key=lambda wish: wish[:2]):
            if size_bytes <= left:
                left -= size_bytes
                (indexed if rank == 1 else filtered).add(file)
        for family, files in self._files.items():
            for file in files:
                holds = bool(file.filters), file.index is not None
                if holds != (file in filtered, file in indexed):
                    self._views.pop(family, None)
                    file.filters = file.filters if file in filtered else None
                    file.index = file.index if file in indexed else None
        return filtered, indexed


def _paths(listing: list[LiveFile] | None) -> frozenset[Path]:
    return frozenset(file.path for file in listing or ())


def _describe(file: SstFile) -> tuple[int, ...]:
    first, last = file.listed.first_key, file.listed.last_key
    index = file.index_blocks if file.index is None else file.index
    entries = file.filters.entries if file.filters else file.filter_blocks
    filters = (
        entries.ctypes.data,
        len(entries),
        file.filters.data.ctypes.data if file.filters else 0,
    )
    return (
        int.from_bytes(first[1:]),
        int.from_bytes(last[1:]) if last[0] == Space.RECORD else 2**64 - 1,
        *(file.c_path.ctypes.data, file.salt, *filters),
        *(index.ctypes.data, len(index), file.index is None),
    )


def _direct_alignment(path: Path) -> int:
    if not hasattr(os, "O_DIRECT"):
        raise Unreadable("this system has no O_DIRECT")
    if stated := aio.stated_alignment(path):
        return stated
    # A filesystem with no device number of its own, such as btrfs, may pass the trial below only
    # because it sends a read that is not aligned through the page cache.
    if os.major(path.stat().st_dev) == 0:
        return _ALIGNMENTS[-1]
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        memory = np.empty(2 * _ALIGNMENTS[-1], np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENTS[-1] :]
        os.preadv(descriptor, [aligned[: _ALIGNMENTS[0]].data], _ALIGNMENTS[0])
    except OSError:
        return _ALIGNMENTS[-1]
    finally:
        os.close(descriptor)
    return _ALIGNMENTS[0]
