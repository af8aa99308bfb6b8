"""RocksDB's block-based tables, format version 6, with XXH64 checksums and no compression.

A file has data blocks, then its filters and its index, each in two levels, and perhaps a time
index. It ends with its properties, the block that names the others, and the footer.

Kernels get blocks by address and size. Parsing never reads more than `SLACK_BYTES` past their end.
A key is compared as its id's rank: the id with its sign bit flipped, as a uint64.
"""

import base64
import contextlib
import secrets
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from emberstore._base.hashing import xxh64
from emberstore._base.intrinsics import load8, load32, load64
from emberstore._base.jit import inline
from emberstore.tiers.disk.keys import KEY_BYTES, Space

BLOCK_BYTES = 4096  # about; a block ends with the record that fills it
TRAILER_BYTES = 5  # the kind of compression, then the checksum
SLACK_BYTES = 64
SIZE_BITS = 24  # a handle is a block's offset, then its size in this many bits
SIGN, MAX_RANK = np.uint64(1 << 63), np.uint64(2**64 - 1)
ABSENT, DELETED, UNREADABLE = -1, -2, -3

STORED_KEY_BYTES = KEY_BYTES + 8  # then come its type and its sequence number
SMALLEST_ENTRY_BYTES = 3 + STORED_KEY_BYTES - KEY_BYTES  # three lengths, and a type and number
DELETION, VALUE = 0, 1
FILTER_BITS = 12  # for each key: one needless read in 250 probes
FILTER_TAIL_BYTES, BLOOM_MARK = 5, 0xFF

RECORD = int(Space.RECORD)
_LOW_32 = np.uint64(0xFFFFFFFF)
_EIGHT, _THIRTY_TWO = np.uint64(8), np.uint64(32)


@inline
def checksum(start: Any, size: Any, offset: Any, salt: Any) -> Any:
    """A checksum depends on where the bytes are in their file, and on that file's salt."""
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
def _read_varint(at: Any) -> Any:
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
def rank_at_or_below(key: Any, length: Any, space: Any) -> Any:
    """The highest rank in a space whose key is not after this one, which may be shortened."""
    if load8(key) != space:
        return MAX_RANK if load8(key) > space else np.uint64(0)
    rank = np.uint64(0)
    for i in range(1, KEY_BYTES):
        rank = rank << _EIGHT | (load8(key + i) if i < length else np.uint64(0))
    return rank if length == KEY_BYTES else rank - np.uint64(1)


@inline
def decode_index(block: Any, size: Any, entries: Any, space: Any) -> Any:
    """Write each entry's highest rank and its handle. Returns their number, or `UNREADABLE`."""
    count = entry_count(block, size)
    at, end = block, block + size - 4 - 4 * count
    if not 0 < count <= len(entries):
        return UNREADABLE
    for i in range(count):
        if at >= end or load8(at) != 0 or not 0 < load8(at + 1) <= KEY_BYTES:
            return UNREADABLE
        length = np.int64(load8(at + 1))
        entries[i, 0] = rank_at_or_below(at + 2, length, space)
        offset, at = _read_varint(at + 2 + length)
        size_bytes, at = _read_varint(at)
        if size_bytes >> SIZE_BITS or offset >> (63 - SIZE_BITS):
            return UNREADABLE
        entries[i, 1] = offset << SIZE_BITS | size_bytes
    return count if at == end else UNREADABLE


@inline
def next_entry(at: Any, end: Any, key: Any) -> Any:
    """Bring `key` up to date with a data block's entry. Returns its value's address and size.

    The size is `DELETED` for a deletion, and `UNREADABLE` for anything that is out of place.
    """
    shared, at = _read_varint(at)
    unshared, at = _read_varint(at)
    value_bytes, at = _read_varint(at)
    fits = shared <= KEY_BYTES and at + unshared + value_bytes <= end
    if not fits or shared + unshared != STORED_KEY_BYTES:
        return at, UNREADABLE
    for i in range(KEY_BYTES + 1 - shared):  # the sequence number is not needed
        key[shared + i] = load8(at + i)
    if key[KEY_BYTES] != VALUE:
        value_bytes = DELETED if key[KEY_BYTES] == DELETION and not value_bytes else UNREADABLE
    return at + unshared, value_bytes


@inline
def rank_in(key: Any) -> Any:
    return byte_swapped(load64(np.int64(key.ctypes.data) + 1))


@inline
def seek(block: Any, size: Any, space: Any, rank: Any, key: Any) -> Any:
    """The address and size of a key's value, or a negative size. `key` is scratch space."""
    at, end = block, block + size - 4 - 4 * entry_count(block, size)
    while at < end:
        at, value_bytes = next_entry(at, end, key)
        if value_bytes == UNREADABLE:
            return 0, UNREADABLE
        if key[0] != space or rank_in(key) > rank:
            return 0, ABSENT
        if rank_in(key) == rank:
            return at, value_bytes
        at += max(value_bytes, 0)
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
    """Whether a filter is of the kind that keeps a key's bits in one line of 64 bytes."""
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


FILTERS = b"partitionedfilter.rocksdb.BuiltinBloomFilter"
INDEX, PROPERTIES = b"rocksdb.index", b"rocksdb.properties"

# A footer holds the kind of checksum, a mark, its own checksum, the salt, the size of the block
# of names, the format's version and the magic number.
_FOOTER = struct.Struct("<B4sIII24xIQ")
_XXH64, _MARK, _VERSION, _MAGIC = 3, b"\x3e\x00\x7a\x00", 6, 0x88E241B785F4CFF7
FOOTER_BYTES, FOOTER_END = _FOOTER.size, _MAGIC.to_bytes(8, "little")

# RocksDB goes by these, not by its options, when it reads a file.
_LAYOUT: dict[str, bytes | int] = {
    "block.based.table.index.type": (2).to_bytes(4, "little"),  # in two levels
    "block.based.table.prefix.filtering": b"0",
    "block.based.table.whole.key.filtering": b"1",
    "column.family.id": 2**31 - 1,  # which stands for any family
    "comparator": b"leveldb.BytewiseComparator",
    "compression": b"NoCompression",
    "creating.db.identity": b"emberstore",
    "external_sst_file.global_seqno": bytes(8),
    "external_sst_file.version": (2).to_bytes(4, "little"),
    "filter.policy": b"bloomfilter",
    "format.version": _VERSION,
    "index.key.is.user.key": 1,
    "index.value.is.delta.encoded": 1,
    "key.largest.seqno": 0,
    "merge.operator": b"nullptr",
    "original.file.number": 1,
    "prefix.extractor.name": b"nullptr",
}


def properties_block(counts: Mapping[str, int]) -> bytes:
    # RocksDB tells files apart by these 20 digits of base 36, in its cache and when it opens them.
    # They come from one draw, since each draw gives up the GIL.
    identity = base64.b32encode(secrets.token_bytes(15))[:20]
    found = {**_LAYOUT, **counts, "creating.session.identity": identity}
    return _block(
        {
            f"rocksdb.{name}".encode(): value if isinstance(value, bytes) else varint(value)
            for name, value in found.items()
        }
    )


def names_block(handles: Mapping[bytes, int]) -> bytes:
    return _block(
        {name: b"".join(map(varint, divmod(at, 1 << SIZE_BITS))) for name, at in handles.items()}
    )


def handles_by_name(block: bytes) -> dict[bytes, int] | None:
    """Parse the block of names. Returns None if it is malformed."""
    handles = {}
    try:
        for name, at in _items(block):
            offset, at = read_varint(block, at)
            size, _ = read_varint(block, at)
            if size >> SIZE_BITS or offset >> (63 - SIZE_BITS):
                return None
            handles[name] = offset << SIZE_BITS | size
    except IndexError:
        return None
    return handles


def deletions_in(properties: bytes) -> int:
    """How many deletions a file says that it has. It only guides merging, so nonsense gives 0."""
    with contextlib.suppress(IndexError):
        for name, at in _items(properties):
            if name == b"rocksdb.deleted.keys":
                return min(read_varint(properties, at)[0], 2**40)
    return 0


def _items(block: bytes) -> Iterator[tuple[bytes, int]]:
    """Each name, and where its value starts."""
    at, name, end = 0, b"", len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    while at < end:
        shared, at = read_varint(block, at)
        unshared, at = read_varint(block, at)
        size, at = read_varint(block, at)
        name = name[:shared] + block[at : at + unshared]
        yield name, at + unshared
        at += unshared + size


def read_varint(block: bytes, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value, shift = block[at] & 0x7F, 7
    while block[at] >= 0x80 and shift < 70:
        at += 1
        value, shift = value | (block[at] & 0x7F) << shift, shift + 7
    return value, at + 1


def footer(salt: int, names_bytes: int, checksum: int = 0) -> bytes:
    """A footer's checksum is taken over the same footer with a checksum of 0."""
    return _FOOTER.pack(_XXH64, _MARK, checksum, salt, names_bytes, _VERSION, _MAGIC)


def parse_footer(data: bytes) -> tuple[int, int] | None:
    """The salt and the size of the block of names; None for a file of another kind."""
    kind, mark, _, salt, names_bytes, version, magic = _FOOTER.unpack_from(data)
    known = (kind, mark, version, magic) == (_XXH64, _MARK, _VERSION, _MAGIC)
    return (salt, names_bytes) if known and not names_bytes >> SIZE_BITS else None


def _block(values: Mapping[bytes, bytes]) -> bytes:
    entries = (
        b"\0" + varint(len(name)) + varint(len(value)) + name + value
        for name, value in sorted(values.items())
    )
    return b"".join(entries) + struct.pack("<II", 0, 1)  # one restart point, at the start


def varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])
