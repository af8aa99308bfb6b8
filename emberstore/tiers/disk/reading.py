"""What a table's files hold, as streams of records, words and ids."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Chunk, Ints
from emberstore.cache import simd
from emberstore.errors import CorruptionError
from emberstore.format.streams import WORDS_SCHEMA, chunk_records
from emberstore.tiers.disk.families import scan_files
from emberstore.tiers.disk.keys import Space, rank_of
from emberstore.tiers.disk.live_files import Files, bytes_of
from emberstore.tiers.disk.sst.scan import MergingScan
from emberstore.tiers.disk.sst.search import Found, deliver_all
from emberstore.tiers.disk.sst.times import IDS_PER_BLOCK

_WORDS_PER_BATCH = 1024
_ID_BYTES = 8
_IDS_PER_BATCH = 1 << 16
# Past this share of a table, its time indexes name so many ids that a scan finds them sooner, and
# in an order that lets their reads share blocks.
_MOST_BY_TIME = 1 / 8


def records(files: Files, space: Space, dtype: np.dtype[np.void]) -> Iterator[Chunk]:
    for entries in scan_files(files, MergingScan(space, chunk_records(dtype))):
        found = Found.with_room(len(entries.ids), dtype)
        if not deliver_all(found, entries.addresses, entries.sizes):
            raise _wrong_size(files)
        if len(entries.ids):
            yield found.records(dtype)


def words(files: Files) -> Iterator[pa.RecordBatch]:
    for entries in scan_files(files, MergingScan(Space.WORD, _WORDS_PER_BATCH)):
        if (entries.sizes < _ID_BYTES).any():
            raise _wrong_size(files)
        offsets = np.append(0, (entries.sizes - _ID_BYTES).cumsum())
        data = np.empty(offsets[-1] + 1, np.uint8)  # even an empty last word has an address
        _gather(entries.addresses + _ID_BYTES, offsets, data)
        buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
        if count := len(entries.ids):
            column = pa.Array.from_buffers(pa.binary(), count, buffers)
            yield pa.record_batch([entries.ids.copy(), column], schema=WORDS_SCHEMA)


def count_words(files: Files, ascending: Ints) -> int:
    """How many of these ids have a word. It reads on where they are close, and else seeks anew."""
    count = 0
    while len(ascending):
        lowest = rank_of(Space.WORD.key(ascending[0]))
        scan = MergingScan(Space.WORD, _WORDS_PER_BATCH, memory_bytes=0, lowest_rank=lowest)
        for entries in scan_files(files, scan):
            if len(entries.ids) and (last := entries.ids[-1]) >= lowest - 2**63:
                passed, ascending = np.split(ascending, [ascending.searchsorted(last, "right")])
                count += int(np.isin(passed, entries.ids).sum())
                if not (len(passed) and len(ascending)):
                    break
        else:
            break
    return count


def seen_between(files: Files, dtype: np.dtype[np.void], start: int, stop: int) -> Iterator[Ints]:
    files = tuple(file for file in files if file.has_records)
    timed = {file: file.sst.time_blocks(start, stop) for file in files if file.sst.has_times}
    # A file's first and last block may have few ids of the span.
    at_least = IDS_PER_BLOCK * sum(max(0, len(blocks) - 2) for blocks in timed.values())
    if at_least * dtype.itemsize > _MOST_BY_TIME * bytes_of(files):
        timed = {}
    for chunk in records(tuple(file for file in files if file not in timed), Space.RECORD, dtype):
        due = chunk.where(lambda kind: (start <= kind["last_seen"]) & (kind["last_seen"] < stop))
        if due.size:
            yield np.sort(due.ids)
    gathered, count = [], 0
    for file, blocks in timed.items():
        for block in blocks:
            gathered.append(file.sst.seen_between(block, start, stop))
            if (count := count + len(gathered[-1])) >= _IDS_PER_BATCH:
                yield _distinct(gathered)
                gathered, count = [], 0
    if count:
        yield _distinct(gathered)


def _distinct(parts: list[Ints]) -> Ints:
    ids = np.sort(np.concatenate(parts))
    distinct: Ints = ids[np.append(True, ids[1:] != ids[:-1])]
    return distinct


def _wrong_size(files: Files) -> CorruptionError:
    return CorruptionError(f"{files[0].path.resolve().parent} holds a record of the wrong size")


@kernel
def _gather(addresses: Ints, offsets: Ints, out: Bytes) -> None:
    for i in range(len(addresses)):
        simd.copy(address(out, offsets[i]), addresses[i], offsets[i + 1] - offsets[i], out)
