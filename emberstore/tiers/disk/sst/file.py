"""One of RocksDB's table files: what is held in memory to search it, and how that is read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberstore._base.files import drop_from_page_cache
from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes
from emberstore.tiers.disk.keys import Space
from emberstore.tiers.disk.sst import format
from emberstore.tiers.disk.sst.format import SIZE_BITS, SLACK_BYTES, TRAILER_BYTES

IndexEntries: TypeAlias = NDArray[np.uint64]

_SMALLEST_ENTRY_BYTES = 9
_BLOCKS_PER_CHECK = 256
_LARGEST_PAGE_BYTES = 2 << 20


class Unreadable(Exception):
    """The file is damaged, or is not laid out as expected."""


class Damaged(Unreadable):
    """A block is cut short or does not have its checksum."""


class LiveFile(NamedTuple):
    """A file as RocksDB lists it."""

    path: Path
    size_bytes: int
    run: int  # files of one run do not overlap
    first_key: bytes
    last_key: bytes


class Filters(NamedTuple):
    entries: IndexEntries
    data: Bytes


class SstFile:
    """The top level of the index and of the filters is always held: a few bytes for each MB."""

    def __init__(self, listed: LiveFile, *, direct_io: bool = False) -> None:
        self.listed, self._direct_io = listed, direct_io
        self.filters: Filters | None = None
        self.index: IndexEntries | None = None  # of the data blocks
        self.c_path = np.frombuffer(os.fsencode(listed.path) + b"\0", np.uint8)
        footer_at = listed.size_bytes - format.FOOTER_BYTES
        footer = format.parse_footer(self._read(footer_at, listed.size_bytes).tobytes())
        if footer is None:
            raise Unreadable
        self.salt, names_bytes = footer
        names = self._block((footer_at - TRAILER_BYTES - names_bytes) << SIZE_BITS | names_bytes)
        handles = self.named_blocks = format.handles_by_name(names.tobytes()) or {}
        if format.FILTERS not in handles or format.INDEX not in handles:
            raise Unreadable
        self.filter_blocks = self._decoded(_entry_of(handles[format.FILTERS]))
        self.index_blocks = self._decoded(_entry_of(handles[format.INDEX]))
        self.filter_bytes = _total_bytes(self.filter_blocks)
        self.index_bytes = _total_bytes(self.index_blocks)  # decoded, it takes about the same
        self._try_filter(listed.first_key)
        self._try_filter(listed.last_key)

    @classmethod
    def at(cls, path: Path) -> "SstFile":
        """A file on its own, whose keys are not known: for checks, not for searches."""
        end = bytes([Space.END])
        return cls(LiveFile(path, path.stat().st_size, 0, end, end))

    def load_filters(self) -> None:
        data, entries = self._blocks(self.filter_blocks)
        if not _all_bloom(data, entries):
            raise Unreadable
        self.filters = Filters(entries, data)

    def load_index(self) -> None:
        self.index = self._decoded(self.index_blocks)
        self.index_bytes = self.index.nbytes

    def data_blocks(self, space: Space, piece_bytes: int) -> Iterator[tuple[Bytes, IndexEntries]]:
        """As `_blocks` gives them, in pieces of about that size, from where a space starts."""
        top = self._decoded(_entry_of(self.named_blocks[format.INDEX]), space)
        for index_block in _from_start_of_space(top):
            entries = _from_start_of_space(self._decoded(index_block[None], space))
            count = max(1, len(entries) * piece_bytes // _total_bytes(entries))
            for start in range(0, len(entries), count):
                yield self._blocks(entries[start : start + count])

    def check_all_blocks(self) -> None:
        """This includes the blocks that no scan reads, and whose damage a lookup gets round."""
        for handle in self.named_blocks.values():
            self._block(handle)
        for entries in (self.filter_blocks, self._decoded(self.index_blocks)):
            for start in range(0, len(entries), _BLOCKS_PER_CHECK):
                self._blocks(entries[start : start + _BLOCKS_PER_CHECK])

    def _try_filter(self, key: bytes) -> None:
        """A filter that was built another way would hide rows, so try a key that it must hold."""
        if key[0] == Space.RECORD:
            rank = np.uint64(int.from_bytes(key[1:]))
            at = min(int(self.filter_blocks[:, 0].searchsorted(rank)), len(self.filter_blocks) - 1)
            if not _holds(self._block(int(self.filter_blocks[at, 1])), rank):
                raise Unreadable

    def _block(self, handle: int) -> Bytes:
        if handle < 0:
            raise Unreadable
        data, _ = self._blocks(_entry_of(handle))
        return data[: handle & (1 << SIZE_BITS) - 1]

    def _blocks(self, entries: IndexEntries) -> tuple[Bytes, IndexEntries]:
        """Blocks that follow each other, checked, and their entries with offsets into them."""
        start = int(entries[0, 1]) >> SIZE_BITS
        stop = start + _total_bytes(entries)
        if stop > self.listed.size_bytes:
            raise Unreadable
        data, moved = self._read(start, stop), entries.copy()
        moved[:, 1] -= np.uint64(start << SIZE_BITS)
        if not _all_whole(data, moved, start, self.salt):
            raise Damaged("a file is damaged")
        return data, moved

    def _decoded(self, index_blocks: IndexEntries, space: Space = Space.RECORD) -> IndexEntries:
        data, moved = self._blocks(index_blocks)
        entries = np.empty((len(data) // _SMALLEST_ENTRY_BYTES, 2), np.uint64)
        if (count := _decode_all(data, moved, entries, int(space))) < 0:
            raise Unreadable
        return entries[:count].copy()

    def _read(self, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start + SLACK_BYTES, np.uint8)
        data[-SLACK_BYTES:] = 0
        with self.listed.path.open("rb") as file:
            file.seek(start)
            if file.readinto(data[: stop - start].data) != stop - start:
                raise Damaged("a file is damaged")
            if self._direct_io:
                # Only whole pages go, so this reaches back over those that the last piece left.
                first = start - start % _LARGEST_PAGE_BYTES
                drop_from_page_cache(file, first, stop - first)
        return data


def _entry_of(handle: int) -> IndexEntries:
    return np.array([[0, handle]], np.uint64)


def _from_start_of_space(entries: IndexEntries) -> IndexEntries:
    """Blocks of earlier spaces have rank 0, and so may the block with the space's first key."""
    later = np.flatnonzero(entries[:, 0])
    return entries[max(0, later[0] - 1) if len(later) else -1 :]


def _total_bytes(entries: IndexEntries) -> int:
    sizes = entries[:, 1] & np.uint64((1 << SIZE_BITS) - 1)
    return int(sizes.sum()) + TRAILER_BYTES * len(entries)


@kernel
def _all_whole(data: Bytes, entries: IndexEntries, start: int, salt: int) -> bool:
    end = 0
    for i in range(len(entries)):
        offset, size = format.unpacked(address(entries, i))
        if offset != end or not format.is_whole(address(data, offset), size, start + offset, salt):
            return False
        end = offset + size + TRAILER_BYTES
    return True


@kernel
def _decode_all(data: Bytes, index_blocks: IndexEntries, entries: IndexEntries, space: int) -> Any:
    count = 0
    for i in range(len(index_blocks)):
        offset, size = format.unpacked(address(index_blocks, i))
        added = format.decode_index(address(data, offset), size, entries[count:], space)
        if added < 0:
            return -1
        count += added
    return count


@kernel
def _all_bloom(data: Bytes, entries: IndexEntries) -> bool:
    for i in range(len(entries)):
        offset, size = format.unpacked(address(entries, i))
        if not format.is_bloom_filter(address(data, offset), size):
            return False
    return True


@kernel
def _holds(bloom_filter: Bytes, rank: Any) -> bool:
    block, size, hashed = (
        np.int64(bloom_filter.ctypes.data),
        len(bloom_filter),
        format.filter_hash(format.RECORD, rank),
    )
    return format.is_bloom_filter(block, size) and format.may_hold(
        format.filter_line(block, size, hashed), format.filter_probes(block, size), hashed
    )
