"""A live table as a stream, and a stream as a live table."""

from collections.abc import Iterable, Iterator

import numpy as np

from emberstore._base.record import Chunk, Records, changed_since, oldest_use
from emberstore.cache.arena import Arena
from emberstore.format.streams import Meter, TableStream, chunk_records, counted, overlay
from emberstore.tiers.residency import Residency


def read(tiers: Residency, meter: Meter, *, changes_only: bool = False) -> TableStream:
    """The table, or its changes since its last snapshot. It must not be used meanwhile.

    Unlike a scan this writes nothing back first, so a table that is all cached is never read from
    disk.
    """
    state = tiers.state
    chunks = meter.watch(counted(_records(tiers), state.info))
    if not changes_only:
        return TableStream(state.info, chunks, tiers.vocabulary.stream())
    since = state.snapshot_change
    return TableStream(
        state.info,
        (chunk.where(lambda records: changed_since(records, since)) for chunk in chunks),
        tiers.vocabulary.stream() if state.words_change > since else (),
        tiers.cold.deletions(),
        whole=False,
    )


def load(tiers: Residency, stream: TableStream) -> None:
    """Fill an empty table. Its state's counts are the caller's to set."""

    def noting_times(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            _note_oldest(tiers, *chunk)
            yield chunk

    tiers.cold.load(noting_times(stream.chunks))
    tiers.vocabulary.load(stream.words)


def put_rows(tiers: Residency, rows: Records, replaced: Chunk) -> None:
    """Write rows straight to the disk tier, in place of the records that their ids have now."""
    with tiers.health.changing:
        rows["stamp"] = tiers.state.change << 1
        tiers.cold.write(rows)
        tiers.uncache(replaced.ids)
        _note_oldest(tiers, rows)
        tiers.state.rows += len(rows) - len(replaced.rows)
        tiers.state.waiting -= len(replaced.counters)
        tiers.state.revision += 1


def start_tracking(tiers: Residency, snapshot_id: str) -> None:
    """From now on, changes are counted from this snapshot."""
    state = tiers.state
    tiers.cold.forget_deletions()
    state.snapshot_id, state.snapshot_change = snapshot_id, state.change
    state.snapshot_revision = state.revision
    state.change += 1


def _note_oldest(tiers: Residency, *arrays: Records) -> None:
    tiers.state.oldest_seen = min(tiers.state.oldest_seen, *map(oldest_use, arrays))


def _records(tiers: Residency) -> Iterator[Chunk]:
    cached = [_in_order(arena, dirty_only=not tiers.all_cached) for arena in tiers.arenas]
    on_disk = () if tiers.all_cached else tiers.cold.stream()
    yield from overlay([*cached, on_disk], tiers.rows.dtype)


def _in_order(arena: Arena, *, dirty_only: bool) -> Iterator[tuple[Records]]:
    slots = np.flatnonzero(arena.dirty[: arena.size]) if dirty_only else np.arange(arena.size)
    slots = slots[arena.records["id"][slots].argsort()]
    size = chunk_records(arena.dtype)
    for start in range(0, len(slots), size):
        yield (arena.take(slots[start : start + size]),)
