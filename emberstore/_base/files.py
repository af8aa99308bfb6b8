"""Files that are durable once written, and checked before they are trusted."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from emberstore._base import checks, interrupts
from emberstore.errors import CorruptionError, EmberstoreError, StorageError

_PLAIN_NAME = re.compile(r"[0-9A-Za-z_][0-9A-Za-z_.-]{0,199}")
_sync_file_range, _START_WRITING = getattr(ctypes.CDLL(None), "sync_file_range", None), 2


@dataclass(frozen=True)
class FileEntry:
    """A file as a manifest lists it. Its name cannot lead out of its folder."""

    name: str
    size: int
    crc32: int | None  # RocksDB's tables have None, since each block has its own checksum.

    def __post_init__(self) -> None:
        if not _PLAIN_NAME.fullmatch(self.name):
            raise ValueError(f"{checks.show(self.name)} is not a plain file name")
        checks.integer("a file's size", self.size, 0)

    @classmethod
    def of(cls, name: str, data: bytes | memoryview) -> "FileEntry":
        return cls(name, len(data), zlib.crc32(data))

    def check_size(self, folder: Path) -> None:
        path = folder / self.name
        if path.is_symlink():
            raise CorruptionError(
                f"{path} is a link, which could lead anywhere; copy the file here"
            )
        if not path.is_file():
            raise CorruptionError(f"{path} is missing")
        size = path.stat().st_size
        if size != self.size:
            raise CorruptionError(f"{path} is damaged: it has {size} bytes, not {self.size}")

    def read(self, folder: Path) -> memoryview:
        self.check_size(folder)
        data = np.empty(self.size, np.uint8).data  # NumPy's huge pages save many page faults.
        with (folder / self.name).open("rb") as file:
            data = data[: file.readinto(data)]
        self._check_sum(folder, data)
        return data

    def read_bytes(self, folder: Path) -> bytes:
        """As `bytes(self.read(folder))`, without that copy, which would hold the GIL."""
        self.check_size(folder)
        with (folder / self.name).open("rb") as file:
            self._check_sum(folder, data := file.read(self.size))
        return data

    def check(self, folder: Path) -> None:
        if self.crc32 is None:
            self.check_size(folder)
        else:
            self.read(folder)

    def _check_sum(self, folder: Path, data: bytes | memoryview) -> None:
        if zlib.crc32(data) != self.crc32:
            raise CorruptionError(f"{folder / self.name} is damaged: its checksum does not match")


def drop_from_page_cache(file: BinaryIO, start: int = 0, size: int = 0) -> None:
    """Free a file's cached pages, where the system can. Only pages that are synced are freed."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def start_writing_back(file: BinaryIO) -> None:
    """Have the disk start on what was written so far, where the system can. It promises nothing."""
    if _sync_file_range:
        _sync_file_range(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)


def write_synced(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        _sync_descriptor(file.fileno())


def sync(path: Path | str) -> None:
    """Make a file's bytes, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def remove_tree(path: Path, *, ignore_errors: bool = False) -> None:
    # Ctrl-C can make `rmtree` close a descriptor twice, and so another thread's file.
    with interrupts.deferred:
        shutil.rmtree(path, ignore_errors=ignore_errors)


def make_folders(path: Path) -> None:
    """Create a folder and its parents so that they survive a power cut."""
    if not path.is_dir():
        make_folders(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync_way_to(path: Path) -> None:
    """Make a name durable, and those of all folders above it, which anyone may just have made."""
    sync(path.parent)
    for folder in path.parent.resolve().parents:
        try:
            sync(folder)
        except OSError as error:  # A folder may be unreadable, or on a read-only filesystem.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS):
                raise


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


@contextlib.contextmanager
def storage_errors(doing: str, *, but: tuple[type[OSError], ...] = ()) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what was being done, except those in `but`."""
    try:
        yield
    except EmberstoreError:
        raise
    except OSError as error:
        if isinstance(error, but):
            raise
        raise StorageError(f"cannot {doing}: {error}") from error


def new_id() -> str:
    return secrets.token_hex(16)
