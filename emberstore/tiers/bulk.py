"""Passes over a whole table, as a stream of chunks. The table must not be used meanwhile."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from emberstore._base.record import (
    HEADER,
    Bools,
    Chunk,
    Ints,
    Records,
    as_matrix,
    joined,
    select,
)
from emberstore._rules.custom import DELETE
from emberstore.cache import kernels
from emberstore.cache.arena import Arena
from emberstore.format.layout import headers_of
from emberstore.format.streams import (
    Changes,
    Layer,
    Meter,
    TableStream,
    chunk_records,
    counted,
    overlay,
)
from emberstore.format.words import WordBatch, counted_words
from emberstore.tiers.residency import Residency
from emberstore.tiers.rules import Prepared


class Transformed(NamedTuple):
    changed: int
    deleted: int


def read(table: Residency, meter: Meter | None = None) -> TableStream:
    """Unlike a scan this writes nothing back, so a table that is all cached needs no disk."""
    info = table.state.info

    def learned() -> Iterator[WordBatch]:
        yield from counted_words(table.disk.freeze().learned(), info.name, info.learned)

    chunks = counted(_records(table), info)
    return TableStream(
        info, meter.watch(chunks) if meter else chunks, table.disk.words(), learned=learned()
    )


def counts_after(table: Residency, changes: Iterable[Changes]) -> tuple[int, int]:
    """How many rows and counters the table would have after these changes. It changes nothing."""
    rows, waiting = table.state.rows, table.state.waiting
    for chunk, deleted in changes:
        replaced = table.peek(np.concatenate([chunk.ids, deleted]))
        rows += len(chunk.rows) - len(replaced.rows)
        waiting += len(chunk.counters) - len(replaced.counters)
    return rows, waiting


def merge(table: Residency, source: Residency, *, keep_counts: bool) -> None:
    """Give a table another's rows and words, keeping what `assign` would keep of its own."""
    stream = read(source)
    with table.health.changing:
        for ascending, _ in stream.chunks:
            rows = joined([ascending])
            replaced = table.peek(rows["id"].copy())
            for old in replaced:
                at = rows["id"].searchsorted(old["id"])
                rows["last_seen"][at] = np.maximum(rows["last_seen"][at], old["last_seen"])
                if keep_counts:
                    rows["count"][at] = old["count"]
            table.put_rows(rows, replaced)
        for words in stream.words:
            table.put_words(words)
        if source.state.updates != table.state.updates:
            table.note_change(updates=source.state.updates)


def try_transform(table: Residency, rule: Prepared, meter: Meter) -> Iterator[Chunk]:
    """What a user's function would do: each changed row whole, and each deleted one's header."""
    layout = table.state.settings.layout
    for stored, _ in read(table, meter).chunks:
        before = layout.wide.converted(stored, layout)
        after: Records = joined([before])
        answers = np.empty(len(after), np.int32)
        cells = as_matrix(after, layout.wide.dtype)
        if kernels.apply_each(cells, rule.call, answers) >= 0:
            raise rule.refusal()
        doomed = (answers == DELETE) & (after["id"] != table.state.settings.fallback_id)
        if (odd := (answers != DELETE) & (answers != 0)).any():
            raise ValueError(
                f"{rule.name} must return nothing or es.DELETE, but returned {answers[odd][0]} for "
                f"id {after['id'][odd][0]}; nothing was changed"
            )
        written = _differs(after, before) & ~doomed
        changed = layout.converted(select(after, written), layout.wide)
        if layout != layout.wide:  # rounding may have undone the change
            changed = select(changed, _differs(changed, select(stored, written)))
        yield Chunk(changed, headers_of(select(before, doomed)))


def apply_transform(table: Residency, outcome: Residency) -> Transformed:
    """Make the changes that `try_transform` gave, from the table that they were loaded into."""
    nothing = np.empty(0, HEADER)
    with table.health.changing:
        for rows, doomed in outcome.scan():
            table.erase(Chunk(doomed, nothing))
            if len(rows):
                table.put_rows(joined([rows]), Chunk(rows, nothing))
    return Transformed(outcome.state.rows, outcome.state.waiting)


def _differs(ours: Records, theirs: Records) -> Bools:
    differs: Bools = (as_matrix(ours, "int64") != as_matrix(theirs, "int64")).any(axis=1)
    return differs


def _records(table: Residency) -> Iterator[Chunk]:
    if table.all_cached:
        layers: list[Layer] = [_in_order(arena, np.arange(arena.size)) for arena in table.arenas]
    else:
        layers = [*(_in_order(arena, _dirty(arena)) for arena in table.arenas), table.disk.scan()]
    yield from overlay(layers, table.rows.dtype)


def _dirty(arena: Arena) -> Ints:
    return np.flatnonzero(arena.dirty[: arena.size])


def _in_order(arena: Arena, slots: Ints) -> Iterator[tuple[Records]]:
    slots = slots[arena.records["id"][slots].argsort()]
    size = chunk_records(arena.dtype)
    for start in range(0, len(slots), size):
        yield (arena.take(slots[start : start + size]),)
