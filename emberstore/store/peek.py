"""What layers ask of a store beyond its public calls: chiefly, what a commit holds."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from emberstore._base.files import storage_errors
from emberstore.format import extra as extra_format
from emberstore.format.settings import TableSettings
from emberstore.store.store import Store, Table


class Preview(NamedTuple):
    number: int | None  # None for the store as it stands
    tokens: dict[str, str]  # of the tables that the store has now, and that this holds too
    extra: Any


def of_commit(store: Store, name: str | None, *, with_extra: bool = True) -> Preview:
    """The commit that `store.rollback(name)` would return to."""
    with store._session.whole(healthy=False) as engine, storage_errors("read a commit"):
        folder = engine.folder
        number = (folder.head.explicit or 0) if name is None else folder.number_of(name)
        commit = folder.read_commit(number)
        packed = folder.read_extra(commit) if with_extra else None
        present = {table.state.table_id for table in engine.tables.values()}
    tokens = {table.name: table.last_token for table in commit.tables if table.table_id in present}
    return Preview(number, tokens, None if packed is None else extra_format.unpack(packed))


def require_live(store: Store, tables: Iterable[Table]) -> None:
    """Raise if one of a store's tables was dropped. Asking each would slow a small batch."""
    store._session.check_process()
    present = store._session.engine().tables
    for table in tables:
        found = present.get(table._name)
        if found is None or found.state.table_id != table._table_id:
            _ = table.dim


def settings_of(table: Table) -> TableSettings:
    """It takes no lock, and so does not wait for an overlapped step."""
    table._session.check_process()
    return table._live().state.settings


def on_one_commit(store: Store) -> contextlib.AbstractContextManager[None]:
    """A block in which no refresh changes the settings of a reader's tables."""
    return store._session.pinned(wait=False) if store.read_only else contextlib.nullcontext()


def of_present(store: Store) -> Preview:
    return Preview(None, tokens_of(store), store.extra)


def tokens_of(store: Store) -> dict[str, str]:
    tables: dict[str, Table] = dict(store.tables)
    return {name: table.state_token for name, table in tables.items()}


def stands_alone(store: Store) -> bool:
    """Whether `store.extra` is not that of a commit which `rollback()` could return to.

    That is so in a reader, before the first explicit commit, and after a restore.
    """
    with store._session.outline(healthy=False) as engine:
        restored = engine.new_extra is not None and not engine.health.fault
        return store.read_only or restored or engine.folder.head.explicit is None
