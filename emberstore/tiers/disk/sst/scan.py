"""All of one space in a table's files, merged in the order of the ids by kernels without the GIL.

Each run is read a piece at a time, and a piece is decoded into a list of entries. An entry is three
int64: a key's rank, the address of its value, and that value's size or `DELETED`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from emberstore._base.intrinsics import address, load64
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Ints
from emberstore.tiers.disk.keys import Space
from emberstore.tiers.disk.sst import format
from emberstore.tiers.disk.sst.file import IndexEntries, LiveFile, SstFile, Unreadable
from emberstore.tiers.disk.sst.format import DELETED, MAX_RANK, UNREADABLE
from emberstore.tiers.disk.sst.search import Found, deliver

# The runs share this much by their sizes, within bounds for each. A larger piece would have left
# the processor's cache by the time that it is merged.
_PIECES_BYTES, _MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 2 << 20, 32 << 10, 512 << 10
_ENTRY_BYTES = 24
_FULL = -1


def scan(
    listing: Sequence[LiveFile],
    space: Space,
    open_file: Callable[[LiveFile], SstFile],
    room: Callable[[], Found],
) -> Iterator[Found]:
    """The newest value of each id that is not deleted, in as many of `room()` as that takes.

    `listing` has the newest run first. Anything wrong with a file raises `Unreadable` or `OSError`.
    """
    files_of: dict[int, list[LiveFile]] = {}
    for file in listing:
        if file.first_key[0] <= space <= file.last_key[0]:
            files_of.setdefault(file.run, []).append(file)
    total_bytes = sum(file.size_bytes for files in files_of.values() for file in files)
    runs = []
    for files in files_of.values():
        share = _PIECES_BYTES * sum(file.size_bytes for file in files) // total_bytes
        piece_bytes = min(max(share, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        runs.append(_pieces(map(open_file, files), space, piece_bytes))
    spans, found = np.zeros((len(runs), 2), np.int64), room()
    while runs:
        outcome = _merge(spans, found)
        if outcome == UNREADABLE:
            raise Unreadable("a record has the wrong size")
        if outcome == _FULL:
            yield found
            found = room()
        elif (span := next(runs[outcome], None)) is not None:
            spans[outcome] = span
        else:
            del runs[outcome]
            spans = np.delete(spans, outcome, axis=0)
    if found.counts.any():
        yield found


def _pieces(files: Iterator[SstFile], space: Space, piece_bytes: int) -> Iterator[tuple[int, int]]:
    """Where the entries of each piece of a run start and end. They last until the next piece."""
    key, last = np.zeros(16, np.uint8), np.zeros(2, np.uint64)
    for file in files:
        for data, blocks in file.data_blocks(space, piece_bytes):
            entries = np.empty((len(data) // format.SMALLEST_ENTRY_BYTES, 3), np.int64)
            if (count := _decode(data, blocks, int(space), key, last, entries)) < 0:
                raise Unreadable
            if count:
                yield entries.ctypes.data, entries.ctypes.data + _ENTRY_BYTES * count
            if key[0] > space:
                return


@kernel
def _decode(data: Bytes, blocks: IndexEntries, space: int, key: Bytes, last: Any, out: Ints) -> Any:
    """List the entries of one space. Returns their number, or `UNREADABLE`.

    `key` is left as the last key that was read. `last` has the run's highest rank so far, and
    whether there is one.
    """
    count = 0
    for i in range(len(blocks)):
        offset, size = format.unpacked(address(blocks, i))
        at = address(data, offset)
        end = at + size - 4 - 4 * format.entry_count(at, size)
        while at < end:
            at, value_bytes = format.next_entry(at, end, key)
            if value_bytes == UNREADABLE:
                return UNREADABLE
            if key[0] > space:
                return count
            if key[0] == space:
                rank = format.rank_in(key)
                if last[1] and rank <= last[0]:
                    return UNREADABLE
                last[0], last[1] = rank, 1
                out[count, 0], out[count, 1], out[count, 2] = np.int64(rank), at, value_bytes
                count += 1
            at += max(value_bytes, 0)
        if at != end:
            return UNREADABLE
    return count


@kernel
def _merge(spans: Ints, found: Found) -> Any:
    """Deliver entries in order, and move the start of each run's span past those that are done.

    Returns the run whose span is used up, or `_FULL`, or `UNREADABLE`.
    """
    room = len(found.rows) - found.counts[0] - found.counts[1]
    while room:
        # The run with the lowest rank can go on until it meets the lowest of the others.
        best, lowest, bound = -1, MAX_RANK, MAX_RANK
        for run in range(len(spans)):
            if best >= 0 and spans[run, 0] < spans[run, 1] and load64(spans[run, 0]) == lowest:
                spans[run, 0] += _ENTRY_BYTES  # a newer run has this id too
            if spans[run, 0] == spans[run, 1]:
                return run
            rank = load64(spans[run, 0])
            if best < 0 or rank < lowest:
                best, lowest, bound = run, rank, lowest
            else:
                bound = min(bound, rank)
        at, end = spans[best, 0], spans[best, 1]
        while True:
            size = np.int64(load64(at + 16))
            if size != DELETED:
                if not deliver(found, np.int64(load64(at + 8)), size):
                    return UNREADABLE
                room -= 1
            at += _ENTRY_BYTES
            if at == end or not room or load64(at) >= bound:
                break
        spans[best, 0] = at
    return _FULL
