"""What a table's files hold, as streams of records, words and ids."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Chunk, Ints
from emberstore.errors import CorruptionError
from emberstore.format.streams import chunk_records
from emberstore.format.words import WORDS_SCHEMA, WordBatch
from emberstore.tiers.disk.families import scan_files
from emberstore.tiers.disk.keys import Space, rank_of
from emberstore.tiers.disk.live_files import Files, bytes_of
from emberstore.tiers.disk.sst.scan import MergingScan
from emberstore.tiers.disk.sst.search import Found, deliver_all
from emberstore.tiers.disk.sst.times import IDS_PER_BLOCK
from emberstore.tiers.disk.word_values import decode_imported, decode_learned

Decode = Callable[[Ints, Ints], WordBatch | None]

_WORDS_PER_BATCH, _LEARNED_PER_BATCH = 1024, 1 << 13
_USUAL_VALUE_BYTES = 256
_IDS_PER_BATCH = 1 << 16
# Past this share of a table, its time indexes name so many ids that a scan finds them sooner, and
# in an order that lets their reads share blocks.
_MOST_BY_TIME = 1 / 8


def records(files: Files, space: Space, dtype: np.dtype[np.void]) -> Iterator[Chunk]:
    """With `HEADER` as the dtype, it gives the headers of values of any size."""
    for entries in scan_files(files, MergingScan(space, chunk_records(dtype))):
        found = Found.with_room(len(entries.ids), dtype)
        sizes = entries.sizes.clip(max=HEADER.itemsize) if dtype == HEADER else entries.sizes
        if not deliver_all(found, entries.addresses, sizes):
            raise _wrong_size(files)
        if len(entries.ids):
            yield found.records(dtype)


def words(files: Files) -> Iterator[pa.RecordBatch]:
    """The imported words."""
    for entries in scan_files(files, MergingScan(Space.WORD, _WORDS_PER_BATCH)):
        if len(entries.ids):
            yield _decoded(files, decode_imported, *entries[2:4]).to_arrow(WORDS_SCHEMA)


def learned(files: Files) -> Iterator[WordBatch]:
    for entries in scan_files(files, MergingScan(Space.RECORD, _LEARNED_PER_BATCH)):
        if len(entries.ids):
            yield _decoded(files, decode_learned, *entries[2:4])


def searched(
    files: Files, decode: Decode, count: int, search: Callable[[Found], None]
) -> WordBatch:
    """The words that a search for so many ids delivers. Long ones take a second try."""
    search(found := Found.for_values(count * _USUAL_VALUE_BYTES))
    if found.counts[0] > len(found.rows):
        search(found := Found.for_values(8 * int(found.counts[0])))
    return _decoded(files, decode, *found.values())


def words_by_scan(files: Files, ascending: Ints) -> WordBatch:
    """The imported words of these ids. It reads on where they are close, and else seeks anew."""
    parts = []
    while len(ascending):
        lowest = rank_of(Space.WORD.key(ascending[0]))
        scan = MergingScan(Space.WORD, _WORDS_PER_BATCH, memory_bytes=0, lowest_rank=lowest)
        for entries in scan_files(files, scan):
            if len(entries.ids) and (last := entries.ids[-1]) >= lowest - 2**63:
                passed, ascending = np.split(ascending, [ascending.searchsorted(last, "right")])
                if (wanted := np.isin(entries.ids, passed)).any():
                    values = entries.addresses[wanted], entries.sizes[wanted]
                    parts.append(_decoded(files, decode_imported, *values))
                if not (len(passed) and len(ascending)):
                    break
        else:
            break
    return WordBatch.joined(parts)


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


def _decoded(files: Files, decode: Decode, addresses: Ints, sizes: Ints) -> WordBatch:
    if (batch := decode(addresses, sizes)) is None:
        raise _wrong_size(files)
    return batch
