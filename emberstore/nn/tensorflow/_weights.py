"""What `get_weights` gives for a table, so that `set_weights` can take the table back too.

Only `EarlyStopping(restore_best_weights=True)` gets a copy of the rows. That copy is a snapshot,
since a commit would replace the user's last one, and a rollback would reach other models' tables.
"""

import warnings
import weakref
from typing import Any

import numpy as np

from emberstore._base.folders import Scratch
from emberstore.nn import _callers, _sharded
from emberstore.store.store import Table

_COPIES: "weakref.WeakValueDictionary[str, _Copy]" = weakref.WeakValueDictionary()  # by token


class _Copy:
    """A snapshot of one table beside its store, which is removed when nothing refers to it."""

    def __init__(self, table: Table) -> None:
        scratch = Scratch(table.store.path.parent)
        weakref.finalize(self, scratch.remove)
        self.folder = scratch.folder
        table.store.snapshot(self.folder, tables=[table.name], track=False)


class _Weight(np.ndarray[Any, Any]):
    """An anchor's value, and the state that its table was in."""

    table: "weakref.ref[Table] | None" = None
    token = ""
    rows: _Copy | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def taken(value: Any, table: Table) -> Any:
    """The array that `get_weights` should hold for an anchor with this value."""
    if table.read_only or table.store.closed:
        return value
    weight = np.array(value).view(_Weight)
    weight.table, weight.token = weakref.ref(table), table.state_token
    callers = (frame for frame in _callers.frames() if frame.f_code.co_name == "on_epoch_end")
    wanted = any(getattr(f.f_locals.get("self"), "restore_best_weights", False) for f in callers)
    if wanted and not _sharded.is_sharded(table.store):
        weight.rows = _COPIES[weight.token] = _COPIES.get(weight.token) or _Copy(table)
    return weight


def put_back(weight: object, table: Table) -> None:
    if not (isinstance(weight, _Weight) and weight.table and weight.table() is table):
        return
    if weight.token == table.state_token:
        return
    if weight.rows:
        table.store.restore(weight.rows.folder, tables=[table.name])
    else:
        warnings.warn(
            f"set_weights does not take table {table.name!r} back to the rows that it had at "
            "get_weights. Call store.commit(keep=...) then, and store.rollback first now",
            stacklevel=2,
        )
