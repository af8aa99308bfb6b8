"""Guards against what RocksDB does not notice: replaced files, a damaged list of them, and forks.

Its background threads belong to the process, and a forked child inherits none of them. The child's
copy of RocksDB believes that they exist. It would wait on them for ever at its first flush, and
crash when it joins them at exit.
"""

import contextlib
import ctypes
import os
import threading
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Bytes
from emberstore._base.threads import skip_destructors_at_exit
from emberstore.errors import CorruptionError, StorageError
from emberstore.format.manifest import FooterEntry
from emberstore.tiers.disk.sst.format import FOOTER_BYTES, FOOTER_END

_LOG_BLOCK_BYTES = 1 << 15
_LOG_HEADER_BYTES = 7  # a record's checksum, its length and its type
_ENDS_AN_ENTRY = (1, 4)  # the types of a whole entry and of its last piece

_threads_started = False
_threads_lost = False


def footer_entry(path: Path) -> FooterEntry:
    """A table file's footer holds a number that is drawn for each file and enters the checksum of
    every block. So it stands for the whole file, which a commit has no time to read."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        footer = os.pread(file.fileno(), FOOTER_BYTES, max(0, size - FOOTER_BYTES))
    if not footer.endswith(FOOTER_END):
        raise CorruptionError(f"{path.resolve()} is damaged: it does not end as a table does")
    return FooterEntry(path.name, size, None, zlib.crc32(footer))


class Checksums:
    """The footers of an open database's table files, so that none is replaced unnoticed.

    RocksDB goes on reading a file that it has open, but searches and commits go by its name.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, FooterEntry] = {}
        self._lock = threading.Lock()
        self.update()

    def update(self) -> None:
        """Note the files that are new, and forget those that are gone."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            names = {name for name in os.listdir(self._folder) if name.endswith(".sst")}
            for name in self._files.keys() - names:
                del self._files[name]
            for name in names - self._files.keys():
                # A merge may be writing it still, or have just removed it.
                with contextlib.suppress(CorruptionError, FileNotFoundError):
                    self._files[name] = footer_entry(self._folder / name)

    def check(self, path: Path) -> None:
        """`path` is one of the database's files, or a link to one."""
        found = footer_entry(path)
        with self._lock:
            if self._files.setdefault(path.name, found) != found:
                raise CorruptionError(
                    f"{(self._folder / path.name).resolve()} is damaged, or another file has "
                    "taken its place"
                )


def _crc32c_table() -> Any:
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * 0x82F63B78
    return table


_CRC32C = _crc32c_table()


@kernel
def is_whole_log(log: Bytes) -> bool:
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
        if ((crc >> 15 | crc << 17) + 0xA282EAD8 ^ header) & 0xFFFFFFFF:  # it is stored rotated
            return False
        at = end
    return at == len(log) and kind in _ENDS_AN_ENTRY


def before_opening(*, read_only: bool) -> None:
    """Refuse a writer in a process that has lost RocksDB's threads to a fork."""
    global _threads_started
    if _threads_lost and not read_only:
        raise StorageError(
            "this process was forked from one that had opened a store, so it can open stores only "
            'with read_only=True; to write, start it with multiprocessing\'s "spawn" method'
        )
    _threads_started = True


def keep_for_ever(*handles: object) -> None:
    """Keep objects alive even through the end of the interpreter, which empties every list."""
    for handle in handles:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


def _in_child() -> None:
    global _threads_lost
    if _threads_started and not _threads_lost:
        _threads_lost = True
        skip_destructors_at_exit()


os.register_at_fork(after_in_child=_in_child)
