"""One of RocksDB's table files in the making, and the kernels that make its blocks.

rocksdict's own writer takes a Python object for each key and value, and holds the GIL meanwhile.

A key is a space and a rank. A listing has a row for each block: its last key and its handle.
"""

import secrets
from collections import Counter
from typing import Any, BinaryIO

import numpy as np

from emberstore._base.intrinsics import address, load8, store8, store32, store64
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bytes, Ints
from emberstore.cache import simd
from emberstore.cache.kernels import ROWS_AHEAD
from emberstore.tiers.disk.keys import KEY_BYTES, Entries, Space
from emberstore.tiers.disk.sst import format, times
from emberstore.tiers.disk.sst.format import (
    BLOCK_BYTES,
    FILTER_BITS,
    FILTER_TAIL_BYTES,
    SIGN,
    SIZE_BITS,
    STORED_KEY_BYTES,
    TRAILER_BYTES,
)

_KEYS_PER_FILTER = 8 * BLOCK_BYTES // FILTER_BITS
_BLOCKS_PER_INDEX = BLOCK_BYTES // 21  # an entry of the index has about so many bytes
_SIZE = (1 << SIZE_BITS) - 1
MAX_VALUE_BYTES = _SIZE - 2 * BLOCK_BYTES  # so that the size of its block fits in a handle

_LISTED = np.dtype([("space", "u8"), ("rank", "u8"), ("handle", "i8")])
# The most that one entry adds to its value's bytes, even in a block of its own.
_ENTRY_ROOM = 48

_FULL_BYTES = format.BLOCK_BYTES * 9 // 10  # from here on, a block takes only what fits
_PROBES = 8  # RocksDB's choice for `FILTER_BITS`


class SstWriter:
    """Data blocks go to the file as entries come. Filters and the index follow them at the end."""

    def __init__(self, file: BinaryIO, *, timed: bool = False) -> None:
        self.size_bytes = self.deletions = 0
        self._times = times.TimeIndex() if timed else None
        self._file = file
        self._salt = 1 + secrets.randbelow(2**32 - 1)
        self._last_key = -1, 0
        self._counts: Counter[str] = Counter()
        self._listings: list[Any] = []
        self._filters: list[tuple[tuple[int, int], Bytes]] = []  # each with its last key
        self._unfiltered: list[tuple[Space, Any]] = []  # ranks, too few to fill a filter

    def add(self, entries: Entries) -> None:
        """Write at least one entry. The keys must ascend from those before."""
        space, ranks = entries.space, entries.ids.view(np.uint64) ^ SIGN
        if (space, int(ranks[0])) <= self._last_key or (ranks[1:] <= ranks[:-1]).any():
            raise ValueError("keys must ascend")
        values, sizes = entries.addresses, entries.sizes
        if sizes.max() > MAX_VALUE_BYTES:
            raise ValueError(f"a value is over {MAX_VALUE_BYTES} bytes long")
        self._last_key = space, int(ranks[-1])
        value_bytes = int(sizes.sum())
        out = np.empty(value_bytes + _ENTRY_ROOM * len(ranks), np.uint8)
        listing = np.empty(min(len(ranks), 1 + 2 * len(out) // BLOCK_BYTES), _LISTED)
        size, count = _data_blocks(int(space), ranks, values, sizes, out, self.size_bytes, listing)
        self._listings.append(listing[:count].copy())
        self._write(out[:size], listing["handle"][:count].copy())
        self._note_for_filters(space, ranks)
        if self._times:
            self._times.add(entries)
        self._counts["num.entries"] += len(ranks)
        self.deletions += len(ranks) - int(np.count_nonzero(sizes))
        self._counts["raw.value.size"] += value_bytes

    def finish(self) -> None:
        counts, data_bytes = self._counts, self.size_bytes
        if self._unfiltered:
            self._make_filter()
        filters = self._write_top([(*key, self._write_block(bits)) for key, bits in self._filters])
        filter_bytes, listing = self.size_bytes - data_bytes, np.concatenate(self._listings)
        parts = np.split(listing, range(_BLOCKS_PER_INDEX, len(listing), _BLOCKS_PER_INDEX))
        index = self._write_top([(*part[-1].item()[:2], self._write_index(part)) for part in parts])
        properties = format.properties_block(
            {
                **counts,
                "data.size": data_bytes,
                "deleted.keys": self.deletions,
                "filter.size": filter_bytes,
                "index.partitions": len(parts),
                "index.size": self.size_bytes - data_bytes - filter_bytes,
                "num.data.blocks": len(listing),
                "num.filter_entries": counts["num.entries"],
                "raw.key.size": STORED_KEY_BYTES * counts["num.entries"],
                "tail.start.offset": data_bytes,
                "top-level.index.size": index & _SIZE,
            }
        )
        handles = {format.FILTERS: filters, format.INDEX: index}
        if self._times:
            blocks = [(*span, self._write_block(block)) for *span, block in self._times.blocks()]
            handles[times.TIMES] = self._write_block(np.array(blocks, times.LISTED).tobytes())
        names = format.names_block(handles | {format.PROPERTIES: self._write_block(properties)})
        self._write_block(names)
        unchecked = np.frombuffer(bytearray(format.footer(self._salt, len(names))), np.uint8)
        checksum = _checksum(unchecked, self.size_bytes, self._salt)
        self._append(memoryview(format.footer(self._salt, len(names), checksum)))

    def _note_for_filters(self, space: Space, ranks: Any) -> None:
        while len(ranks):
            room = _KEYS_PER_FILTER - sum(len(some) for _, some in self._unfiltered)
            self._unfiltered.append((space, ranks[:room]))
            if len(ranks) >= room:
                self._make_filter()
            ranks = ranks[room:]

    def _make_filter(self) -> None:
        lines = -(-FILTER_BITS * sum(len(ranks) for _, ranks in self._unfiltered) // 512)
        bits = np.zeros(64 * lines + FILTER_TAIL_BYTES, np.uint8)
        for space, ranks in self._unfiltered:
            _add_to_filter(int(space), ranks, bits)
        self._filters.append(((space, int(ranks[-1])), bits))
        self._unfiltered = []

    def _write_top(self, listed: list[tuple[int, ...]]) -> int:
        return self._write_index(np.array(listed, _LISTED))

    def _write_index(self, listing: Any) -> int:
        out = np.empty(_ENTRY_ROOM * len(listing), np.uint8)
        return self._write_block(out[: _index_block(listing, out)])

    def _write_block(self, block: Bytes | bytes) -> int:
        """Write a block with its trailer, and return its handle."""
        handle = self.size_bytes << SIZE_BITS | len(block)
        out = np.frombuffer(bytearray(block) + bytes(TRAILER_BYTES), np.uint8)
        self._write(out, np.array([handle]))
        return handle

    def _write(self, data: Bytes, handles: Any) -> None:
        _seal(data, self.size_bytes, handles, self._salt)
        self._append(data.data)

    def _append(self, data: memoryview) -> None:
        self.size_bytes += len(data)
        while data:  # the file has no buffer, so it may take only a part
            data = data[self._file.write(data) :]


@kernel
def _data_blocks(
    space: int, ranks: Any, values: Ints, sizes: Ints, out: Bytes, offset: int, listing: Any
) -> Any:
    """Lay out entries, given their values' addresses, for this place in a file.

    Returns where they end and the number of blocks. It leaves their trailers to `_seal`.
    """
    block = at = address(out, 0)
    count = 0
    for i in range(len(ranks)):
        if i + ROWS_AHEAD < len(ranks):
            simd.prefetch_span(values[i + ROWS_AHEAD], sizes[i + ROWS_AHEAD])
        shared = _shared_bytes(ranks[i - 1], ranks[i]) if at > block else 0
        at = _put_stored_key(at, space, ranks[i], shared, sizes[i])
        simd.copy(at, values[i], sizes[i], out)
        at += sizes[i]
        if i + 1 == len(ranks) or _is_full(at - block, sizes[i + 1]):
            store64(at, 1 << 32)  # one restart point, at the start
            listed = listing[count]
            listed.space, listed.rank = space, ranks[i]
            listed.handle = (offset + block - address(out, 0)) << SIZE_BITS | (at + 8 - block)
            block = at = at + 8 + TRAILER_BYTES
            count += 1
    return at - address(out, 0), count


@kernel
def _index_block(listing: Any, out: Bytes) -> Any:
    """Every entry is a restart point, so it has its whole key and handle. Returns the size."""
    start = at = address(out, 0)
    restarts = start + len(out) - 4 * len(listing)  # they stay here until the entries have ended
    for i in range(len(listing)):
        store32(restarts + 4 * i, at - start)
        store8(at, 0)
        store8(at + 1, KEY_BYTES)
        store8(at + 2, listing[i].space)
        store64(at + 3, format.byte_swapped(listing[i].rank))
        at = _put_varint(at + 2 + KEY_BYTES, listing[i].handle >> SIZE_BITS)
        at = _put_varint(at, listing[i].handle & ((1 << SIZE_BITS) - 1))
    simd.copy(at, restarts, 4 * len(listing), out)
    store32(at + 4 * len(listing), len(listing))
    return at + 4 * len(listing) + 4 - start


@kernel
def _add_to_filter(space: int, ranks: Any, block: Bytes) -> None:
    """Set the bits of some keys in a block that starts as zeros."""
    start = address(block, 0)
    for rank in ranks:
        hashed = format.filter_hash(space, rank)
        line, state = format.filter_line(start, len(block), hashed), format.first_probe(hashed)
        for _ in range(_PROBES):
            byte, bit, state = format.probed(line, state)
            store8(byte, load8(byte) | np.uint64(1) << bit)
    store32(start + len(block) - format.FILTER_TAIL_BYTES, _PROBES << 16 | format.BLOOM_MARK)


@kernel
def _seal(out: Bytes, offset: int, handles: Ints, salt: int) -> None:
    """Give each block its trailer. `out` goes to this place in the file."""
    for handle in handles:
        place, size = handle >> SIZE_BITS, handle & ((1 << SIZE_BITS) - 1)
        block = address(out, place - offset)
        store8(block + size, 0)  # the block is not compressed
        store32(block + size + 1, format.checksum(block, size + 1, place, salt))


@kernel
def _checksum(data: Bytes, offset: int, salt: int) -> Any:
    return format.checksum(address(data, 0), len(data), offset, salt)


@inline
def _is_full(size: Any, next_value_bytes: Any) -> bool:
    return bool(size >= _FULL_BYTES and size + next_value_bytes + _ENTRY_ROOM > format.BLOCK_BYTES)


@inline
def _shared_bytes(before: Any, rank: Any) -> Any:
    """How much a key has in common with the one before it, in the same space."""
    shared, differing = KEY_BYTES, before ^ rank
    while differing:
        shared, differing = shared - 1, differing >> np.uint64(8)
    return shared


@inline
def _put_stored_key(at: Any, space: Any, rank: Any, shared: Any, value_bytes: Any) -> Any:
    store8(at, shared)
    store8(at + 1, STORED_KEY_BYTES - shared)
    at = _put_varint(at + 2, value_bytes)
    if not shared:
        store8(at, space)
        at, shared = at + 1, 1
    store64(at, format.byte_swapped(rank) >> np.uint64(8 * (shared - 1)))
    at += KEY_BYTES - shared
    store64(at, format.VALUE if value_bytes else format.DELETION)  # its sequence number is 0
    return at + 8


@inline
def _put_varint(at: Any, number: Any) -> Any:
    while number >= 0x80:
        store8(at, number | 0x80)
        at, number = at + 1, number >> 7
    store8(at, number)
    return at + 1
