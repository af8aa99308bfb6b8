"""Which files each table has, and whose filters and indexes get the memory there is.

A list of files stays right until more are loaded: merging changes no record. It removes files,
though, and a search that finds one gone makes a new list.
"""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.record import Ints
from emberstore.cache.found import Found
from emberstore.errors import CorruptionError
from emberstore.tiers.keys import Space
from emberstore.tiers.resources import Resources
from emberstore.tiers.rocks import Database, LiveFile
from emberstore.tiers.sst import search
from emberstore.tiers.sst.blocks import BLOCK_BYTES
from emberstore.tiers.sst.file import SstFile, Unreadable

_ALIGNMENTS = (512, 4096)


class _View(NamedTuple):
    loads: int  # the family's, when this was made
    files: Any  # for the kernel, or None if RocksDB has to do the reading
    held: list[Any]  # what the addresses in `files` point into
    hopeless: bool = False  # whether a new list would be no better


class Catalog:
    def __init__(self, database: Database, resources: Resources) -> None:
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
        if view is None or view.loads != self._database.loads(family):
            view = self._renew(family, view)
        for last_try in (False, True):
            if view.files is not None and self._search(view.files, ascending, found):
                return True
            if view.hopeless:
                break
            found.counts[:] = before
            view = view if last_try else self._renew(family, view)
        return False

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

    def _renew(self, family: str, outdated: _View | None) -> _View:
        with self._lock:
            view, loads = self._views.get(family), self._database.loads(family)
            if view is not None and view is not outdated and view.loads == loads:
                return view  # another thread has just done it
            try:
                self._list(family)
                view = self._views[family] = _view_of(self._files[family], loads)
            except Unreadable:
                view = self._views[family] = _View(loads, None, [], hopeless=True)
            except OSError:  # merged away meanwhile, most likely, so the next read tries again
                self._views.pop(family, None)
                view = _View(loads, None, [])
            return view

    def _list(self, family: str) -> None:
        known = {file.listed.path: file for file in self._files.pop(family, [])}
        self._files[family] = files = []
        if (listing := self._database.files(family)) is None:
            raise Unreadable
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

    def _open(self, listed: LiveFile) -> SstFile:
        file = SstFile(listed)
        try:
            self._database.first_seen.check(listed.path)
        except CorruptionError:  # RocksDB has the right file open, or will refuse this one
            raise Unreadable from None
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
                if (file in filtered, file in indexed) != (
                    bool(file.filters),
                    file.index is not None,
                ):
                    self._views.pop(family, None)
                    file.filters = file.filters if file in filtered else None
                    file.index = file.index if file in indexed else None
        return filtered, indexed


def _view_of(files: list[SstFile], loads: int) -> _View:
    held = [(file, file.filters, file.index) for file in files]
    return _View(loads, np.array([*map(_describe, files)], search.FILE), held)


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
        raise Unreadable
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
