"""The kernel that looks sorted ids up in a table's files, from the newest to the oldest."""

import os
from typing import Any, NamedTuple

import numpy as np
from numba import types

from emberstore._jit import inline, kernel
from emberstore._memory import load64
from emberstore._record import Ints
from emberstore.cache.found import Found, deliver
from emberstore.cache.intrinsics import address, prefetch
from emberstore.tiers.sst import blocks
from emberstore.tiers.sst.blocks import ABSENT, DELETED, TRAILER_BYTES, UNREADABLE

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
SIGN = np.uint64(1 << 63)
_SETTLED = -1  # in place of a filter's line
_PAGE_BYTES = 4096
# Reading a filter pays only if ids are absent. After each that is, so many more are tried on it.
_FILTER_CREDIT = 8

_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))


class Workspace(NamedTuple):
    """What one search works in. Files are opened only while they are read, so none stays open."""

    flags: int
    alignment: int  # of a read's offset and size
    hashes: Any
    lines: Ints  # where each id is in the filter of the file at hand
    probes: Ints  # and how many bits it has there
    buffer: Any
    filter_buffer: Any
    credit: Ints  # one number
    entries: Any  # the block of a paged index that was read last
    key: Any

    @classmethod
    def for_ids(cls, count: int, block_bytes: int, direct_alignment: int | None) -> "Workspace":
        return cls(
            os.O_RDONLY | os.O_CLOEXEC | (getattr(os, "O_DIRECT", 0) if direct_alignment else 0),
            direct_alignment or 1,
            np.empty(count, np.uint64),
            np.empty(count, np.int64),
            np.empty(count, np.int64),
            np.empty(block_bytes + 4 * _PAGE_BYTES, np.uint8),
            np.empty(8 * _PAGE_BYTES, np.uint8),
            np.zeros(1, np.int64),
            np.empty((2 * _PAGE_BYTES // 8, 2), np.uint64),
            np.empty(16, np.uint8),
        )


@kernel
def search(files: Any, ids: Ints, space: Workspace, found: Found) -> bool:
    """Deliver the records of ascending ids. Returns False if a file is gone or unreadable."""
    for i in range(len(ids)):
        space.hashes[i], space.lines[i] = blocks.filter_hash(_rank(ids[i])), 0
    for file in files:
        if file.highest >= _rank(ids[0]) and file.lowest <= _rank(ids[-1]):
            start, stop = _count_below(ids, file.lowest), len(ids)
            if file.highest < _rank(ids[-1]):
                stop = _count_below(ids, file.highest + np.uint64(1))
            _aim_at_filters(file, ids, start, stop, space)
            if not _search_file(file, ids, start, stop, space, found):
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
def _read_block(descriptor: Any, file: Any, entry: Any, memory: Any, alignment: Any) -> Any:
    """The address and size of an entry's block, once it is read and checked; or 0 for both."""
    offset, size = blocks.unpacked(entry)
    buffer = (address(memory, 0) + _PAGE_BYTES - 1) & -_PAGE_BYTES
    lead = offset & (alignment - 1)
    needed = lead + size + TRAILER_BYTES
    wanted = (needed + alignment - 1) & -alignment
    if wanted + _PAGE_BYTES + blocks.SLACK_BYTES > len(memory):
        return 0, 0
    if _pread(descriptor, buffer, wanted, offset - lead) < needed:
        return 0, 0
    return (
        (buffer + lead, size) if blocks.is_whole(buffer + lead, size, offset, file.salt) else (0, 0)
    )


@inline
def _search_file(
    file: Any, ids: Ints, start: Any, stop: Any, space: Workspace, found: Found
) -> bool:
    descriptor, readable = np.int32(-1), True
    # Neighbouring ids may share a block, or a block of the index.
    block, size, block_handle, page, page_count = 0, 0, np.uint64(0), 0, 0
    filter_entry, filter_block, filter_size = 0, 0, 0
    for i in range(start, stop):
        line, rank = space.lines[i], _rank(ids[i])
        if line == _SETTLED:
            continue
        if file.filter_bytes and not blocks.may_hold(line, space.probes[i], space.hashes[i]):
            continue
        if descriptor < 0:
            descriptor = _open(file.path, space.flags)
        if not file.filter_bytes and space.credit[0]:
            entry = _entry_for(file.filters, file.filter_count, rank)
            if entry != filter_entry:
                filter_entry = entry
                filter_block, filter_size = _read_block(
                    descriptor, file, entry, space.filter_buffer, space.alignment
                )
            if not (filter_block and blocks.is_bloom_filter(filter_block, filter_size)):
                readable = False
                break
            line = blocks.filter_line(filter_block, filter_size, space.hashes[i])
            probes = blocks.filter_probes(filter_block, filter_size)
            if not blocks.may_hold(line, probes, space.hashes[i]):
                space.credit[0] = _FILTER_CREDIT
                continue
            space.credit[0] -= 1
        entry = _entry_for(file.index, file.index_count, rank)
        if file.paged:
            if entry != page:
                block, size = _read_block(descriptor, file, entry, space.buffer, space.alignment)
                page, block_handle = entry, np.uint64(0)
                page_count = blocks.decode_index(block, size, space.entries) if block else 0
                if page_count <= 0:
                    readable = False
                    break
            entry = _entry_for(address(space.entries, 0), page_count, rank)
        if load64(entry + 8) != block_handle or not block:
            block, size = _read_block(descriptor, file, entry, space.buffer, space.alignment)
            block_handle = load64(entry + 8)
        value, length = blocks.seek(block, size, rank, space.key) if block else (0, UNREADABLE)
        if length == ABSENT:
            if not file.filter_bytes:
                space.credit[0] = _FILTER_CREDIT
            continue
        space.lines[i] = _SETTLED
        if length != DELETED and not deliver(found, value, length):
            readable = False
            break
    if descriptor >= 0:
        _close(descriptor)
    return readable
