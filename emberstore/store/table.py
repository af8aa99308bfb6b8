"""A table as its users see it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from emberstore._rules import custom
from emberstore.format.layout import to_arrow
from emberstore.format.manifest import TableState
from emberstore.format.streams import Meter, Progress
from emberstore.store import inputs
from emberstore.store.handle import TableHandle
from emberstore.store.scan import Scan, project
from emberstore.store.stats import TableStats
from emberstore.tiers import expiry
from emberstore.tiers.transform import Transformed, transform

logger = logging.getLogger("emberstore")


class Table(TableHandle):
    """A map from int64 ids to trainable vectors. Get one from `Store.table`.

    Calls are safe from several threads. One that is refused changes nothing.
    """

    def lookup(self, ids: ArrayLike, *, train: bool | None = None) -> Floats:
        """A new array of shape `ids.shape + (dim,)`. Ids without a row read as zeros.

        Training, the default unless the store is read-only, counts the ids, makes rows for those
        that are admitted and marks them as used. `train=False` changes no row, count or time.
        """
        train = self._training(train)
        flat, shape = as_ids(ids)
        with self._locked():  # not `_using`, whose generator would slow a small call by a tenth
            vectors = self._live(writing=train).lookup(flat, self._session.now() if train else None)
        return vectors.reshape(*shape, vectors.shape[1])

    def update(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Sum the gradients of equal ids in input order, then step each row once.

        Ids without a row are skipped. If a gradient or a result is not finite, no row changes.
        """
        flat, shape = as_ids(ids)
        with self._locked():
            table = self._live(writing=True)
            table.update(flat, inputs.vectors(table, grads, "grads", shape), self._session.now())

    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        train: bool | None = None,
    ) -> Floats:
        """One vector for each bag `ids[offsets[b]:offsets[b + 1]]`, or each list of an Arrow array.

        `mode` is "sum", "mean" or "sqrtn". Every entry but padding counts in the divisor, which
        with weights is their sum, or the root of the sum of their squares. An empty bag is zeros.
        """
        return self._pool(as_bags(ids, offsets, weights), mode, train)

    def update_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
    ) -> None:
        """As `update`, given the gradient of `pool`'s result. Arrow lists need no offsets."""
        if grads is None and is_list_array(ids):
            offsets, grads = None, offsets
        self._update_pooled(as_bags(ids, offsets, weights), grads, mode)

    def matmul(self, sparse: Any, *, train: bool | None = None) -> Floats:
        """A sparse matrix, whose column numbers are ids, times the table.

        It is SciPy's COO or CSR, or a tuple `(indptr, indices, values)`.
        """
        return self._pool(matrix_as_bags(sparse), "sum", train)

    def update_matmul(self, sparse: Any, grads: ArrayLike) -> None:
        """As `update`, given the gradient of `matmul`'s result."""
        self._update_pooled(matrix_as_bags(sparse), grads, "sum")

    def prefetch(self, ids: ArrayLike) -> None:
        """A hint that these ids come soon. It returns at once, and changes no result.

        Rows on disk are read in the background, and cached ones are kept until their lookup.
        """
        flat, _ = as_ids(ids)
        self._session.check_process()
        with self._session.leases.pinned():  # it takes no lock, so a refresh could come between
            self._live().tiers.announce(flat, self._turn)

    def touch(self, ids: ArrayLike) -> None:
        """Mark these ids' rows as used now, so that they do not expire. Nothing else changes."""
        flat, _ = as_ids(ids)
        with self._using(writing=True) as table:
            table.touch(flat, self._session.now())

    def transform(
        self,
        function: Any,
        *,
        params: Mapping[str, float] | None = None,
        progress: Progress | None = None,
    ) -> Transformed:
        """Compile a function and run it on every row, which it may rewrite or `es.DELETE`.

        If it fails on any row, no row changes. Rows are not marked as used.
        """
        return self._transform(function, params, progress, self._session.now, lambda: None)

    def _transform(
        self,
        function: Any,
        params: Mapping[str, float] | None,
        progress: Progress | None,
        now: Callable[[], int],
        ready: Callable[[], object],
    ) -> Transformed:
        """`ready` is called before the first change."""
        function = custom.checked_function("function", function)
        values = dict(custom.named(checks.real)("params", params or {}))
        with self._using(writing=True) as table, self._session.engine().staging() as staged:
            state, name = table.state, getattr(function, "__name__", "the function")
            custom.check_compiles(
                function, "transform", tuple(dict(state.settings.state)), (*values,)
            )
            rule = table.rules.prepare_function(function, name, "transform", values, now())
            scratch = staged.add(TableState(state.name, state.settings)).tiers.cold
            return transform(table.tiers, scratch, rule, Meter(progress, [state.info]), ready)

    def assign(self, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Set rows, bypassing admission. Counts stay, and optimizer state starts afresh.

        Of equal ids the last wins.
        """
        flat, shape = as_ids(ids)
        with self._using(writing=True) as table:
            values = inputs.vectors(table, vectors, "vectors", shape)
            require_finite(values, "vectors", flat)
            table.assign(flat, values, self._session.now())

    def delete(self, ids: ArrayLike) -> int:
        """Forget these ids, counts included. Returns the number of rows deleted."""
        flat, _ = as_ids(ids)
        with self._using(writing=True) as table:
            return table.delete(flat)

    def contains(self, ids: ArrayLike) -> Bools:
        """Whether each id has a row, in the shape of `ids`."""
        flat, shape = as_ids(ids)
        with self._using() as table:
            return table.contains(flat).reshape(shape)

    def evict(self) -> int:
        """Apply `max_cold_secs` and `demote_after_secs` now. Returns the number of rows deleted."""
        with self._using(writing=True) as table:
            now, before = self._session.now(), table.state.rows
            expiry.delete_expired(table.tiers, now)
            expiry.demote_idle(table.tiers, now)
            deleted, limit = before - table.state.rows, table.state.settings.max_cold_secs
        warn_if_most(self._name, deleted, before, limit)
        return deleted

    def scan(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Every row as of this call, in any order and bounded memory. Training may go on."""
        with self._using() as table:
            schema = project(table.state.settings.layout.schema, columns)
            scan = Scan(self._session, table.tiers.stream(), schema)
        return pa.RecordBatchReader.from_batches(schema, scan)

    def rows(self, ids: ArrayLike) -> pa.Table:
        """The rows that these ids have, each once, in order of first appearance."""
        flat, _ = as_ids(ids)
        with self._using() as table:
            schema = table.state.settings.layout.schema
            return pa.Table.from_batches([to_arrow(table.rows(flat), schema)])

    def stats(self) -> TableStats:
        with self._describing() as table:
            return TableStats._of(table.tiers)

    def __len__(self) -> int:
        with self._describing() as table:
            return table.state.rows

    def __contains__(self, row_id: int) -> bool:
        return bool(self.contains(checks.row_id("id", row_id)))

    def _training(self, train: bool | None) -> bool:
        return not self._session.read_only if train is None else checks.flag("train", train)

    def _pool(self, ragged: Ragged, mode: str, train: bool | None) -> Floats:
        train = self._training(train)
        with self._using(writing=train) as table:
            bags = inputs.bags(table, ragged, mode)
            return table.lookup(ragged.ids, self._session.now() if train else None, bags)

    def _update_pooled(self, ragged: Ragged, grads: Any, mode: str) -> None:
        with self._using(writing=True) as table:
            bags = inputs.bags(table, ragged, mode)
            values = inputs.vectors(table, grads, "grads", bags.divisors.shape, of_bags=True)
            table.update(ragged.ids, values, self._session.now(), bags)


def warn_if_most(table: str, deleted: int, rows: int, limit_secs: int | None) -> None:
    if 2 * deleted > rows:
        logger.warning(
            "evict deleted %d of the %d rows of table %r, idle for more than %d seconds. "
            "If the clock is wrong, roll back before the next commit.",
            *(deleted, rows, table, limit_secs),
        )
