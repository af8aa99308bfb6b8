"""The small files that make a folder of table files a RocksDB database.

The chief one is the MANIFEST: a log of edits, each a row of tagged fields, that add column families
and files. One is written whole for each commit.
"""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Bytes
from emberstore.tiers.disk.keys import KEY_BYTES
from emberstore.tiers.disk.live_files import Files, LiveFile, bottom_of, clusters_of
from emberstore.tiers.disk.rocks import Listed
from emberstore.tiers.disk.sst.format import DELETION, VALUE, read_varint, varint

# RocksDB leaves this number behind when it creates a database, so it tells who wrote a checkpoint.
MANIFEST = "MANIFEST-000001"

_COMPARATOR, _LOG_NUMBER, _NEXT_FILE_NUMBER, _LAST_SEQUENCE = 1, 2, 3, 4
_NEW_FILE, _FAMILY, _ADD_FAMILY, _MAX_FAMILY = 103, 200, 201, 203
_END_OF_FILE, _EPOCH = 1, 13  # tags within a new file
_BOTTOM_LEVEL = 6
_BYTEWISE = b"leveldb.BytewiseComparator"
_BOUNDS = struct.Struct(f"x{KEY_BYTES}s8x" * 2)  # each has its length, its key, and then its number

_LOG_BLOCK_BYTES = 1 << 15
_LOG_HEADER = struct.Struct("<IHB")  # a record's checksum, its length and its type
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4  # the types: which piece of an edit it is

_OPTIONS = "[Version]\n  rocksdb_version=9.8.4\n  options_file_version=1.1\n[DBOptions]\n"


def small_files(families: Mapping[str, Files]) -> dict[str, bytes]:
    tables = {"default": (), **families}
    every = [file for files in families.values() for file in files]
    edits = []
    for number, (name, files) in enumerate(tables.items()):
        family = _fields(_FAMILY, number, _LOG_NUMBER, 0)
        added = _fields(_ADD_FAMILY, name.encode()) if number else b""
        edits.append(family + _fields(_COMPARATOR, _BYTEWISE) + added)
        edits.append(family + b"".join(_new_files(files)))
    next_file = 1 + max((int(file.footer.name.removesuffix(".sst")) for file in every), default=2)
    last = max((file.sequence[1] for file in every), default=0)
    edits.append(
        _fields(_NEXT_FILE_NUMBER, next_file, _LAST_SEQUENCE, last, _MAX_FAMILY, len(families))
    )
    return {
        "CURRENT": f"{MANIFEST}\n".encode(),
        MANIFEST: _log(edits),
        "OPTIONS-000002": (_OPTIONS + "".join(f'[CFOptions "{n}"]\n' for n in tables)).encode(),
        # Without this, rocksdict would take the values for pickles.
        "rocksdict-config.json": b'{"raw_mode":true,"prefix_extractors":{}}',
    }


def files_in(manifest: bytes, folder: Path) -> dict[str, list[Listed]] | None:
    """What `Database.files` says of each family, or None if `small_files` did not write this."""
    families: dict[str, list[Listed]] = {}
    try:
        *edits, _ = _edits(manifest)
        for number, (opening, listing) in enumerate(zip(edits[::2], edits[1::2], strict=True)):
            family = _fields(_FAMILY, number, _LOG_NUMBER, 0)
            start = family + _fields(_COMPARATOR, _BYTEWISE, *[_ADD_FAMILY] * bool(number))
            if not (opening.startswith(start) and listing.startswith(family)):
                return None
            if number:
                name = opening[read_varint(opening, len(start))[1] :].decode()
                families[name] = _listed(listing, len(family), folder)
    except (IndexError, ValueError, struct.error):
        return None
    return families


def _listed(edit: bytes, at: int, folder: Path) -> list[Listed]:
    """The files that `_new_files` gave, in the order in which a read tries them."""
    files = []
    while at < len(edit):
        tag, level = edit[at : at + 2]
        number, at = read_varint(edit, at + 2)
        _, at = read_varint(edit, at)
        first, last = map(int.from_bytes, _BOUNDS.unpack_from(edit, at))
        lowest, at = read_varint(edit, at + _BOUNDS.size)
        highest, at = read_varint(edit, at)
        epoch, end = read_varint(edit, at + 2)
        if (tag, edit[at], edit[end]) != (_NEW_FILE, _EPOCH, _END_OF_FILE) or first > last:
            raise ValueError
        listed, at = Listed(folder / f"{number:06}.sst", first, last, (lowest, highest)), end + 1
        files.append((level, first if level else -epoch, listed))
    return [listed for *_, listed in sorted(files)]


def _edits(log: bytes) -> list[bytes]:
    """The commit's manifest has a checksum of the whole log, so those within it are passed over."""
    edits, at = list[bytes](), 0
    while at < len(log):
        _, size, kind = _LOG_HEADER.unpack_from(log, at)
        piece = log[at + _LOG_HEADER.size : (at := at + _LOG_HEADER.size + size)]
        edits.append(piece if kind in (_WHOLE, _FIRST) else edits.pop() + piece)
        if (left := -at % _LOG_BLOCK_BYTES) < _LOG_HEADER.size:
            at += left
    return edits


def _new_files(files: Files) -> Iterable[bytes]:
    """Files with nothing under them go to the last level. RocksDB orders the others by epoch.

    No two share an epoch. RocksDB may merge a part of a run with newer files, gives the result the
    lowest epoch among them, and stops for good if another file of that epoch overlaps it.
    """
    epochs = {file: epoch for epoch, file in enumerate(sorted(files, key=lambda f: f.run), 1)}
    for cluster in clusters_of(files):
        bottom = {*bottom_of(cluster)}
        for file in cluster:
            # A table has up to a thousand files, and most stay for many commits.
            file.listed_as = file.listed_as or _fields(
                int(file.path.stem), file.size_bytes, *_bounds(file), *file.sequence
            )
            epoch, level = varint(epochs[file]), _BOTTOM_LEVEL if file in bottom else 0
            yield bytes(
                (_NEW_FILE, level, *file.listed_as, _EPOCH, len(epoch), *epoch, _END_OF_FILE)
            )


def _bounds(file: LiveFile) -> tuple[bytes, bytes]:
    """RocksDB puts equal keys in falling order of their number and type, so these hold any."""
    lowest, highest = file.sequence
    return (
        file.first.to_bytes(KEY_BYTES) + (highest << 8 | VALUE).to_bytes(8, "little"),
        file.last.to_bytes(KEY_BYTES) + (lowest << 8 | DELETION).to_bytes(8, "little"),
    )


def _fields(*values: int | bytes) -> bytes:
    return b"".join(varint(v) if isinstance(v, int) else varint(len(v)) + v for v in values)


def _log(edits: Iterable[bytes]) -> bytes:
    """No record reaches across the end of a block, so an edit may take several."""
    log = bytearray()
    for edit in edits:
        rest, kinds = memoryview(edit), (_WHOLE, _FIRST)
        while rest:
            if (left := -len(log) % _LOG_BLOCK_BYTES) < _LOG_HEADER.size:
                log, left = log + bytes(left), _LOG_BLOCK_BYTES
            piece, rest = rest[: left - _LOG_HEADER.size], rest[left - _LOG_HEADER.size :]
            kind, kinds = kinds[bool(rest)], (_LAST, _MIDDLE)
            checksum = _checksum(np.frombuffer(bytearray([kind]) + piece, np.uint8))
            log += _LOG_HEADER.pack(checksum, len(piece), kind) + piece
    return bytes(log)


def _crc32c_table() -> Any:
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    return table


_CRC32C = _crc32c_table()


@kernel
def _checksum(data: Bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF  # it is stored rotated
