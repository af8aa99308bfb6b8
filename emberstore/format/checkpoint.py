"""The files of a RocksDB checkpoint, as a commit's manifest lists them."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from emberstore._base import checks
from emberstore._base.files import FileEntry
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes
from emberstore.errors import CorruptionError

_FOOTER_BYTES = 53
_TABLE_MAGIC = bytes.fromhex("f7cff485b741e288")
_LOG_BLOCK_BYTES = 1 << 15
_LOG_HEADER_BYTES = 7  # a record's checksum, its length and its type
_ENDS_AN_ENTRY = (1, 4)  # the types of a whole entry and of its last piece


@dataclass(frozen=True)
class TableFile(FileEntry):
    """One of RocksDB's tables, known by its footer.

    The footer holds a number that is drawn for each file and enters the checksum of every block.
    So it stands for the whole file, which a commit has no time to read.
    """

    footer_crc32: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("a footer's checksum", self.footer_crc32, 0, 2**32 - 1)

    @classmethod
    def at(cls, path: Path) -> Self:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            footer = os.pread(file.fileno(), _FOOTER_BYTES, max(0, size - _FOOTER_BYTES))
        if not footer.endswith(_TABLE_MAGIC):
            raise CorruptionError(f"{path.resolve()} is damaged: it does not end as a table does")
        return cls(path.name, size, None, zlib.crc32(footer))

    def check(self, folder: Path) -> None:
        self.check_size(folder)
        if self.at(folder / self.name) != self:
            raise CorruptionError(
                f"{folder / self.name} is damaged, or another file has taken its place"
            )


def describe(path: Path) -> FileEntry:
    """The entry for a file of a new checkpoint."""
    if path.suffix == ".sst":
        return TableFile.at(path)
    data = bytearray(path.read_bytes())
    # RocksDB copies its list of files unread, and takes damage near its end for a stop in
    # mid-write. A checksum given to it now would make an older list pass for this commit's.
    if path.name.startswith("MANIFEST-") and not _is_whole_log(np.frombuffer(data, np.uint8)):
        raise CorruptionError(
            f"RocksDB's {path.name} was damaged while the store was open, so nothing was "
            "committed; reopen the store, or roll it back"
        )
    return FileEntry.of(path.name, memoryview(data))


def _crc32c_table() -> Any:
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    return table


_CRC32C = _crc32c_table()


@kernel
def _is_whole_log(log: Bytes) -> bool:
    """Whether each record has its checksum, and the last one ends both an entry and the file."""
    at, kind = 0, 0
    while at < len(log):
        left_in_block = _LOG_BLOCK_BYTES - at % _LOG_BLOCK_BYTES
        if left_in_block < _LOG_HEADER_BYTES:
            at += left_in_block
            continue
        if at + _LOG_HEADER_BYTES > len(log):
            return False
        header = 0
        for i in range(_LOG_HEADER_BYTES):
            header |= np.int64(log[at + i]) << 8 * i  # type: ignore[assignment]
        kind, end = header >> 48, at + _LOG_HEADER_BYTES + (header >> 32 & 0xFFFF)
        if end > len(log):
            return False
        crc = 0xFFFFFFFF
        for i in range(at + _LOG_HEADER_BYTES - 1, end):
            crc = _CRC32C[(crc ^ log[i]) & 0xFF] ^ crc >> 8
        crc ^= 0xFFFFFFFF
        if ((crc >> 15 | crc << 17) + 0xA282EAD8 ^ header) & 0xFFFFFFFF:  # stored rotated
            return False
        at = end
    return at == len(log) and kind in _ENDS_AN_ENTRY
