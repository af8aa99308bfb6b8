"""The blocks of RocksDB's block-based tables, format version 6, with the options of rocks.py.

Blocks are given by address and size. Parsing never reads more than `SLACK_BYTES` past their end.
A key is compared as its id's rank: the id with its sign bit flipped, as a uint64.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from emberstore._base.hashing import xxh64
from emberstore._base.intrinsics import load8, load32, load64
from emberstore._base.jit import inline
from emberstore.tiers.keys import Space

BLOCK_BYTES = 4096  # about; a block ends with the record that fills it
TRAILER_BYTES = 5  # the kind of compression, then the checksum
SLACK_BYTES = 64
SIZE_BITS = 24  # a handle is a block's offset, then its size in this many bits
SIGN, MAX_RANK = np.uint64(1 << 63), np.uint64(2**64 - 1)
ABSENT, DELETED, UNREADABLE = -1, -2, -3

KEY_BYTES = 9
STORED_KEY_BYTES = KEY_BYTES + 8  # then come its type and its sequence number
DELETION, VALUE = 0, 1
FILTER_BITS = 12  # for each key: one needless read in 250 probes
FILTER_TAIL_BYTES, BLOOM_MARK = 5, 0xFF

RECORD = int(Space.RECORD)
_LOW_32 = np.uint64(0xFFFFFFFF)
_EIGHT, _THIRTY_TWO = np.uint64(8), np.uint64(32)


@inline
def checksum(start: Any, size: Any, offset: Any, salt: Any) -> Any:
    """It depends on the place of the bytes in their file, and on that file."""
    place = np.uint64(salt) ^ (np.uint64(offset) + (np.uint64(offset) >> _THIRTY_TWO))
    return (xxh64(start, start + size, np.uint64(0)) + place) & _LOW_32


@inline
def is_whole(block: Any, size: Any, offset: Any, salt: Any) -> bool:
    """Whether a block is uncompressed and has its checksum."""
    stored = load32(block + size + 1)
    return bool(load8(block + size) == 0 and stored == checksum(block, size + 1, offset, salt))


@inline
def unpacked(entry: Any) -> Any:
    """The offset and size of the block that a decoded entry stands for, given its address."""
    handle = np.int64(load64(entry + 8))
    return handle >> SIZE_BITS, handle & ((1 << SIZE_BITS) - 1)


@inline
def _varint(at: Any) -> Any:
    """A number of up to 42 bits, and where it ends."""
    value = np.int64(0)
    for shift in range(0, 42, 7):
        byte = np.int64(load8(at))
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, at


@inline
def entry_count(block: Any, size: Any) -> Any:
    """The number of restart points, which in an index is that of its entries."""
    return np.int64(load32(block + size - 4)) if size >= 4 else size + 1


@inline
def rank_at_or_below(key: Any, length: Any) -> Any:
    """The highest rank whose record's key is not after this one, which may be shortened."""
    if load8(key) != RECORD:
        return MAX_RANK
    rank = np.uint64(0)
    for i in range(1, KEY_BYTES):
        rank = rank << _EIGHT | (load8(key + i) if i < length else np.uint64(0))
    return rank if length == KEY_BYTES else rank - np.uint64(1)


@inline
def decode_index(block: Any, size: Any, entries: Any) -> Any:
    """Write each entry's highest rank and its handle. Returns their number, or `UNREADABLE`."""
    count = entry_count(block, size)
    at, end = block, block + size - 4 - 4 * count
    if not 0 < count <= len(entries):
        return UNREADABLE
    for i in range(count):
        if at >= end or load8(at) != 0 or not 0 < load8(at + 1) <= KEY_BYTES:
            return UNREADABLE
        length = np.int64(load8(at + 1))
        entries[i, 0] = rank_at_or_below(at + 2, length)
        offset, at = _varint(at + 2 + length)
        size_bytes, at = _varint(at)
        if size_bytes >> SIZE_BITS or offset >> (63 - SIZE_BITS):
            return UNREADABLE
        entries[i, 1] = offset << SIZE_BITS | size_bytes
    return count if at == end else UNREADABLE


@inline
def seek(block: Any, size: Any, rank: Any, key: Any) -> Any:
    """The address and size of a rank's record, or a negative size. `key` is scratch space."""
    at, end = block, block + size - 4 - 4 * entry_count(block, size)
    while at < end:
        shared, at = _varint(at)
        unshared, at = _varint(at)
        value_bytes, at = _varint(at)
        if shared + unshared != STORED_KEY_BYTES or at + unshared + value_bytes > end:
            return 0, UNREADABLE
        for i in range(KEY_BYTES + 1 - shared):  # the sequence number is not needed
            key[shared + i] = load8(at + i)
        at += unshared
        here = byte_swapped(load64(np.int64(key.ctypes.data) + 1))
        if key[0] != RECORD or here > rank:
            return 0, ABSENT
        if here == rank:
            kind = key[KEY_BYTES]
            return (
                at,
                value_bytes if kind == VALUE else DELETED if kind == DELETION else UNREADABLE,
            )
        at += value_bytes
    return 0, ABSENT if at == end else UNREADABLE


@inline
def filter_hash(space: Any, rank: Any) -> Any:
    """RocksDB's 64-bit hash of a key: the preview of XXH3, for nine bytes."""
    last = byte_swapped(rank)
    low = (last << _EIGHT | np.uint64(space)) ^ np.uint64(0xBE4BA423396CFEB8)
    high = last ^ np.uint64(0x1CAD21F72C81017C)
    mixed = np.uint64(KEY_BYTES) + low + high + _folded_product(low, high)
    mixed = (mixed ^ mixed >> np.uint64(37)) * np.uint64(0x165667B19E3779F9)
    return mixed ^ mixed >> _THIRTY_TWO


@inline
def is_bloom_filter(block: Any, size: Any) -> bool:
    """Whether it is the kind that keeps a key's bits in one line of 64 bytes."""
    if size < 64 or size % 64 != FILTER_TAIL_BYTES:
        return False
    return bool(load32(block + size - FILTER_TAIL_BYTES) & ~np.uint64(0x1F0000) == BLOOM_MARK)


@inline
def filter_probes(block: Any, size: Any) -> Any:
    return np.int64(load8(block + size - 3))


@inline
def filter_line(block: Any, size: Any, hashed: Any) -> Any:
    """The address of the 64 bytes that hold all of a key's bits."""
    return block + 64 * np.int64((hashed & _LOW_32) * np.uint64(size // 64) >> _THIRTY_TWO)


@inline
def first_probe(hashed: Any) -> Any:
    return hashed >> _THIRTY_TWO


@inline
def probed(line: Any, state: Any) -> Any:
    """The address of a probe's byte, its bit there, and the state of the next probe."""
    bit = state >> np.uint64(23)
    following = state * np.uint64(0x9E3779B9) & _LOW_32
    return line + np.int64(bit >> np.uint64(3)), bit & np.uint64(7), following


@inline
def may_hold(line: Any, probes: Any, hashed: Any) -> bool:
    state, all_set = first_probe(hashed), np.uint64(1)
    for probe in range(probes):
        if probe == 4 and not all_set:  # any sooner, and this branch could not be predicted
            break
        byte, bit, state = probed(line, state)
        all_set &= load8(byte) >> bit
    return bool(all_set)


@intrinsic  # type: ignore[untyped-decorator]
def byte_swapped(_: Any, value: Any) -> Any:
    return types.uint64(types.uint64), lambda c, builder, s, values: builder.bswap(values[0])


@intrinsic  # type: ignore[untyped-decorator]
def _folded_product(_: Any, a: Any, b: Any) -> Any:
    """The two halves of the 128-bit product, xored."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, narrow = ir.IntType(128), ir.IntType(64)
        product = builder.mul(*(builder.zext(value, wide) for value in arguments))
        return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), narrow)

    return types.uint64(types.uint64, types.uint64), generate
