"""One of RocksDB's table files: what is held in memory to search it, and how that is read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberstore._base.files import drop_from_page_cache
from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Ints
from emberstore.tiers.disk.keys import Space, rank_of, space_of
from emberstore.tiers.disk.sst import format, times
from emberstore.tiers.disk.sst.format import SIZE_BITS, SLACK_BYTES, TRAILER_BYTES

IndexEntries: TypeAlias = NDArray[np.uint64]

_SMALLEST_ENTRY_BYTES = 9
_BLOCKS_PER_CHECK = 256
_LARGEST_PAGE_BYTES = 2 << 20
_TAIL_BYTES = 4096
_NOTHING = np.empty(0, np.uint8)


class Unreadable(Exception):
    """The file is not laid out as expected."""

    def __init__(self, path: Path, why: str = "it is not laid out as a table is") -> None:
        # A reader goes through links in a temporary folder, whose name would help nobody.
        super().__init__(f"{path.resolve()} is damaged: {why}")


class Damaged(Unreadable):
    """A block is cut short or does not have its checksum."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "a checksum does not match")


class Filters(NamedTuple):
    entries: IndexEntries
    data: Bytes


class SstFile:
    """The top level of the index and of the filters is always held: a few bytes for each MB."""

    def __init__(self, path: Path, *, direct_io: bool = False, space: Space = Space.RECORD) -> None:
        """`space` is the one that it can be searched for."""
        self._space = space
        self._size_bytes, self._direct_io = os.stat(path).st_size, direct_io
        self.filters: Filters | None = None
        self.index: IndexEntries | None = None  # of the data blocks
        self._set_path(path)
        # All that is read here lies together, so one read spares a table's many files four each.
        self._tail = _NOTHING
        self._tail = self._read(max(0, self._size_bytes - _TAIL_BYTES), self._size_bytes)
        footer_at = self._size_bytes - format.FOOTER_BYTES
        footer = format.parse_footer(self._read(footer_at, self._size_bytes).tobytes())
        if footer is None:
            raise Unreadable(path)
        self.salt, names_bytes = footer
        names = self._block((footer_at - TRAILER_BYTES - names_bytes) << SIZE_BITS | names_bytes)
        handles = self.named_blocks = format.handles_by_name(names.tobytes()) or {}
        if not {format.FILTERS, format.INDEX, format.PROPERTIES} <= handles.keys():
            raise Unreadable(path)
        self.filter_blocks = self._decoded(_entry_of(handles[format.FILTERS]))
        self.index_blocks = self._decoded(_entry_of(handles[format.INDEX]))
        self.filter_bytes = _total_bytes(self.filter_blocks)
        self.index_bytes = _total_bytes(self.index_blocks)  # decoded, it takes about the same
        self._tail = _NOTHING

    @property
    def has_times(self) -> bool:
        return times.TIMES in self.named_blocks

    def at(self, path: Path) -> Self:
        """The same file under another path. The two share the memory that this one holds now."""
        twin = object.__new__(type(self))  # `copy.copy` takes five times as long
        vars(twin).update(vars(self))
        twin._set_path(path)
        return twin

    def count_deletions(self) -> int:
        return format.deletions_in(self._block(self.named_blocks[format.PROPERTIES]).tobytes())

    def load_filters(self) -> None:
        data, entries = self._blocks(self.filter_blocks)
        if not _all_bloom(data, entries):
            raise Unreadable(self.path)
        self.filters = Filters(entries, data)

    def load_index(self) -> None:
        self.index = self._decoded(self.index_blocks)
        self.index_bytes = self.index.nbytes

    def data_blocks(self, space: Space, rank: int) -> Iterator[IndexEntries]:
        """Their entries, some at a time, from where a key would be."""
        if space == self._space and (index := self.index) is not None:
            yield _starting_at(rank, index)
            return
        top = self._decoded(_entry_of(self.named_blocks[format.INDEX]), space)
        for index_block in _starting_at(rank, top):
            yield _starting_at(rank, self._decoded(index_block[None], space))

    def check_blocks(self, entries: IndexEntries) -> None:
        for start in range(0, len(entries), _BLOCKS_PER_CHECK):
            self._blocks(entries[start : start + _BLOCKS_PER_CHECK])

    def done_with(self, start: int, stop: int) -> None:
        """With direct I/O, drop from the page cache what was read through it."""
        if self._direct_io:
            with self.path.open("rb", buffering=0) as file:
                # Only whole pages go, so this reaches back over those that the last piece left.
                first = start - start % _LARGEST_PAGE_BYTES
                drop_from_page_cache(file, first, stop - first)

    def time_blocks(self, start: int = -(2**63), stop: int = 2**63) -> list[tuple[int, int]]:
        """The first time and the handle of each block of the time index that meets this span."""
        listing = self._items(self.named_blocks[times.TIMES], times.LISTED).view(times.LISTED)
        meeting = listing[(listing["first"] < stop) & (listing["last"] >= start)]
        return [(first, handle) for first, _, handle in meeting.tolist()]

    def seen_between(self, block: tuple[int, int], start: int, stop: int) -> Ints:
        return times.ids_between(self._items(block[1], times.ENTRY), block[0], start, stop)

    def check_all_blocks(self) -> None:
        """This includes the blocks that no scan reads."""
        timed = [handle for _, handle in self.time_blocks()] if self.has_times else []
        for handle in (*self.named_blocks.values(), *timed):
            self._block(handle)
        self.check_blocks(self.filter_blocks)
        self.check_blocks(self._decoded(self.index_blocks))

    def try_filter(self, key: int) -> None:
        """A filter that was built another way would hide rows, so try a key that it must hold."""
        if space_of(key) == Space.RECORD:
            rank = np.uint64(rank_of(key))
            at = min(int(self.filter_blocks[:, 0].searchsorted(rank)), len(self.filter_blocks) - 1)
            if not _holds(self._block(int(self.filter_blocks[at, 1])), rank):
                raise Unreadable(self.path)

    def _set_path(self, path: Path) -> None:
        self.path, self._name = path, os.fsencode(path)
        self.c_path = np.frombuffer(self._name + b"\0", np.uint8)

    def _items(self, handle: int, dtype: np.dtype[np.void]) -> Bytes:
        if len(block := self._block(handle)) % dtype.itemsize:
            raise Unreadable(self.path)
        return block

    def _block(self, handle: int) -> Bytes:
        if handle < 0:
            raise Unreadable(self.path)
        data, _ = self._blocks(_entry_of(handle))
        return data[: handle & (1 << SIZE_BITS) - 1]

    def _blocks(self, entries: IndexEntries) -> tuple[Bytes, IndexEntries]:
        """Blocks that follow each other, checked, and their entries with offsets into them."""
        start = entries.item(1) >> SIZE_BITS
        data, moved = self._read(start, start + _total_bytes(entries)), entries.copy()
        if not _all_whole(data, moved, start, self.salt):
            raise Damaged(self.path)
        return data, moved

    def _decoded(self, index_blocks: IndexEntries, space: Space | None = None) -> IndexEntries:
        space = self._space if space is None else space
        data, moved = self._blocks(index_blocks)
        entries = np.empty((len(data) // _SMALLEST_ENTRY_BYTES, 2), np.uint64)
        if (count := _decode_all(data, moved, entries, int(space))) < 0:
            raise Unreadable(self.path)
        return entries[:count].copy()

    def _read(self, start: int, stop: int) -> Bytes:
        if start < 0 or stop > self._size_bytes:
            raise Unreadable(self.path)
        if (before := self._size_bytes + SLACK_BYTES - len(self._tail)) <= start:
            return self._tail[start - before : stop - before + SLACK_BYTES]
        data = np.empty(stop - start + SLACK_BYTES, np.uint8)
        data[-SLACK_BYTES:] = 0
        descriptor = os.open(self._name, os.O_RDONLY)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            if os.readv(descriptor, [data[: stop - start].data]) != stop - start:
                raise Damaged(self.path)
        finally:
            os.close(descriptor)
        self.done_with(start, stop)
        return data


def _entry_of(handle: int) -> IndexEntries:
    return np.array([[0, handle]], np.uint64)


def _starting_at(rank: int, entries: IndexEntries) -> IndexEntries:
    """Blocks of earlier spaces have rank 0, and so may the block with the space's first key."""
    later = np.flatnonzero(entries[:, 0] > np.uint64(rank))
    return entries[max(0, later[0] - 1) if len(later) else -1 :]


@kernel
def _total_bytes(entries: IndexEntries) -> int:
    total = 0
    for i in range(len(entries)):
        total += format.unpacked(address(entries, i))[1] + TRAILER_BYTES
    return total


@kernel
def _all_whole(data: Bytes, entries: IndexEntries, start: int, salt: int) -> bool:
    """It also makes the entries' offsets count from `start`."""
    end = 0
    for i in range(len(entries)):
        entries[i, 1] -= np.uint64(start << SIZE_BITS)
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
