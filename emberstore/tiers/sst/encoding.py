"""Kernels that make the blocks which blocks.py parses. Each returns where its block ends.

A key is a space and a rank. A listing has a row for each block: its last key and its handle.
"""

from typing import Any

import numpy as np

from emberstore._base.intrinsics import address, load8, store8, store32, store64
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bytes, Ints
from emberstore.cache import simd
from emberstore.cache.kernels import ROWS_AHEAD
from emberstore.tiers.sst import blocks
from emberstore.tiers.sst.blocks import KEY_BYTES, SIZE_BITS, STORED_KEY_BYTES, TRAILER_BYTES

LISTED = np.dtype([("space", "u8"), ("rank", "u8"), ("handle", "i8")])
# The most that one entry adds to its value's bytes, even in a block of its own.
ENTRY_ROOM = 48

_FULL_BYTES = blocks.BLOCK_BYTES * 9 // 10  # from here on, a block takes only what fits
_PROBES = 8  # RocksDB's choice for `FILTER_BITS`


@kernel
def data_blocks(
    space: int, ranks: Any, values: Ints, sizes: Ints, out: Bytes, offset: int, listing: Any
) -> Any:
    """Lay out entries, given their values' addresses, for this place in a file.

    Returns the number of blocks too, and leaves their trailers to `seal`.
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
def index_block(listing: Any, out: Bytes) -> Any:
    """Every entry is a restart point, so it has its whole key and handle."""
    start = at = address(out, 0)
    restarts = start + len(out) - 4 * len(listing)  # until it is known where the entries end
    for i in range(len(listing)):
        store32(restarts + 4 * i, at - start)
        store8(at, 0)
        store8(at + 1, KEY_BYTES)
        store8(at + 2, listing[i].space)
        store64(at + 3, blocks.byte_swapped(listing[i].rank))
        at = _put_varint(at + 2 + KEY_BYTES, listing[i].handle >> SIZE_BITS)
        at = _put_varint(at, listing[i].handle & ((1 << SIZE_BITS) - 1))
    simd.copy(at, restarts, 4 * len(listing), out)
    store32(at + 4 * len(listing), len(listing))
    return at + 4 * len(listing) + 4 - start


@kernel
def add_to_filter(space: int, ranks: Any, block: Bytes) -> None:
    """Set the bits of some keys in a block that starts as zeros."""
    start = address(block, 0)
    for rank in ranks:
        hashed = blocks.filter_hash(space, rank)
        line, state = blocks.filter_line(start, len(block), hashed), blocks.first_probe(hashed)
        for _ in range(_PROBES):
            byte, bit, state = blocks.probed(line, state)
            store8(byte, load8(byte) | np.uint64(1) << bit)
    store32(start + len(block) - blocks.FILTER_TAIL_BYTES, _PROBES << 16 | blocks.BLOOM_MARK)


@kernel
def seal(out: Bytes, offset: int, handles: Ints, salt: int) -> None:
    """Give each block its trailer. `out` goes to this place in the file."""
    for handle in handles:
        place, size = handle >> SIZE_BITS, handle & ((1 << SIZE_BITS) - 1)
        block = address(out, place - offset)
        store8(block + size, 0)  # not compressed
        store32(block + size + 1, blocks.checksum(block, size + 1, place, salt))


@kernel
def checksum(data: Bytes, offset: int, salt: int) -> Any:
    return blocks.checksum(address(data, 0), len(data), offset, salt)


@inline
def _is_full(size: Any, next_value_bytes: Any) -> bool:
    return bool(size >= _FULL_BYTES and size + next_value_bytes + ENTRY_ROOM > blocks.BLOCK_BYTES)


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
    store64(at, blocks.byte_swapped(rank) >> np.uint64(8 * (shared - 1)))
    at += KEY_BYTES - shared
    store64(at, blocks.VALUE if value_bytes else blocks.DELETION)  # and sequence number 0
    return at + 8


@inline
def _put_varint(at: Any, number: Any) -> Any:
    while number >= 0x80:
        store8(at, number | 0x80)
        at, number = at + 1, number >> 7
    store8(at, number)
    return at + 1
