"""Point reads: whose filters and indexes get the memory there is, and the search of the files."""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emberstore._base import aio
from emberstore._base.jit import brief_kernel
from emberstore._base.record import Ints
from emberstore.format.words import MAX_WORD_BYTES
from emberstore.tiers.disk.families import Family
from emberstore.tiers.disk.keys import Space, rank_of
from emberstore.tiers.disk.live_files import (
    Files,
    LiveFile,
    bottom_of,
    bytes_of,
    clusters_of,
    leaving_errors_to_reads,
    runs_of,
)
from emberstore.tiers.disk.sst import search
from emberstore.tiers.disk.sst.file import Filters, IndexEntries, SstFile, Unreadable
from emberstore.tiers.disk.sst.format import BLOCK_BYTES
from emberstore.tiers.disk.sst.search import Found
from emberstore.tiers.runtime import Resources

_ALIGNMENTS = (512, 4096)
_NEWER_FILTERS, _INDEXES, _BOTTOM_FILTERS = range(3)  # who gets memory first


class _Listing(NamedTuple):
    """Some files as the kernel takes them. A search uses it without a lock."""

    files: Files
    described: Any  # those of them that have records
    held: list[tuple[LiveFile, object, object]]  # each of those, and what its addresses point into
    has_words: bool  # whether any of those may have words too
    space: Space


class _Wish(NamedTuple):
    priority: int
    run_bytes: float  # how large a run of such files over the whole table would be
    size_bytes: int
    file: SstFile

    @property
    def is_held(self) -> bool:
        return (self.file.index if self.priority == _INDEXES else self.file.filters) is not None

    def grant(self) -> None:
        if not self.is_held:
            (self.file.load_index if self.priority == _INDEXES else self.file.load_filters)()

    def withdraw(self) -> None:
        if self.priority == _INDEXES:
            self.file.index = None
        else:
            self.file.filters = None


class Catalog:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._listings: dict[Family, _Listing] = {}
        self._wishes: dict[Family, list[_Wish]] = {}  # of each family that has been read from
        self._wished_bytes: dict[Family, int] = {}
        self._alignment: int | None = None  # for direct I/O
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(
                (file.filters.data.nbytes if file.filters else 0)
                + (0 if file.index is None else file.index.nbytes)
                for file in {wish.file for wishes in self._wishes.values() for wish in wishes}
            )

    def read(self, family: Family, ascending: Ints, found: Found) -> None:
        """Deliver the records that a family's files have for these ids."""
        listing = self._listings.get(family)
        if listing is None or listing.files is not family.files:
            listing = self._renew(family)
        self._search(listing, ascending, found)

    def read_from(
        self, files: Files, ascending: Ints, found: Found, space: Space = Space.RECORD
    ) -> None:
        """As `read`, from files that get no memory on that account.

        For imported words it passes over the files that have other spaces too.
        """
        with self._lock:
            listing = self._list(files, space)
        self._search(listing, ascending, found)

    def has_read(self, family: Family) -> bool:
        return family in self._wishes

    def load(self, family: Family) -> None:
        """Spare a family's first read the loading of its filters and indexes."""
        with leaving_errors_to_reads():
            self._renew(family)

    def follow(self, family: Family) -> None:
        """Let go of the files that a family has lost, and spare its next read the loading."""
        with self._lock:
            listing, files = self._listings.get(family), family.files
            if listing and listing.held and _searched_alike(listing, files):  # only notes changed
                self._listings[family] = listing._replace(files=files)
                return
            was_read = self._wishes.pop(family, None) is not None
            self._listings.pop(family, None)
            self._wished_bytes.pop(family, None)
        if was_read and family.files:
            self.load(family)

    def _search(self, listing: _Listing, ids: Ints, found: Found) -> None:
        # Whoever wrote it, a block ends at the latest with the record that fills it.
        block_bytes, before = 2 * BLOCK_BYTES + found.rows.strides[0], found.counts.copy()
        block_bytes += MAX_WORD_BYTES if found.takes_values else 0
        # RocksDB may fill a file's last block of records with the first word.
        spare_bytes = MAX_WORD_BYTES if listing.has_words else 0
        for _ in range(2):  # the kernel does not say why it failed, and the cause may have passed
            space = search.Workspace.for_ids(
                len(ids), block_bytes, self._alignment, spare_bytes, listing.space
            )
            if (failed := search.search(listing.described, ids, space, found)) < 0:
                return
            file, found.counts[:] = listing.held[failed][0], before
            file.check_footer()
            file.sst.check_all_blocks()
        raise Unreadable(file.path, "it holds a record of the wrong size, or a block out of place")

    def _renew(self, family: Family) -> _Listing:
        with self._lock:
            listing, files = self._listings.get(family), family.files
            if listing is None or listing.files is not files:
                wishes = self._wishes[family] = _wishes_of(files)
                self._wished_bytes[family] = sum(wish.size_bytes for wish in wishes)
                if sum(self._wished_bytes.values()) > self._resources.index_bytes:
                    granted = self._share_memory()
                    wishes = [wish for wish in wishes if wish in granted]
                for wish in wishes:
                    wish.grant()
                listing = self._listings[family] = self._list(files)
            return listing

    def _list(self, files: Files, space: Space = Space.RECORD) -> _Listing:
        if space == Space.RECORD:
            searched = [file for file in files if file.has_records]
        else:
            searched = [file for file in files if file.space == space]
        if searched and self._resources.direct_io and self._alignment is None:
            self._alignment = _direct_alignment(searched[0].path)
        held = [(file, file.sst.filters, file.sst.index) for file in searched]
        described = np.array([_describe(*each) for each in held], search.FILE)
        has_words = any(file.space is None for file in searched)
        return _Listing(files, described, [*held], has_words, space)

    def _share_memory(self) -> set[_Wish]:
        """The wishes that fit. The files of the others let go of what they hold."""
        granted, left = set(), self._resources.index_bytes
        every = [(wish, family) for family, wishes in self._wishes.items() for wish in wishes]
        for wish, family in sorted(every, key=lambda each: each[0][:2]):
            fits = wish.size_bytes <= left
            if fits:
                granted.add(wish)
                left -= wish.size_bytes
            if fits != wish.is_held:
                self._listings.pop(family, None)
                if not fits:
                    wish.withdraw()
        return granted


def _searched_alike(listing: _Listing, files: Files) -> bool:
    return [held[0] for held in listing.held] == [file for file in files if file.has_records]


def _wishes_of(files: Files) -> list[_Wish]:
    """A filter spares the reads of ids that are in an older run, so the oldest needs its own
    least: only new ids gain by it. Of each kind, small runs come first."""
    records = [file for file in files if file.has_records]
    wishes, table_bytes = [], bytes_of(records)
    for cluster in clusters_of(records):
        bottom, scale = {*bottom_of(cluster)}, table_bytes / bytes_of(cluster)
        for run in runs_of(cluster):
            run_bytes = scale * bytes_of(run)
            for file in run:
                priority, sst = _BOTTOM_FILTERS if file in bottom else _NEWER_FILTERS, file.sst
                wishes.append(_Wish(priority, run_bytes, sst.filter_bytes, sst))
                wishes.append(_Wish(_INDEXES, run_bytes, sst.index_bytes, sst))
    return wishes


def _describe(file: LiveFile, filters: Filters | None, index: IndexEntries | None) -> Any:
    sst = file.sst
    filter_entries = filters.entries if filters else sst.filter_blocks
    index_entries = sst.index_blocks if index is None else index
    return (
        rank_of(file.first),
        rank_of(file.last) if file.space is not None else 2**64 - 1,
        *(_address(sst.c_path), sst.salt),
        *(_address(filter_entries), len(filter_entries), _address(filters.data) if filters else 0),
        *(_address(index_entries), len(index_entries), index is None),
    )


@brief_kernel
def _address(array: Any) -> Any:
    """NumPy's own way takes several times as long, and a table may have thousands of files."""
    return array.ctypes.data


def _direct_alignment(path: Path) -> int:
    """On a system without direct reads this is 0, and reads go through the page cache."""
    if not hasattr(os, "O_DIRECT"):
        return 0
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
