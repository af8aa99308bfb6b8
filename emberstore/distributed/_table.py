"""A sharded table as its users see it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import (
    Ragged,
    as_bags,
    as_ids,
    is_list_array,
    matrix_as_bags,
    require_finite,
)
from emberstore._base.record import Bools, Floats
from emberstore.distributed import _batches
from emberstore.distributed._calls import Call
from emberstore.format.layout import to_arrow
from emberstore.format.streams import Progress
from emberstore.optim import Optimizer
from emberstore.store import inputs
from emberstore.store.table import Table, warn_if_most
from emberstore.tiers import expiry
from emberstore.tiers.table import TieredTable
from emberstore.tiers.together import Request
from emberstore.tiers.transform import Transformed

if TYPE_CHECKING:
    from emberstore.distributed._store import ShardedStore


class ShardedTable(Table):
    """A `Table` whose rows are spread over the ranks. Get one from `ShardedStore.table`.

    Calls that take ids, and those that change the table, are collective; each rank brings its own
    ids. `prefetch`, `len` and the properties are not. `scan` and `stats` cover this rank's shard.
    """

    def __init__(self, store: "ShardedStore", name: str, table_id: str) -> None:
        super().__init__(store, name, table_id)
        self._shards = store._shards

    def lookup(self, ids: ArrayLike, *, train: bool | None = None) -> Floats:
        with self._calling("lookup") as (call, table):
            flat, shape = as_ids(ids)
            vectors = self._read(call, Request(table, flat, None), train)
        return vectors.reshape(*shape, vectors.shape[1])

    def update(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Each row takes one step with the sum of all ranks' gradients."""
        with self._calling("update", writing=True) as (call, table):
            flat, shape = as_ids(ids)
            values = inputs.vectors(table, grads, "grads", shape)
            _batches.update(self._shards, call, [Request(table, flat, None, values)])

    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        train: bool | None = None,
    ) -> Floats:
        with self._calling("lookup") as (call, table):
            ragged = as_bags(ids, offsets, weights)
            request = Request(table, ragged.ids, inputs.bags(table, ragged, mode))
            return self._read(call, request, train)

    def update_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
    ) -> None:
        with self._calling("update", writing=True) as (call, table):
            if grads is None and is_list_array(ids):
                offsets, grads = None, offsets
            request = _pooled(table, as_bags(ids, offsets, weights), mode, grads)
            _batches.update(self._shards, call, [request])

    def matmul(self, sparse: Any, *, train: bool | None = None) -> Floats:
        with self._calling("lookup") as (call, table):
            ragged = matrix_as_bags(sparse)
            request = Request(table, ragged.ids, inputs.bags(table, ragged, "sum"))
            return self._read(call, request, train)

    def update_matmul(self, sparse: Any, grads: ArrayLike) -> None:
        with self._calling("update", writing=True) as (call, table):
            request = _pooled(table, matrix_as_bags(sparse), "sum", grads)
            _batches.update(self._shards, call, [request])

    def prefetch(self, ids: ArrayLike) -> None:
        """Not collective: the hint travels with the store's next lookup or update."""
        flat, _ = as_ids(ids)
        self._session.check_process()
        with self._session.leases.pinned():
            self._live()
        self._shards.hints.add(self._name, flat)

    def touch(self, ids: ArrayLike) -> None:
        with self._calling("touch", writing=True) as (call, table):
            _batches.touch(self._shards, call, table, as_ids(ids)[0])

    def transform(
        self,
        function: Any,
        *,
        params: Mapping[str, float] | None = None,
        progress: Progress | None = None,
    ) -> Transformed:
        shards = self._shards
        with self._calling("transform", writing=True) as (call, table):
            before, engine = table.state.revision, self._session.engine()
            shards.start_clock(call)
            call.same |= {"function": getattr(function, "__name__", None), "params": repr(params)}
            call.agree()
            outcome = self._transform(
                function, params, progress, lambda: call.now, lambda: shards.decide(call, engine)
            )
            messages = shards.finish(call, [table], revisions=[before], note=outcome)
        return Transformed(*map(sum, zip(*(message.note for message in messages), strict=True)))

    def assign(self, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Of equal ids the last wins, and of several ranks' the highest rank's."""
        with self._calling("assign", writing=True) as (call, table):
            flat, shape = as_ids(ids)
            values = inputs.vectors(table, vectors, "vectors", shape)
            require_finite(values, "vectors", flat)
            _batches.assign(self._shards, call, table, flat, values)

    def delete(self, ids: ArrayLike) -> int:
        """Returns the number of rows deleted for all ranks together."""
        with self._calling("delete", writing=True) as (call, table):
            return _batches.delete(self._shards, call, table, as_ids(ids)[0])

    def contains(self, ids: ArrayLike) -> Bools:
        with self._calling("contains") as (call, table):
            flat, shape = as_ids(ids)
            return _batches.contains(self._shards, call, table, flat).reshape(shape)

    def evict(self) -> int:
        shards = self._shards
        with self._calling("evict", writing=True) as (call, table):
            before, revision = shards.rows(table), table.state.revision
            shards.start_clock(call)
            shards.decide(call, self._session.engine())
            expiry.delete_expired(table.tiers, call.now)
            expiry.demote_idle(table.tiers, call.now)
            shards.finish(call, [table], revisions=[revision])
            deleted, limit = before - shards.rows(table), table.state.settings.max_cold_secs
        if call.shard.rank == 0:
            warn_if_most(self._name, deleted, before, limit)
        return deleted

    def rows(self, ids: ArrayLike) -> pa.Table:
        with self._calling("rows") as (call, table):
            found = _batches.rows(self._shards, call, table, as_ids(ids)[0])
            return pa.Table.from_batches([to_arrow(found, table.state.settings.layout.schema)])

    def __len__(self) -> int:
        with self._describing() as table:
            return self._shards.rows(table)

    def __contains__(self, row_id: int) -> bool:
        with self._calling("contains") as (call, table):
            ids = as_ids(checks.row_id("id", row_id))[0]
            return bool(_batches.contains(self._shards, call, table, ids)[0])

    def __repr__(self) -> str:
        return f"<emberstore.distributed.ShardedTable {self._name!r} of {self._session.path}>"

    @property
    def optimizer(self) -> Optimizer | None:
        """Set its `lr` on every rank alike. Assigning another rule is collective."""
        return self._settings.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self._live(writing=True)
        self._store.table(self._name, optimizer=optimizer)

    def _read(self, call: Call, request: Request, train: bool | None) -> Floats:
        train = self._training(train)
        self._live(writing=train)
        return _batches.lookup(self._shards, call, [request], train=train)[0]

    @contextlib.contextmanager
    def _calling(self, name: str, *, writing: bool = False) -> Iterator[tuple[Call, TieredTable]]:
        with self._shards.call(name) as call, self._using(writing=writing) as table:
            call.same["tables"] = [self._name]
            yield call, table


def _pooled(table: TieredTable, ragged: Ragged, mode: str, grads: Any) -> Request:
    bags = inputs.bags(table, ragged, mode)
    values = inputs.vectors(table, grads, "grads", bags.divisors.shape, of_bags=True)
    return Request(table, ragged.ids, bags, values)
