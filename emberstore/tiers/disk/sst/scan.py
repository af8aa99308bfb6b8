"""All of one space in some runs, merged in the order of the ids by kernels without the GIL.

Each run is read a piece at a time, and a piece is decoded into a list of entries. An entry is three
int64: a key's rank, the address of its value, and that value's size, which is 0 for a deletion.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address, close_file, load64, open_file, pread
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bytes, Ints
from emberstore.tiers.disk.keys import Entries, Space
from emberstore.tiers.disk.sst import format
from emberstore.tiers.disk.sst.file import IndexEntries, SstFile, Unreadable
from emberstore.tiers.disk.sst.format import MAX_RANK, SIGN, SLACK_BYTES, TRAILER_BYTES, UNREADABLE

# A larger piece would have left the processor's cache by the time that it is merged.
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 32 << 10, 512 << 10
_BATCH_BYTES = 2 << 20  # a batch ends once it has used up this much of the pieces
_ENTRY_BYTES = 24
_FULL = -1
_READING = os.O_RDONLY | os.O_CLOEXEC


class Run(NamedTuple):
    files: Iterable[SstFile]  # in the order of their keys
    size_bytes: int


class MergingScan(NamedTuple):
    space: Space
    batch: int  # the most entries in one
    memory_bytes: int = 2 << 20  # for the pieces, which the runs share by their sizes
    deletions: bool = False  # whether to give these too
    lowest_rank: int = 0  # entries below it may be missing or out of date
    count_bytes: Callable[[int], None] = lambda _: None  # is told of each piece that is read

    def of(self, runs: Sequence[Run]) -> Iterator[Entries]:
        """The newest entry of each id, given the newest run first. A batch may be empty."""
        total_bytes = sum(run.size_bytes for run in runs)
        sources = [self._pieces(run, run.size_bytes / total_bytes) for run in runs]
        spans, pieces = np.zeros((len(runs), 2), np.int64), [np.empty(0, np.uint8) for _ in runs]
        tree, last = np.empty((4 * len(runs), 2), np.uint64), np.zeros(2, np.uint64)
        while sources:
            out, count, used, used_bytes = np.empty((3, self.batch), np.int64), 0, [], 0
            while sources and used_bytes < _BATCH_BYTES:
                run, count = _merge(spans, tree, last, out, count, self.deletions)
                if run == _FULL:
                    break
                used.append(pieces[run])
                used_bytes += len(pieces[run])
                if piece := next(sources[run], None):
                    pieces[run], spans[run] = piece
                else:
                    del sources[run], pieces[run]
                    spans = np.delete(spans, run, axis=0)
            ids, addresses, sizes = out[:, :count]
            yield Entries(self.space, ids, addresses, sizes, used + pieces)

    def _pieces(self, run: Run, share: float) -> Iterator[tuple[Bytes, tuple[int, int]]]:
        """Each piece, and where its entries start and end. These last until the next piece."""
        piece_bytes = min(max(int(share * self.memory_bytes), _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        key, last, entries = np.zeros(16, np.uint8), np.zeros(2, np.uint64), _room_for(piece_bytes)
        space = int(self.space)
        for file in run.files:
            for blocks in file.data_blocks(self.space, self.lowest_rank):
                while len(blocks):
                    taken, start, size = _next_piece(blocks, piece_bytes)
                    piece, blocks = blocks[:taken], blocks[taken:]
                    data = np.empty(size + SLACK_BYTES, np.uint8)
                    if size > piece_bytes:
                        entries = _room_for(size)
                    span = _load(file.c_path, file.salt, piece, data, space, key, last, entries)
                    if span[0] == UNREADABLE:
                        file.check_blocks(piece)  # this knows the cause, if the read failed
                        raise Unreadable(file.path)
                    file.done_with(start, start + size)
                    self.count_bytes(size)
                    if span[0] < span[1]:
                        yield data, span
                    if key[0] > space:
                        return


def _room_for(piece_bytes: int) -> Ints:
    return np.empty((piece_bytes // format.SMALLEST_ENTRY_BYTES + 1, 3), np.int64)


@kernel
def _next_piece(blocks: IndexEntries, piece_bytes: int) -> Any:
    """How many blocks fit in a piece, but at least one, where they start, and their bytes."""
    count = total = 0
    while count < len(blocks):
        size = format.unpacked(address(blocks, count))[1] + TRAILER_BYTES
        if count and total + size > piece_bytes:
            break
        count, total = count + 1, total + size
    return count, format.unpacked(address(blocks, 0))[0], total


@kernel
def _load(
    path: Bytes, salt: int, blocks: Any, data: Bytes, space: int, key: Bytes, last: Any, out: Ints
) -> Any:
    """Read and check blocks, and list the entries of one space. Returns where that list starts
    and ends, or `UNREADABLE` twice.

    `key` is left as the last key that was read. `last` has the run's highest rank so far, and
    whether there is one.
    """
    start, size = format.unpacked(address(blocks, 0))[0], len(data) - SLACK_BYTES
    descriptor = open_file(address(path, 0), _READING)
    if descriptor < 0:
        return UNREADABLE, UNREADABLE
    got = pread(descriptor, address(data, 0), size, start)
    close_file(descriptor)
    count, block = 0 if got == size else UNREADABLE, address(data, 0)
    for i in range(len(blocks)):
        offset, size = format.unpacked(address(blocks, i))
        follows = count >= 0 and offset - start == block - address(data, 0)
        if not (follows and format.is_whole(block, size, offset, salt)):
            return UNREADABLE, UNREADABLE
        if key[0] <= space:
            count = _decode(block, size, space, key, last, out, count)
        block += size + TRAILER_BYTES
    if count < 0:
        return UNREADABLE, UNREADABLE
    return address(out, 0), address(out, 0) + _ENTRY_BYTES * count


@inline
def _decode(at: Any, size: Any, space: Any, key: Bytes, last: Any, out: Ints, count: Any) -> Any:
    end = at + size - 4 - 4 * format.entry_count(at, size)
    while at < end:
        at, value_bytes = format.next_entry(at, end, key)
        if value_bytes == UNREADABLE or value_bytes == 0:
            return UNREADABLE
        if key[0] > space:
            return count
        value_bytes = max(value_bytes, 0)
        if key[0] == space:
            rank = format.rank_in(key)
            if last[1] and rank <= last[0]:
                return UNREADABLE
            last[0], last[1] = rank, 1
            out[count, 0], out[count, 1], out[count, 2] = np.int64(rank), at, value_bytes
            count += 1
        at += value_bytes
    return count if at == end else UNREADABLE


@kernel
def _merge(spans: Ints, tree: Any, last: Any, out: Ints, count: int, deletions: bool) -> Any:
    """Add ids, addresses and sizes to `out`, and move each run's span past the entries it gave.

    Returns the run whose span is used up, or else `_FULL`, and how many entries `out` now has.
    `last` has the highest rank so far, and whether there is one. `tree` is room for a tournament,
    in which each node has the lower rank of its two children, and that rank's run.
    """
    leaves = 1
    while leaves < len(spans):
        leaves *= 2
    for i in range(leaves):
        if i < len(spans) and spans[i, 0] == spans[i, 1]:
            return i, count
        tree[leaves + i, 0] = load64(spans[i, 0]) if i < len(spans) else MAX_RANK
        tree[leaves + i, 1] = i
    for i in range(leaves - 1, 0, -1):
        _play(tree, i)
    while count < out.shape[1]:
        rank, run = tree[1, 0], np.int64(tree[1, 1])
        at = spans[run, 0]
        if (rank != last[0] or not last[1]) and (deletions or load64(at + 16)):
            out[0, count] = np.int64(rank ^ SIGN)
            out[1, count], out[2, count] = np.int64(load64(at + 8)), np.int64(load64(at + 16))
            count += 1
        last[0], last[1], spans[run, 0] = rank, 1, at + _ENTRY_BYTES
        if spans[run, 0] == spans[run, 1]:
            return run, count
        node = leaves + run
        tree[node, 0] = load64(at + _ENTRY_BYTES)
        while node > 1:
            node >>= 1
            _play(tree, node)
    return _FULL, count


@inline
def _play(tree: Any, node: Any) -> None:
    """The left child has the newer run, so it wins a tie. No branch here could be predicted."""
    winner = 2 * node + np.int64(tree[2 * node + 1, 0] < tree[2 * node, 0])
    tree[node, 0], tree[node, 1] = tree[winner, 0], tree[winner, 1]
