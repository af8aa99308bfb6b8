"""A file of vectors as a table: all of it, or none."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from emberstore._base import checks
from emberstore._base.hashing import hash_ids
from emberstore.format.exchange import VectorFileError, VectorReader
from emberstore.format.exchange.errors import listed
from emberstore.format.layout import values_of
from emberstore.format.precision import CODE_BITS, computed_in
from emberstore.format.settings import TableSettings, checked_dtype
from emberstore.format.streams import Progress, TableInfo
from emberstore.store.importing import TableImport, importing, opened_for_import
from emberstore.store.store import Store

Duplicates = Literal["error", "first", "last"]


@dataclasses.dataclass(frozen=True)
class Understood:
    """How a file is read, which is known before any row is loaded."""

    format: str
    files: int
    key: str  # where it is, and whether it is taken as integers or words
    vector: str  # where it is
    dim: int
    also: tuple[str, ...]  # the columns that are read as counters or optimizer state
    notes: tuple[str, ...]  # what is passed over
    first_key: int | str | None  # None if there are no rows
    first_vector: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Imported:
    table: str
    format: str
    rows: int  # taken from the file
    dim: int
    dtype: str
    words: int  # of those rows, how many have a word
    notes: tuple[str, ...]  # what was passed over
    understood: Understood | None = dataclasses.field(default=None, compare=False)


class _Request(NamedTuple):
    file: Path
    name: str
    replace: bool
    merge: bool
    with_state: bool
    duplicates: Duplicates
    on_understood: Callable[[Understood], object] | None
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
    dry_run: bool = False,
    on_understood: Callable[[Understood], object] | None = None,
    **options: Any,
) -> Imported:
    """Load a file into a table, which is made if need be and otherwise keeps its rules.

    With `with_state=False` the file's counts and optimizer state are passed over. `duplicates`
    makes a repeated key an "error", or keeps the "first" or the "last". `progress` is called with
    (done, total).

    A store given by path is committed; an open one is left for you to commit. A table that has
    rows needs `replace`, or `merge`, which works as `assign` does. Words become `hash_ids` ids and
    stay with the table. Of the `options`, `dtype` is the table's precision, and the others say how
    to read a file that is ambiguous. `file` may also be a folder of parts, or a pattern.

    `on_understood` is told how the file is read before any row is loaded. `dry_run` stops there,
    and does not open the store.
    """
    if replace and merge:
        raise ValueError("choose replace=True or merge=True, not both")
    if duplicates not in ("error", "first", "last"):
        raise ValueError(f'duplicates must be "error", "first" or "last", not {duplicates!r}')
    path, name = checks.path("file", file), checks.name("table", table)
    options["progress"] = progress
    request = _Request(path, name, replace, merge, with_state, duplicates, on_understood, options)
    if dry_run:
        reader, dtype = _open(request, None)
        understood, _ = _understand(request, reader)
        dtype = _settings_for(request, reader, None, dtype)[0].dtype
        return Imported(name, reader.format, 0, reader.dim, dtype, 0, understood.notes, understood)
    opened: contextlib.AbstractContextManager[Store] = (
        contextlib.nullcontext(store)
        if isinstance(store, Store)
        else opened_for_import(checks.path("store", store))
    )
    # An ExitStack that a second Ctrl-C cuts short would keep the locks in a cycle of references.
    with opened as store, importing(store, name) as target:
        return _import(target, request)


def _import(target: TableImport, request: _Request) -> Imported:
    present = target.present
    if present and present.rows and not (request.replace or request.merge):
        raise ValueError(
            f"table {request.name!r} has {present.rows} rows; pass replace=True to discard "
            "them, or merge=True to keep those that the file does not have"
        )
    reader, dtype = _open(request, present)
    understood, batches = _understand(request, reader)
    settings, updates = _settings_for(request, reader, present, dtype)
    columns = [name for name in settings.layout.wide.schema.names if name in reader.schema.names]
    columns = columns if request.with_state else ["vector"]
    keeps_words = present and present.all_words and not request.replace
    is_unsaid = request.options.get("keys", "auto") == "auto" and not reader.has_words
    if keeps_words and is_unsaid and (reader.guessed_integers or reader.position_unit == "line"):
        raise ValueError(
            f"table {request.name!r} is keyed by words, and the file's keys are all numbers; "
            'pass keys="word" or keys="integer" to say which they are'
        )
    target.begin(settings, updates)
    read = 0
    for batch in batches:
        _add_batch(target, batch, columns, request, reader)
        read += len(batch)
    loaded = target.finish(replace=request.replace, keep_counts="count" not in columns)
    skipped = read - loaded.rows
    notes = [f"{skipped} rows were repeated keys or the padding id"] if skipped else []
    return Imported(
        request.name,
        reader.format,
        loaded.rows,
        reader.dim,
        settings.dtype,
        loaded.words,
        (*reader.notes, *notes),
        understood,
    )


def _open(request: _Request, present: TableInfo | None) -> tuple[VectorReader, str | None]:
    """The reader, and the table's precision if the caller or the table settles it."""
    options, dtype = request.options, request.options.get("dtype")
    if dtype is not None or present:
        dtype = checked_dtype("dtype", dtype or (present and present.settings.dtype))
        options = options | {"dtype": computed_in(dtype)}
    return VectorReader(request.file, **options), dtype


def _understand(
    request: _Request, reader: VectorReader
) -> tuple[Understood, Iterator[pa.RecordBatch]]:
    """Read the first row and tell the caller. The batches still start with that row."""
    batches = reader.batches(request.options["progress"])
    top = list(itertools.islice(batches, 1))
    [row] = top[0][:1].to_pylist() if top else [{}]
    word = row.get("word")
    also = [
        name for name in reader.schema.names if name not in ("position", "id", "word", "vector")
    ]
    values = [column.name for column in reader.layout.values["vector"]]
    understood = Understood(
        reader.format,
        len(reader.parts),
        _where_the_key_is(reader),
        f"column{'s' * (len(values) > 1)} {listed(values)}",
        reader.dim,
        tuple(also) if request.with_state else (),
        tuple(reader.notes),
        row.get("id") if word is None else word.decode(errors="backslashreplace"),
        tuple(row.get("vector", ())),
    )
    if request.on_understood:
        request.on_understood(understood)
    return understood, itertools.chain(top, batches)


def _where_the_key_is(reader: VectorReader) -> str:
    columns = {"integers": reader.layout.id, "words": reader.layout.word}
    keys = [f"column {listed([c.name])}, as {meaning}" for meaning, c in columns.items() if c]
    guess = ' (they are text; keys="word" takes them as words)' if reader.guessed_integers else ""
    return (" and ".join(keys) or "the row's number, from 0") + guess


def _settings_for(
    request: _Request, reader: VectorReader, present: TableInfo | None, dtype: str | None
) -> tuple[TableSettings, int]:
    """The settings and update count to load with: the present table's, or else the file's."""
    in_file = tuple(reader.state.items()) if request.with_state and dtype not in CODE_BITS else ()
    described, updates = _described(request, reader)
    if present is None:
        settings = described or TableSettings(reader.dim, dtype=reader.dtype, state=in_file)
        return settings.in_precision(dtype), updates
    name, settings = present.name, present.settings
    if (reader.dim, dtype) != (settings.dim, settings.dtype):
        if not request.replace:
            raise ValueError(
                f"table {name!r} has dim {settings.dim} in {settings.dtype}, but the file has "
                f"dim {reader.dim} in {dtype}; pass replace=True, or name another table"
            )
        settings = dataclasses.replace(settings.in_precision(dtype), dim=reader.dim)
        settings = dataclasses.replace(settings, state=settings.optimizer_state)
    if in_file and dict(in_file) != dict(settings.state):
        raise ValueError(
            f"the file has the optimizer state {dict(in_file)}, but table {name!r} keeps "
            f"{dict(settings.state)}; pass with_state=False, or name a new table"
        )
    takes_count = described and (request.replace or not present.rows)
    return settings, updates if takes_count else present.updates


def _described(request: _Request, reader: VectorReader) -> tuple[TableSettings | None, int]:
    """The settings and update count of the table that a file was exported from with its state."""
    if reader.metadata is None or not request.with_state:
        return None, 0
    try:
        data = json.loads(reader.metadata)
        settings = TableSettings.from_data(data["settings"])
        if settings.layout.wide.dtype != reader.dtype:
            settings = settings.in_precision(reader.dtype)
        updates = checks.integer("updates", data["updates"], 0, 2**62)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise VectorFileError(
            f"{request.file}: its settings cannot be read ({error}); pass with_state=False"
        ) from None
    # Other programs keep a file's metadata when they drop or reshape its columns.
    fits = (settings.dim, dict(settings.state)) == (reader.dim, reader.state)
    return (settings, updates) if fits else (None, 0)


def _add_batch(
    target: TableImport,
    batch: pa.RecordBatch,
    columns: list[str],
    request: _Request,
    reader: VectorReader,
) -> None:
    ids = values_of(batch["id"]) if "id" in batch.schema.names else hash_ids(batch["word"])
    values = {name: values_of(batch[name]) for name in columns}
    if "count" in values and (bad := (values["count"] >> 62).nonzero()[0]).size:
        raise _fault(request, reader, batch[bad[0] :], "a count must be from 0 to 2**62")
    words = batch["word"] if reader.has_words else None
    winners = target.add(ids, values, words, last_wins=request.duplicates == "last")
    if request.duplicates == "error" and not winners.all():
        repeat = batch[int(winners.argmin()) :]
        key = repeat["id" if "id" in batch.schema.names else "word"][0].as_py()
        shown = checks.show(key.decode(errors="replace") if isinstance(key, bytes) else key)
        advice = 'pass duplicates="first" or duplicates="last" to keep one'
        raise _fault(request, reader, repeat, f"the key {shown} has appeared before; {advice}")


def _fault(request: _Request, reader: VectorReader, at: pa.RecordBatch, cause: str) -> Exception:
    return VectorFileError(f"{reader.file}, {reader.position_unit} {at['position'][0]}: {cause}")
