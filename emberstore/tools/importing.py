"""A file of vectors as a table: all of it, or none."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.files import new_id, remove_tree
from emberstore._base.hashing import hash_ids
from emberstore._base.record import HEADER, Bools, Chunk, Ints, Records, joined
from emberstore.format.layout import values_of
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.streams import WORDS_SCHEMA, Meter, Progress
from emberstore.format.vectors import VectorFileError, VectorReader, read_vectors
from emberstore.store.store import Store
from emberstore.tiers import bulk
from emberstore.tiers.commits import HEAD
from emberstore.tiers.engine import Engine
from emberstore.tiers.table import TieredTable

Duplicates = Literal["error", "first", "last"]


@dataclasses.dataclass(frozen=True)
class Imported:
    table: str
    format: str
    rows: int  # taken from the file
    dim: int
    dtype: str
    words: int  # of those rows, how many have a word
    notes: tuple[str, ...]  # what was passed over


class _Request(NamedTuple):
    file: Path
    name: str
    replace: bool
    merge: bool
    with_state: bool
    duplicates: Duplicates
    options: dict[str, Any]  # for the reader, `progress` among them


def import_table(
    file: str | os.PathLike[str],
    store: Store | str | os.PathLike[str],
    *,
    table: str,
    replace: bool = False,
    merge: bool = False,
    with_state: bool = True,
    duplicates: Duplicates = "error",
    progress: Progress | None = None,
    **options: Any,
) -> Imported:
    """Load a file into a table, which is made if need be and otherwise keeps its rules.

    A store given by path is committed; an open one is left for you to commit. A table that has
    rows needs `replace`, or `merge`, which works as `assign` does. Words become `hash_ids` ids and
    stay with the table. `options` say how to read a file that is ambiguous.
    """
    if replace and merge:
        raise ValueError("choose replace=True or merge=True, not both")
    if duplicates not in ("error", "first", "last"):
        raise ValueError(f'duplicates must be "error", "first" or "last", not {duplicates!r}')
    path, name = checks.path("file", file), checks.name("table", table)
    options["progress"] = progress
    request = _Request(path, name, replace, merge, with_state, duplicates, options)
    with _writable(store) as opened, opened._session.whole(writing=True) as engine:
        engine.folder.require_unsharded()
        return _import(engine, request, opened._session.now())


@contextlib.contextmanager
def _writable(store: Store | str | os.PathLike[str]) -> Iterator[Store]:
    if isinstance(store, Store):
        yield store
        return
    folder = checks.path("store", store)
    existed = folder.exists()
    was_empty = not (folder.is_dir() and any(folder.iterdir()))
    with Store(folder) as opened:
        # If training has moved on from its last explicit commit, that commit is what it resumes
        # from. The import is then left to the commit of `close`, which does not replace it.
        explicit = (
            not opened.changed_since_commit or opened._session.engine().folder.head.explicit is None
        )
        try:
            yield opened
            if explicit:
                opened.commit()
        except BaseException:
            if was_empty and not any(folder.glob("commits/*")):
                _unmake_store(folder, keep_folder=existed)
            raise


def _unmake_store(folder: Path, *, keep_folder: bool) -> None:
    """The head goes last: without it, a folder that holds the rest could not be opened again."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.name in ("commits", "work"):
                remove_tree(path)
        (folder / HEAD).unlink()
        if not keep_folder:
            remove_tree(folder)


def _import(engine: Engine, request: _Request, now: int) -> Imported:
    live = engine.tables.get(request.name)
    if live and live.state.rows and not (request.replace or request.merge):
        raise ValueError(
            f"table {request.name!r} has {live.state.rows} rows; pass replace=True to discard "
            "them, or merge=True to keep those that the file does not have"
        )
    options = request.options
    if live and options.get("dtype") is None:
        options = options | {"dtype": live.state.settings.dtype}
    reader = read_vectors(request.file, **options)
    state = _new_state(request, reader, live)
    columns = [n for n in state.settings.layout.schema.names if n in reader.schema.names]
    columns = columns if request.with_state else ["vector"]
    kept = live.state if live and not request.replace else None
    guessed_integers = options.get("keys", "auto") == "auto" and not reader.has_words
    if kept and kept.words and guessed_integers and reader.position_unit == "line":
        raise ValueError(
            f"table {request.name!r} is keyed by words, and the file's keys are all numbers; "
            'pass keys="word" or keys="integer" to say which they are'
        )

    # The file goes into a table of its own first, so that a fault on its last line costs nothing.
    with engine.staging() as staged:
        loaded, skipped = staged.add(state), 0
        for batch in reader.batches(options["progress"]):
            skipped += len(batch) - _load_batch(loaded, batch, columns, now, request, reader)
        if live and kept and (kept.rows or kept.waiting or kept.words):
            _merge_into(live, loaded, keep_counts="count" not in columns)
        else:
            staged.install()
    notes = [f"{skipped} rows were repeated keys or the padding id"] if skipped else []
    return Imported(
        request.name,
        reader.format,
        state.rows,
        reader.dim,
        reader.dtype,
        state.words,
        (*reader.notes, *notes),
    )


def _new_state(request: _Request, reader: VectorReader, live: TieredTable | None) -> TableState:
    """The table that the file is loaded into: with the live table's rules, or else the file's."""
    in_file = tuple(reader.state.items()) if request.with_state else ()
    described, updates = _described(request, reader)
    if live is None:
        settings = described or TableSettings(reader.dim, dtype=reader.dtype, state=in_file)
        return TableState(request.name, settings, updates=updates, words_change=1)

    old = live.state
    settings = old.settings
    if (reader.dim, reader.dtype) != (settings.dim, settings.dtype):
        if not request.replace:
            raise ValueError(
                f"table {old.name!r} has dim {settings.dim} in {settings.dtype}, but the file has "
                f"dim {reader.dim} in {reader.dtype}; pass replace=True, or name another table"
            )
        settings = dataclasses.replace(settings, dim=reader.dim, dtype=reader.dtype)
        settings = dataclasses.replace(settings, state=settings.optimizer_state)
    if in_file and dict(in_file) != dict(settings.state):
        raise ValueError(
            f"the file has the optimizer state {dict(in_file)}, but table {old.name!r} keeps "
            f"{dict(settings.state)}; pass with_state=False, or name a new table"
        )
    return dataclasses.replace(
        old,
        settings=settings,
        family=new_id(),
        revision=old.revision + 1,
        rows=0,
        waiting=0,
        words=0,
        updates=updates if described and (request.replace or not old.rows) else old.updates,
        snapshot_change=-1,
        words_change=old.change,
    )


def _described(request: _Request, reader: VectorReader) -> tuple[TableSettings | None, int]:
    """The settings and update count of the table that a file was exported from with its state."""
    if reader.metadata is None or not request.with_state:
        return None, 0
    try:
        data = json.loads(reader.metadata)
        settings = TableSettings.from_data(data["settings"] | {"dtype": reader.dtype})
        updates = checks.integer("updates", data["updates"], 0, 2**62)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise VectorFileError(
            f"{request.file}: its settings cannot be read ({error}); pass with_state=False"
        ) from None
    # Other programs keep a file's metadata when they drop or reshape its columns.
    fits = (settings.dim, dict(settings.state)) == (reader.dim, reader.state)
    return (settings, updates) if fits else (None, 0)


def _load_batch(
    table: TieredTable,
    batch: pa.RecordBatch,
    columns: list[str],
    now: int,
    request: _Request,
    reader: VectorReader,
) -> int:
    """Returns how many rows the table gained."""
    ids = values_of(batch["id"]) if "id" in batch.schema.names else hash_ids(batch["word"])
    if "count" in columns and (bad := (values_of(batch["count"]) >> 62).nonzero()[0]).size:
        raise _fault(request, reader, batch[bad[0] :], "a count must be from 0 to 2**62")
    present = table.tiers.peek(np.unique(ids))
    wanted = _wanted(ids, present.ids, request.duplicates)
    if request.duplicates == "error" and not wanted.all():
        repeat = batch[int(wanted.argmin()) :]
        key = repeat["id" if "id" in batch.schema.names else "word"][0].as_py()
        shown = checks.show(key.decode(errors="replace") if isinstance(key, bytes) else key)
        advice = 'pass duplicates="first" or duplicates="last" to keep one'
        raise _fault(request, reader, repeat, f"the key {shown} has appeared before; {advice}")
    if table.state.settings.padding_id is not None:
        wanted &= ids != table.state.settings.padding_id
    batch, ids, before = batch.filter(wanted), ids[wanted], table.state.rows

    headers = np.zeros(len(ids), HEADER)
    headers["id"], headers["last_seen"] = ids, now
    rows = table.rules.blank_rows(headers)
    for name in columns:
        rows[name] = values_of(batch[name])
    bulk.put_rows(table.tiers, rows, present.where(lambda records: np.isin(records["id"], ids)))
    if reader.has_words:
        words = pa.record_batch([ids, batch["word"]], schema=WORDS_SCHEMA).drop_null()
        table.state.words += table.tiers.vocabulary.put(words)
    return table.state.rows - before


def _wanted(ids: Ints, present: Ints, duplicates: Duplicates) -> Bools:
    """One position for each id: its last, or its first unless an earlier batch had it."""
    wanted = np.zeros(len(ids), np.bool_)
    if duplicates == "last":
        wanted[::-1][np.unique(ids[::-1], return_index=True)[1]] = True
        return wanted
    wanted[np.unique(ids, return_index=True)[1]] = True
    return wanted & ~np.isin(ids, present)


def _fault(request: _Request, reader: VectorReader, at: pa.RecordBatch, cause: str) -> Exception:
    return VectorFileError(f"{request.file}, {reader.position_unit} {at['position'][0]}: {cause}")


def _merge_into(live: TieredTable, loaded: TieredTable, *, keep_counts: bool) -> None:
    stream = bulk.read(loaded.tiers, Meter(None, []))
    with live.tiers.health.changing:
        for rows, _ in stream.chunks:
            replaced = live.tiers.peek(rows["id"].copy())
            bulk.put_rows(live.tiers, _carried_over(rows, replaced, keep_counts), replaced)
        for words in stream.words:
            live.state.words += live.tiers.vocabulary.put(words)
            live.state.words_change = live.state.change
        live.state.updates = loaded.state.updates


def _carried_over(ascending: Records, replaced: Chunk, keep_counts: bool) -> Records:
    """A copy of the rows with what `assign` would keep of the records that they replace."""
    rows = joined([ascending])
    for old in replaced:
        at = rows["id"].searchsorted(old["id"])
        rows["last_seen"][at] = np.maximum(rows["last_seen"][at], old["last_seen"])
        if keep_counts:
            rows["count"][at] = old["count"]
    return rows
