"""The kernel that looks sorted ids up in a table's files, from the newest to the oldest."""

import os
from typing import Any, NamedTuple

import numpy as np
from numba import types

from emberstore._base import aio
from emberstore._base.intrinsics import address, load64, prefetch
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Ints
from emberstore.cache.found import Found, deliver
from emberstore.tiers.sst import blocks
from emberstore.tiers.sst.blocks import ABSENT, DELETED, RECORD, SIGN, UNREADABLE
from emberstore.tiers.sst.window import Window, block_at, read_blocks

# What the kernel knows of a file. An entry is two uint64: the highest rank, and a handle.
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
_SETTLED = -1  # in place of a filter's line
_MAX_INDEX_ENTRIES = 1024  # in one block
_SCOUTS = 4
# Reading a filter pays only if ids are absent. After each that is, so many more are tried on it.
_FILTER_CREDIT = 8

_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))


class Workspace(NamedTuple):
    """What one search works in. Files are opened only while they are read, so none stays open."""

    flags: int
    window: Window
    chosen: Ints  # the ids that it is for
    hashes: Any
    lines: Ints  # where each id is in the filter of the file at hand
    probes: Ints  # and how many bits it has there
    credit: Ints  # one number
    entries: Any  # the block of a paged index that was read last
    key: Any

    @classmethod
    def for_ids(cls, count: int, block_bytes: int, direct_alignment: int | None) -> "Workspace":
        window = Window.for_ids(count, block_bytes, direct_alignment or 1)
        return cls(
            os.O_RDONLY | os.O_CLOEXEC | (getattr(os, "O_DIRECT", 0) if direct_alignment else 0),
            window,
            np.empty_like(window.handles),
            np.empty(count, np.uint64),
            np.empty(count, np.int64),
            np.empty(count, np.int64),
            np.zeros(1, np.int64),
            np.empty((_MAX_INDEX_ENTRIES, 2), np.uint64),
            np.empty(16, np.uint8),
        )


def search(files: Any, ids: Ints, space: Workspace, found: Found) -> bool:
    """Deliver the records of ascending ids. Returns False if a file is gone or unreadable."""
    if space.window.alignment == 1:  # through the page cache
        return _search(files, ids, space, found, aio.NO_QUEUE)
    with aio.borrowed_queue() as queue:
        return _search(files, ids, space, found, queue)


@kernel
def _search(files: Any, ids: Ints, space: Workspace, found: Found, queue: int) -> bool:
    for i in range(len(ids)):
        space.hashes[i], space.lines[i] = blocks.filter_hash(RECORD, _rank(ids[i])), 0
    for file in files:
        if file.highest >= _rank(ids[0]) and file.lowest <= _rank(ids[-1]):
            start, stop = _count_below(ids, file.lowest), len(ids)
            if file.highest < _rank(ids[-1]):
                stop = _count_below(ids, file.highest + np.uint64(1))
            _aim_at_filters(file, ids, start, stop, space)
            if not _search_file(file, ids, start, stop, space, found, queue):
                return False
    return True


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
        # Both ways at once, so that the next step does not wait for memory.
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
                offset, size = blocks.unpacked(entry)
                line = blocks.filter_line(file.filter_bytes + offset, size, space.hashes[i])
                space.lines[i] = line
                space.probes[i] = blocks.filter_probes(file.filter_bytes + offset, size)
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
            descriptor = _open(file.path, space.flags) if descriptor < 0 else descriptor
            readable = _look_up(file, descriptor, ids, count, space, found, queue)
        most = len(space.chosen)
    if descriptor >= 0:
        _close(descriptor)
    return readable


@inline
def _choose(file: Any, start: Any, stop: Any, most: Any, space: Workspace) -> Any:
    """Choose the next ids that the file may hold. Returns their number, and where to go on."""
    count = 0
    while start < stop and count < most:
        line = space.lines[start]
        if line != _SETTLED and (
            not file.filter_bytes or blocks.may_hold(line, space.probes[start], space.hashes[start])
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
    while count >= 0 and read_blocks(space.window, count, descriptor, file.salt, queue):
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
        (block, size), hashed = block_at(space.window, j), space.hashes[space.chosen[j]]
        if not blocks.is_bloom_filter(block, size):
            return UNREADABLE
        line = blocks.filter_line(block, size, hashed)
        if blocks.may_hold(line, blocks.filter_probes(block, size), hashed):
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
        block, size = block_at(space.window, j)
        if block != decoded:
            decoded, entry_count = block, blocks.decode_index(block, size, space.entries)
            if entry_count <= 0:
                return UNREADABLE
        entry = _entry_for(address(space.entries, 0), entry_count, _rank(ids[space.chosen[j]]))
        space.window.handles[j] = load64(entry + 8)
    return count


@inline
def _settle(file: Any, ids: Ints, count: Any, space: Workspace, found: Found) -> bool:
    """Deliver what the data blocks in the window hold."""
    for j in range(count):
        (block, size), i = block_at(space.window, j), space.chosen[j]
        value, length = blocks.seek(block, size, _rank(ids[i]), space.key)
        if length != ABSENT:
            space.lines[i] = _SETTLED
            if length != DELETED and not deliver(found, value, length):
                return False
        elif not file.filter_bytes:
            space.credit[0] = _FILTER_CREDIT
    return True
