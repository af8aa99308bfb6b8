"""A sharded table as its users see it. Only the calls that take ids differ from a `Table`'s."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import (
    as_ids,
    as_vectors,
    require_finite,
)
from emberstore._base.record import Bools, Ints
from emberstore.distributed._router import Router
from emberstore.format.manifest import TableState
from emberstore.store.multi_table import Read, TableCall
from emberstore.store.store import Store, Table
from emberstore.store.words import hashed, spread
from emberstore.tiers.table import TieredTable


class ShardedTable(Table):
    """A `Table` whose rows are spread over the ranks. Get one from `ShardedStore.table`.

    Calls that take ids, and those that change the table, are collective; each rank brings its own
    ids. `prefetch`, `len` and the properties are not. `scan` and `stats` cover this rank's shard.
    Set the optimizer's `lr` on every rank alike. Assigning another optimizer is collective.
    """

    def __init__(self, store: Store, state: TableState, router: Router) -> None:
        super().__init__(store, state)
        self._router = router

    def lookup(
        self, ids: ArrayLike, *, train: bool | None = None, return_found: bool = False
    ) -> Any:
        with self._calling("lookup") as table:
            return self._read(TableCall(table, *as_ids(ids)), train, return_found)

    def update(self, ids: ArrayLike, grads: ArrayLike, *, observe: bool = True) -> None:
        """As `Table.update`. Each row takes one step with the sum of all ranks' gradients."""
        with self._calling("update", writing=True) as table:
            self._step(TableCall(table, *as_ids(ids)).with_grads(grads, observe))

    def prefetch(self, ids: ArrayLike) -> None:
        """This is not collective: the hint travels with the store's next lookup or update."""
        flat, _ = as_ids(ids)
        with self._unlocked():
            self._router.hints.add(self._name, flat)

    def touch(self, ids: ArrayLike) -> None:
        with self._calling("touch", writing=True) as table:
            self._router.touch(table, as_ids(ids)[0])

    def assign(self, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Of equal ids the last wins, and of several ranks' the highest rank's."""
        with self._calling("assign", writing=True) as table:
            flat, shape = as_ids(ids)
            values = as_vectors(vectors, "vectors", shape, table.state.settings.dim, table.dtype)
            require_finite(values, "vectors", flat)
            table.state.settings.layout.packed(values, flat)  # an owner could no longer refuse it
            self._router.assign(table, flat, values)

    def delete(self, ids: ArrayLike) -> int:
        """Returns the number of rows deleted for all ranks together."""
        with self._calling("delete", writing=True) as table:
            return self._router.delete(table, as_ids(ids)[0])

    def contains(self, ids: ArrayLike) -> Bools:
        with self._calling("contains") as table:
            flat, shape = as_ids(ids)
            return self._router.contains(table, flat).reshape(shape)

    def rows(self, ids: ArrayLike) -> pa.Table:
        with self._calling("rows") as table:
            found = self._router.rows(table, as_ids(ids)[0])
            return pa.Table.from_batches([table.state.settings.layout.readable(found)])

    def ids_of(self, words: Any, salt: int | str = 0) -> Ints:
        """As `Table.ids_of`. Each word is kept by the rank that owns its id."""
        with self._calling("ids_of", writing=True) as table:
            ids, text, shape = hashed(words, salt)
            self._router.learn(table, ids, text)
        return ids.reshape(shape)

    def words(self, ids: ArrayLike) -> Any:
        with self._calling("words") as table:
            flat, shape = as_ids(ids)
            return spread(self._router.words(table, flat), flat, shape)

    def __contains__(self, row_id: int) -> bool:
        with self._calling("contains") as table:
            return bool(self._router.contains(table, as_ids(checks.row_id("id", row_id))[0])[0])

    def __repr__(self) -> str:
        where = f"{self._name!r} of {self._session.path}"
        return f"<emberstore.distributed.ShardedTable {where}, in this shard: {self._summary()}>"

    def _look_up(self, call: TableCall, training: bool) -> Read:
        return self._router.lookup([call], train=training)[0]

    def _step(self, call: TableCall) -> None:
        self._router.update([call])

    @contextlib.contextmanager
    def _calling(self, name: str, *, writing: bool = False) -> Iterator[TieredTable]:
        """Arguments are checked inside this block, so that the other ranks hear of a refusal."""
        with self._coordinator.call(name, self._session), self._using(writing=writing) as table:
            yield table
