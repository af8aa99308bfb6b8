"""The rows that are nearest to one row of a store or a snapshot."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from emberstore._base import checks
from emberstore._base.hashing import hash_ids
from emberstore.format.streams import Progress
from emberstore.store.sources import is_store, open_source
from emberstore.store.store import Store, Table


@dataclass(frozen=True)
class Neighbour:
    id: int
    word: str | None
    score: float


@dataclass(frozen=True)
class Nearest:
    table: str
    id: int  # the key's
    word: str | None
    metric: str
    neighbours: tuple[Neighbour, ...]  # the best first, without the key's own row


def nearest(
    source: str | os.PathLike[str],
    key: int | str,
    *,
    table: str | None = None,
    k: int = 10,
    metric: str = "cosine",
    salt: int | str = 0,
    progress: Progress | None = None,
) -> Nearest:
    """The `k` rows that match the row of an id or a word best, by `Table.top_k`.

    A store is read at its last commit, and may be training meanwhile. A snapshot's table is first
    restored into a temporary store, which `progress` follows. Text that spells an integer is an id
    if that has a row and there is no `salt`, and otherwise a word.
    """
    path, k = checks.path("source", source), checks.integer("k", k, 1)
    with contextlib.ExitStack() as stack:
        if is_store(path):
            store = stack.enter_context(Store(path, read_only=True))
            name = _chosen(path, table, list(store.tables))
        else:
            with open_source(path) as snapshot:
                name = _chosen(path, table, list(snapshot.tables))
            store = stack.enter_context(Store())
            store.restore(path, tables=[name], progress=progress)
        rows = store[name]
        row_id = _id_of(key, salt, rows, path)
        query = rows.lookup(row_id, train=False)
        ids, scores = rows.top_k(query, min(k, len(rows)), metric=metric, exclude=[row_id])
        ids, scores = ids[scores > -np.inf], scores[scores > -np.inf]
        found = map(Neighbour, ids.tolist(), rows.words(ids), scores.tolist())
        return Nearest(name, row_id, rows.words(row_id), metric, tuple(found))


def _chosen(path: Path, table: str | None, names: list[str]) -> str:
    if not names:
        raise ValueError(f"{path} has no tables; a store shows only what it has committed")
    if table not in names and not (table is None and len(names) == 1):
        raise ValueError(f"{path} has the tables {names}; choose one with table=")
    return table or names[0]


def _id_of(key: int | str, salt: int | str, table: Table, path: Path) -> int:
    if not isinstance(key, str):
        if (row_id := checks.row_id("key", key)) not in table:
            raise ValueError(f"table {table.name!r} has no row for the id {row_id}")
        return row_id
    is_id = not salt and re.fullmatch(r"-?[0-9]{1,20}", key) and -(2**63) <= int(key) < 2**64
    word = key.encode(errors="surrogateescape")
    for row_id in [*([checks.row_id("key", int(key))] if is_id else ()), int(hash_ids(word, salt))]:
        if row_id in table:
            return row_id
    ids = [] if salt else _ids_named(word, table, path)
    if len(ids) > 1:
        raise ValueError(
            f"{checks.show(key)} stands for {len(ids)} rows of table {table.name!r}, such as "
            f"{ids[0]} and {ids[1]}; give one of those ids, or the word's salt"
        )
    if not ids:
        kind = "id or word" if is_id else "word"
        salted = f" with the salt {checks.show(salt)}" if salt else ""
        raise ValueError(
            f"table {table.name!r} has no row for the {kind} {checks.show(key)}{salted}"
        )
    return ids[0]


def _ids_named(word: bytes, table: Table, path: Path) -> list[int]:
    """Read all words, for one that had a salt or was imported with an id of its own."""
    with open_source(path) as source:
        batches = source.stream(table.name).all_words()
        ids = [i for b in batches for i in b["id"].filter(pc.equal(b["word"], word)).to_pylist()]
    return [row_id for row_id in ids if row_id in table]
