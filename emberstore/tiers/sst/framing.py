"""The end of a table file: its properties, the block that names the others, and the footer."""

import secrets
import string
import struct
from collections.abc import Mapping

from emberstore.tiers.sst.blocks import SIZE_BITS

FILTERS = b"partitionedfilter.rocksdb.BuiltinBloomFilter"
INDEX, PROPERTIES = b"rocksdb.index", b"rocksdb.properties"

# The kind of checksum, a mark, its own checksum, the salt, the size of the block of names,
# the format's version and the magic number.
_FOOTER = struct.Struct("<B4sIII24xIQ")
_XXH64, _MARK, _VERSION, _MAGIC = 3, b"\x3e\x00\x7a\x00", 6, 0x88E241B785F4CFF7
FOOTER_BYTES = _FOOTER.size

# RocksDB goes by these, not by its options, when it reads a file.
_LAYOUT: dict[str, bytes | int] = {
    "block.based.table.index.type": (2).to_bytes(4, "little"),  # in two levels
    "block.based.table.prefix.filtering": b"0",
    "block.based.table.whole.key.filtering": b"1",
    "column.family.id": 2**31 - 1,  # any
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
    # RocksDB tells files apart by this, in its cache and when it opens them.
    identity = "".join(secrets.choice(string.digits + string.ascii_uppercase) for _ in range(20))
    found = {**_LAYOUT, **counts, "creating.session.identity": identity.encode()}
    return _block(
        {
            f"rocksdb.{name}".encode(): value if isinstance(value, bytes) else _varint(value)
            for name, value in found.items()
        }
    )


def names_block(handles: Mapping[bytes, int]) -> bytes:
    return _block(
        {name: b"".join(map(_varint, divmod(at, 1 << SIZE_BITS))) for name, at in handles.items()}
    )


def handles_by_name(block: bytes) -> dict[bytes, int] | None:
    """None if the block is not one of names."""
    at, name, handles = 0, b"", {}

    def number() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = block[at], at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    try:
        while at < len(block) - 4 - 4 * int.from_bytes(block[-4:], "little"):
            shared, unshared, _ = number(), number(), number()
            name, at = name[:shared] + block[at : at + unshared], at + unshared
            offset, size = number(), number()
            if size >> SIZE_BITS or offset >> (63 - SIZE_BITS):
                return None
            handles[name] = offset << SIZE_BITS | size
    except IndexError:
        return None
    return handles


def footer(salt: int, names_bytes: int, checksum: int = 0) -> bytes:
    """Its checksum is that of the footer with none."""
    return _FOOTER.pack(_XXH64, _MARK, checksum, salt, names_bytes, _VERSION, _MAGIC)


def parse_footer(data: bytes) -> tuple[int, int] | None:
    """The salt and the size of the block of names; None for a file of another kind."""
    kind, mark, _, salt, names_bytes, version, magic = _FOOTER.unpack_from(data)
    known = (kind, mark, version, magic) == (_XXH64, _MARK, _VERSION, _MAGIC)
    return (salt, names_bytes) if known and not names_bytes >> SIZE_BITS else None


def _block(values: Mapping[bytes, bytes]) -> bytes:
    entries = (
        b"\0" + _varint(len(name)) + _varint(len(value)) + name + value
        for name, value in sorted(values.items())
    )
    return b"".join(entries) + struct.pack("<II", 0, 1)  # one restart point, at the start


def _varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
