"""The kernel that looks sorted ids up in a table's files, from the newest to the oldest.

It takes a window of ids through each file together, so that their reads are in flight at once.
"""

import os
import time
from typing import Any, NamedTuple

import numpy as np
from numba import types

from emberstore._base import aio
from emberstore._base.intrinsics import (
    address,
    close_file,
    load64,
    open_file,
    pread,
    prefetch,
    store64,
)
from emberstore._base.jit import inline, kernel
from emberstore._base.record import HEADER, Chunk, Ints
from emberstore.cache import simd
from emberstore.cache.index import Words
from emberstore.tiers.disk.keys import Space
from emberstore.tiers.disk.sst import format
from emberstore.tiers.disk.sst.format import (
    ABSENT,
    DELETED,
    SIGN,
    SIZE_BITS,
    SLACK_BYTES,
    TRAILER_BYTES,
    UNREADABLE,
)

# The kernel knows this much of a file. An entry is two uint64: the highest rank, and a handle.
FILE = np.dtype(
    [
        ("lowest", "u8"),
        ("highest", "u8"),
        ("path", "i8"),  # the address of a C string
        ("salt", "i8"),  # of its checksums
        ("filters", "i8"),  # the address of entries whose handles are offsets from `filter_bytes`
        ("filter_count", "i8"),
        ("filter_bytes", "i8"),  # 0 if they are not in memory: then the handles are in the file
        ("index", "i8"),  # the address of entries for the data blocks or, if `paged`, for the
        ("index_count", "i8"),  # blocks of the index itself
        ("paged", "i8"),
    ]
)
_SETTLED = -1  # stands in `lines` for an id that a newer file has answered
_MAX_INDEX_ENTRIES = 1024  # in one block
_SCOUTS = 4  # the ids that go first through a file whose filter is not in memory
# Reading a filter pays only if ids are absent. After each that is, so many more are tried on it.
_FILTER_CREDIT = 8


_PAGE_BYTES = 4096
_MAX_WINDOW_BYTES = 1 << 20
# A read slower than this plus a nanosecond a byte has missed the page cache. Asking Linux
# instead would not work on every filesystem.
_WAIT_NANOS = 20_000
_CLOCK = time.CLOCK_MONOTONIC

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


class Found(NamedTuple):
    """Where kernels put the records that they find, whose length tells rows from counters.

    One that is made by `for_values` has no counters. Its `rows` are a heap, in which each value
    follows its size, and its count goes on rising once that is full.
    """

    rows: Words
    counters: Words
    counts: Ints  # how many of each are filled

    @classmethod
    def with_room(cls, records: int, row_dtype: np.dtype[np.void]) -> "Found":
        rows, counters = (
            np.empty((records, dtype.itemsize // 8), np.int64) for dtype in (row_dtype, HEADER)
        )
        return cls(rows, counters, np.zeros(2, np.int64))

    @classmethod
    def for_values(cls, heap_bytes: int) -> "Found":
        heap = np.empty((heap_bytes // 8, 1), np.int64)
        return cls(heap, np.empty((0, 0), np.int64), np.zeros(2, np.int64))

    @property
    def takes_values(self) -> bool:
        return not self.counters.shape[1]

    def values(self) -> tuple[Ints, Ints]:
        """Their addresses and sizes, if they all had room."""
        addresses, sizes = np.empty((2, self.counts[1]), np.int64)
        _list_values(self.rows, addresses, sizes)
        return addresses, sizes

    def records(self, row_dtype: np.dtype[np.void]) -> Chunk:
        rows, counters = self.counts.tolist()
        return Chunk(
            self.rows[:rows].ravel().view(row_dtype), self.counters[:counters].ravel().view(HEADER)
        )


@inline
def deliver(found: Found, source: Any, size_bytes: Any) -> bool:
    """Copy a record from an address. Returns False if it has the size of neither kind."""
    kind = 0 if size_bytes == 8 * found.rows.shape[1] else 1
    records = found.counters if kind else found.rows
    if not found.counters.shape[1]:
        return _deliver_value(found, source, size_bytes)
    if size_bytes != 8 * records.shape[1]:
        return False
    simd.copy(address(records, found.counts[kind]), source, records.shape[1], records)
    found.counts[kind] += 1
    return True


@inline
def _deliver_value(found: Found, source: Any, size_bytes: Any) -> bool:
    """It copies up to 7 bytes too many, which every block has after its values."""
    start, length = found.counts[0], (size_bytes + 7) // 8
    found.counts[0] += 1 + length
    found.counts[1] += 1
    if found.counts[0] <= len(found.rows):
        store64(address(found.rows, start), size_bytes)
        simd.copy(address(found.rows, start + 1), source, length, found.rows)
    return True


@kernel
def _list_values(heap: Words, addresses: Ints, sizes: Ints) -> None:
    at = 0
    for i in range(len(sizes)):
        addresses[i], sizes[i] = address(heap, at + 1), heap[at, 0]
        at += 1 + (sizes[i] + 7) // 8


@kernel
def deliver_all(found: Found, addresses: Ints, sizes: Ints) -> bool:
    for i in range(len(sizes)):  # noqa: SIM110
        if not deliver(found, addresses[i], sizes[i]):
            return False
    return True


class Window(NamedTuple):
    """The blocks that a few ids need from one file, and the requests that read them."""

    alignment: int  # of a read's offset and size
    handles: Ints  # which block each id needs; neighbours may need the same
    blocks: Ints  # where it is, once read
    memory: Any
    requests: Any
    pointers: Ints
    events: Any
    clock: Ints  # seconds and nanoseconds
    waited: Ints  # one number: whether the last reads had to wait for the disk

    @classmethod
    def for_ids(cls, count: int, block_bytes: int, alignment: int, spare_bytes: int) -> "Window":
        each_bytes = block_bytes + 2 * alignment
        size = max(1, min(count, aio.DEPTH, _MAX_WINDOW_BYTES // each_bytes))
        return cls(
            alignment,
            np.empty(size, np.int64),
            np.empty(size, np.int64),
            np.empty(size * each_bytes + spare_bytes + 4 * _PAGE_BYTES, np.uint8),
            np.zeros(size, aio.REQUEST),
            np.empty(size, np.int64),
            np.empty(size, aio.EVENT),
            np.empty(2, np.int64),
            np.zeros(1, np.int64),
        )


@inline
def _block_at(window: Window, i: Any) -> Any:
    """The address and size of a block that has been read."""
    return window.blocks[i], window.handles[i] & ((1 << SIZE_BITS) - 1)


@inline
def _read_blocks(window: Window, count: Any, descriptor: Any, salt: Any, queue: Any) -> bool:
    """Read the blocks of the first handles. Returns whether all are whole."""
    planned, queued = _plan(window, count, descriptor), 0
    if queue != aio.NO_QUEUE and planned > 1:
        queued = aio.read_together(queue, window.requests, planned, window.pointers, window.events)
    for event in window.events[:queued]:
        if not _arrived_whole(window, event.tag, event.result, salt):
            return False
    return bool(planned >= 0) and _read_one_by_one(window, queued, planned, salt)


@inline
def _read_one_by_one(window: Window, start: Any, stop: Any, salt: Any) -> bool:
    """Once one read has missed the page cache, the disk is told of all that follow."""
    may_tell, waited, before = window.alignment == 1, window.waited[0], _now(window)
    window.waited[0] = False
    for i in range(start, stop):
        if waited and may_tell:
            aio.start_into_page_cache(window.requests, i, stop)
            may_tell = False
        request = window.requests[i]
        got = pread(request.descriptor, request.buffer, request.size, request.offset)
        if not _arrived_whole(window, request.tag, got, salt):
            return False
        now = _now(window)
        waited, before = now - before > _WAIT_NANOS + got, now
        window.waited[0] |= waited
    return True


@inline
def _now(window: Window) -> Any:
    _clock_gettime(_CLOCK, address(window.clock, 0))
    return 1_000_000_000 * window.clock[0] + window.clock[1]


@inline
def _plan(window: Window, count: Any, descriptor: Any) -> Any:
    """Make a request for each distinct block. Returns their number, or -1 if they do not fit."""
    start, alignment, planned = address(window.memory, 0), window.alignment, 0
    free, end = (start + _PAGE_BYTES - 1) & -_PAGE_BYTES, start + len(window.memory) - SLACK_BYTES
    for i in range(count):
        if i and window.handles[i] == window.handles[i - 1]:
            window.blocks[i] = window.blocks[i - 1]
            continue
        request, offset = window.requests[planned], window.handles[i] >> SIZE_BITS
        lead = offset & (alignment - 1)
        window.blocks[i] = free + lead
        size = (lead + _block_at(window, i)[1] + TRAILER_BYTES + alignment - 1) & -alignment
        if free + size > end:
            return -1
        request.tag, request.descriptor = i, descriptor
        request.buffer, request.size, request.offset = free, size, offset - lead
        free, planned = free + size, planned + 1
    return planned


@inline
def _arrived_whole(window: Window, i: Any, got_bytes: Any, salt: Any) -> bool:
    (block, size), offset = _block_at(window, i), window.handles[i] >> SIZE_BITS
    if got_bytes < (offset & (window.alignment - 1)) + size + TRAILER_BYTES:
        return False
    return format.is_whole(block, size, offset, salt)


class Workspace(NamedTuple):
    """What one search works in. Files are opened only while they are read, so none stays open."""

    flags: int
    key_space: int
    window: Window
    chosen: Ints  # the positions of the ids that the window is for
    hashes: Any  # each id's hash for the filters
    lines: Ints  # where each id is in the filter of the file at hand
    probes: Ints  # and how many bits it has there
    credit: Ints  # one number: how many more ids will be tried on filters that are not in memory
    entries: Any  # the block of a paged index that was read last
    key: Any  # scratch space for `seek`

    @classmethod
    def for_ids(
        cls,
        count: int,
        block_bytes: int,
        direct_alignment: int | None,
        spare_bytes: int,
        key_space: Space,
    ) -> "Workspace":
        """One block of each file may be larger by `spare_bytes`."""
        window = Window.for_ids(count, block_bytes, direct_alignment or 1, spare_bytes)
        return cls(
            os.O_RDONLY | os.O_CLOEXEC | (getattr(os, "O_DIRECT", 0) if direct_alignment else 0),
            int(key_space),
            window,
            np.empty_like(window.handles),
            np.empty(count, np.uint64),
            np.empty(count, np.int64),
            np.empty(count, np.int64),
            np.zeros(1, np.int64),
            np.empty((_MAX_INDEX_ENTRIES, 2), np.uint64),
            np.empty(16, np.uint8),
        )


def search(files: Any, ids: Ints, space: Workspace, found: Found) -> int:
    """Deliver the records of ascending ids. Returns which file could not be read, or -1."""
    if space.window.alignment == 1:  # reads through the page cache need no queue
        return _search(files, ids, space, found, aio.NO_QUEUE)
    # btrfs goes through the page cache if the memory to read into has never been touched.
    space.window.memory[::_PAGE_BYTES] = 0
    with aio.borrowed_queue() as queue:
        return _search(files, ids, space, found, queue)


@kernel
def _search(files: Any, ids: Ints, space: Workspace, found: Found, queue: int) -> int:
    for i in range(len(ids)):
        space.hashes[i], space.lines[i] = format.filter_hash(space.key_space, _rank(ids[i])), 0
    for number, file in enumerate(files):
        if file.highest >= _rank(ids[0]) and file.lowest <= _rank(ids[-1]):
            start, stop = _count_below(ids, file.lowest), len(ids)
            if file.highest < _rank(ids[-1]):
                stop = _count_below(ids, file.highest + np.uint64(1))
            _aim_at_filters(file, ids, start, stop, space)
            if not _search_file(file, ids, start, stop, space, found, queue):
                return number
    return -1


@inline
def _rank(row_id: Any) -> Any:
    return np.uint64(row_id) ^ SIGN


@inline
def _count_below(ids: Ints, rank: Any) -> Any:
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _rank(ids[middle]) < rank else (low, middle)
    return low


@inline
def _entry_for(entries: Any, count: Any, rank: Any) -> Any:
    """The address of the first entry that reaches this rank, or else of the last."""
    while count > 1:
        half = count // 2
        # Both halves are loaded, so that the next step does not wait for memory.
        prefetch(entries + 16 * (half // 2))
        prefetch(entries + 16 * (half + half // 2))
        entries += 16 * half if load64(entries + 16 * (half - 1)) < rank else 0
        count -= half
    return entries


@inline
def _aim_at_filters(file: Any, ids: Ints, start: Any, stop: Any, space: Workspace) -> None:
    """Start to load each id's line of the filter, so that the trips to memory overlap."""
    if file.filter_bytes and start < stop:
        entry = _entry_for(file.filters, file.filter_count, _rank(ids[start]))
        last = file.filters + 16 * (file.filter_count - 1)
        for i in range(start, stop):
            if space.lines[i] != _SETTLED:
                while entry < last and load64(entry) < _rank(ids[i]):
                    entry += 16
                offset, size = format.unpacked(entry)
                line = format.filter_line(file.filter_bytes + offset, size, space.hashes[i])
                space.lines[i] = line
                space.probes[i] = format.filter_probes(file.filter_bytes + offset, size)
                prefetch(line)
                prefetch(line + 63)


@inline
def _search_file(
    file: Any, ids: Ints, start: Any, stop: Any, space: Workspace, found: Found, queue: Any
) -> bool:
    descriptor, readable = np.int32(-1), True
    # Without a filter at hand, a few ids go first, to tell whether it is worth reading.
    most = len(space.chosen) if file.filter_bytes else min(_SCOUTS, len(space.chosen))
    while start < stop and readable:
        count, start = _choose(file, start, stop, most, space)
        if count:
            descriptor = open_file(file.path, space.flags) if descriptor < 0 else descriptor
            readable = _look_up(file, descriptor, ids, count, space, found, queue)
        most = len(space.chosen)
    if descriptor >= 0:
        close_file(descriptor)
    return readable


@inline
def _choose(file: Any, start: Any, stop: Any, most: Any, space: Workspace) -> Any:
    """Choose the next ids that the file may hold. Returns their number, and where to go on."""
    count = 0
    while start < stop and count < most:
        line = space.lines[start]
        if line != _SETTLED and (
            not file.filter_bytes or format.may_hold(line, space.probes[start], space.hashes[start])
        ):
            space.chosen[count] = start
            count += 1
        start += 1
    return count, start


@inline
def _look_up(
    file: Any, descriptor: Any, ids: Ints, count: Any, space: Workspace, found: Found, queue: Any
) -> bool:
    """Take the chosen ids through each kind of block that is not in memory."""
    sifting = not file.filter_bytes and space.credit[0] > 0
    if sifting:
        _aim(file.filters, file.filter_count, ids, count, space)
    else:
        _aim(file.index, file.index_count, ids, count, space)
    paged = file.paged
    while count >= 0 and _read_blocks(space.window, count, descriptor, file.salt, queue):
        if sifting:
            count, sifting = _sift(count, space), False
            _aim(file.index, file.index_count, ids, count, space)
        elif paged:
            count, paged = _descend(ids, count, space), False
        else:
            return _settle(file, ids, count, space, found)
    return False


@inline
def _aim(entries: Any, entry_count: Any, ids: Ints, count: Any, space: Workspace) -> None:
    for j in range(count):
        entry = _entry_for(entries, entry_count, _rank(ids[space.chosen[j]]))
        space.window.handles[j] = load64(entry + 8)


@inline
def _sift(count: Any, space: Workspace) -> Any:
    """Keep the ids that pass the filters in the window. Returns their number, or `UNREADABLE`."""
    kept = 0
    for j in range(count):
        (block, size), hashed = _block_at(space.window, j), space.hashes[space.chosen[j]]
        if not format.is_bloom_filter(block, size):
            return UNREADABLE
        line = format.filter_line(block, size, hashed)
        if format.may_hold(line, format.filter_probes(block, size), hashed):
            space.chosen[kept] = space.chosen[j]
            kept += 1
            space.credit[0] -= 1
        else:
            space.credit[0] = _FILTER_CREDIT
    return kept


@inline
def _descend(ids: Ints, count: Any, space: Workspace) -> Any:
    """Go from the index's blocks in the window to the data's. Returns `count`, or `UNREADABLE`."""
    decoded, entry_count = 0, 0
    for j in range(count):
        block, size = _block_at(space.window, j)
        if block != decoded:
            decoded = block
            entry_count = format.decode_index(block, size, space.entries, space.key_space)
            if entry_count <= 0:
                return UNREADABLE
        entry = _entry_for(address(space.entries, 0), entry_count, _rank(ids[space.chosen[j]]))
        space.window.handles[j] = load64(entry + 8)
    return count


@inline
def _settle(file: Any, ids: Ints, count: Any, space: Workspace, found: Found) -> bool:
    """Deliver what the data blocks in the window hold."""
    for j in range(count):
        (block, size), i = _block_at(space.window, j), space.chosen[j]
        value, length = format.seek(block, size, space.key_space, _rank(ids[i]), space.key)
        if length != ABSENT:
            space.lines[i] = _SETTLED
            if length != DELETED and not deliver(found, value, length):
                return False
        elif not file.filter_bytes:
            space.credit[0] = _FILTER_CREDIT
    return True
