"""Rows from outside, in any order, as a table: all of them, or none.

They are loaded into a table of their own first, so that a fault in the last one costs nothing.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Bools, Ints
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.streams import WORDS_SCHEMA, TableInfo
from emberstore.store import upkeep
from emberstore.store.store import Store
from emberstore.tiers import bulk, store_folder
from emberstore.tiers.engine import Staging
from emberstore.tiers.table import TieredTable


class TableImport:
    """`begin`, then `add` for each batch, then `finish`. Until then the store has not changed."""

    _loaded: TieredTable

    def __init__(self, name: str, live: TieredTable | None, staging: Staging, now: int) -> None:
        self.present: TableInfo | None = live.state.info if live else None
        self._name, self._live, self._staging, self._now = name, live, staging, now

    def begin(self, settings: TableSettings, updates: int) -> None:
        state = TableState(self._name, settings, updates=updates)
        if self._live:
            old = self._live.state
            state = dataclasses.replace(
                old.emptied(settings), updates=updates, revision=old.revision + 1
            )
        self._loaded = self._staging.add(state)

    def add(
        self, ids: Ints, columns: Mapping[str, Any], words: pa.Array | None, *, last_wins: bool
    ) -> Bools:
        """Load a row for each id but padding. Returns which did not lose to another of their id."""
        table = self._loaded
        winners = _first_of_each(ids[::-1])[::-1] if last_wins else _first_of_each(ids)
        present = table.residency.peek(ids[winners])
        if not last_wins:
            winners &= ~np.isin(ids, present.ids)
        padding = table.state.settings.padding_id
        taken = winners if padding is None else winners & (ids != padding)
        headers = np.zeros(np.count_nonzero(taken), HEADER)
        headers["id"], headers["last_seen"] = (ids := ids[taken]), self._now
        rows = table.rules.rows_of(headers, {k: values[taken] for k, values in columns.items()})
        replaced = present.where(lambda records: np.isin(records["id"], ids, assume_unique=True))
        table.residency.put_rows(rows, replaced)
        if words is not None:
            named = pa.record_batch([ids, words.filter(taken)], schema=WORDS_SCHEMA)
            table.residency.put_words(named.drop_null(), among=present.ids)
        return winners

    def finish(self, *, replace: bool, keep_counts: bool) -> TableInfo:
        """Put the rows in place of the live table's, or over them. Returns what was loaded."""
        live, loaded, imported = self._live, self._loaded, self._loaded.state.info
        if (
            live
            and not replace
            and (live.state.rows or live.state.waiting or live.state.info.all_words)
        ):
            bulk.merge(live.residency, loaded.residency, keep_counts=keep_counts)
        else:
            loaded.add_fallback(loaded.missing_fallback(loaded.state.settings, self._now))
            self._staging.install()
        return imported


@contextlib.contextmanager
def importing(store: Store, name: str) -> Iterator[TableImport]:
    """Other calls on the store wait until the block ends."""
    session = store._session
    with session.outline() as engine:
        engine.folder.require_unsharded()
    with (
        upkeep.settled(session, store._coordinator, lambda task: name in task.tables) as engine,
        engine.staging() as staging,
    ):
        yield TableImport(name, engine.tables.get(name), staging, session.now())


@contextlib.contextmanager
def opened_for_import(folder: Path) -> Iterator[Store]:
    """A store that is committed if the block ends well. If not, one that is new is removed."""
    existed = folder.exists()
    was_empty = not (folder.is_dir() and any(folder.iterdir()))
    with Store(folder) as store:
        # If training has moved on from its last explicit commit, that commit is what it resumes
        # from. The import is then left to the commit of `close`, which does not replace it.
        head = store._session.engine().folder.head
        explicit = not store.changed_since_commit or head.explicit is None
        try:
            yield store
            if explicit:
                store.commit()
        except BaseException:
            if was_empty:
                store_folder.unmake(folder, keep_folder=existed)
            raise


def _first_of_each(ids: Ints) -> Bools:
    first = np.zeros(len(ids), np.bool_)
    first[np.unique(ids, return_index=True)[1]] = True
    return first
