"""A table as its users see it."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from emberstore import _checks
from emberstore._arrays import as_ids, as_vectors, require_finite
from emberstore._record import Bools, Floats
from emberstore.admit import Admission
from emberstore.errors import ClosedError
from emberstore.format.layout import to_arrow
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Chunk
from emberstore.init import Initializer
from emberstore.optim import Optimizer
from emberstore.store.declare import declare
from emberstore.store.session import Session
from emberstore.store.stats import TableStats
from emberstore.tiers import expiry
from emberstore.tiers.table import TieredTable

logger = logging.getLogger("emberstore")


class Table:
    """A map from int64 ids to trainable vectors. Get one from `Store.table`.

    Calls are safe from several threads. One that is refused changes nothing.
    """

    def __init__(self, session: Session, name: str, table_id: str) -> None:
        self._session = session
        self._name = name
        self._table_id = table_id
        self._lock = session.table_lock(name)

    def lookup(self, ids: ArrayLike, *, train: bool | None = None) -> Floats:
        """A new array of shape `ids.shape + (dim,)`. Ids without a row read as zeros.

        Training, the default unless the store is read-only, counts the ids, makes rows for those
        that are admitted and marks them as used. `train=False` changes no row, count or time.
        """
        train = not self._session.read_only if train is None else _checks.flag("train", train)
        flat, shape = as_ids(ids)
        with self._using(writing=train) as table:
            vectors = table.lookup(flat, self._session.now() if train else None)
        return vectors.reshape(*shape, vectors.shape[1])

    def update(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """Sum the gradients of equal ids in input order, then step each row once.

        Ids without a row are skipped. If a gradient or a result is not finite, no row changes.
        """
        flat, shape = as_ids(ids)
        with self._using(writing=True) as table:
            if table.state.settings.optimizer is None:
                raise ValueError(
                    f"table {self._name!r} has no optimizer; give it one with "
                    f"store.table({self._name!r}, optimizer=...)"
                )
            table.update(flat, _vectors(table, grads, "grads", shape), self._session.now())

    def assign(self, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Set rows, bypassing admission. Counts stay, and optimizer state starts afresh.

        Of equal ids the last wins.
        """
        flat, shape = as_ids(ids)
        with self._using(writing=True) as table:
            values = _vectors(table, vectors, "vectors", shape)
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
        if 2 * deleted > before:
            logger.warning(
                "evict deleted %d of the %d rows of table %r, idle for more than %d seconds. "
                "If the clock is wrong, roll back before the next commit.",
                *(deleted, before, self._name, limit),
            )
        return deleted

    def scan(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Every row as of this call, in any order and bounded memory. Training may go on."""
        with self._using() as table:
            schema = _project(table.state.settings.layout.schema, columns)
            chunks = table.tiers.stream()

        return pa.RecordBatchReader.from_batches(schema, _Scan(self._session, chunks, schema))

    def rows(self, ids: ArrayLike) -> pa.Table:
        """The rows that these ids have, each once, in order of first appearance."""
        flat, _ = as_ids(ids)
        with self._using() as table:
            schema = table.state.settings.layout.schema
            return pa.Table.from_batches([to_arrow(table.rows(flat), schema)])

    def stats(self) -> TableStats:
        with self._using() as table:
            return TableStats._of(table.tiers)

    def __len__(self) -> int:
        with self._using() as table:
            return table.state.rows

    def __bool__(self) -> bool:
        return True  # an empty table is still a table

    def __contains__(self, row_id: int) -> bool:
        return bool(self.contains(_checks.row_id("id", row_id)))

    def __repr__(self) -> str:
        return f"<emberstore.Table {self._name!r} of {self._session.path}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Table cannot be pickled or copied; open its store by path instead")

    @property
    def name(self) -> str:
        return self._name

    @property
    def updates(self) -> int:
        """The number of accepted update calls, empty ones too."""
        with self._using() as table:
            return table.state.updates

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's own rule: setting its `lr` takes effect at the next update."""
        return self._settings.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        with self._session.whole(writing=True) as engine, self._using():
            declare(engine, self._name, {"optimizer": optimizer}, reset_optimizer=False)

    @property
    def initializer(self) -> Initializer:
        return dataclasses.replace(self._settings.initializer)

    @property
    def admission(self) -> Admission | None:
        admission = self._settings.admission
        return admission and dataclasses.replace(admission)

    @property
    def dim(self) -> int:
        return self._settings.dim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._settings.dtype)

    @property
    def capacity(self) -> int | str | None:
        return self._settings.capacity

    @property
    def padding_id(self) -> int | None:
        return self._settings.padding_id

    @property
    def demote_after_secs(self) -> int | None:
        return self._settings.demote_after_secs

    @property
    def max_cold_secs(self) -> int | None:
        return self._settings.max_cold_secs

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def _settings(self) -> TableSettings:
        with self._using() as table:
            return table.state.settings

    @contextlib.contextmanager
    def _using(self, *, writing: bool = False) -> Iterator[TieredTable]:
        self._session.check_process()
        with self._lock:
            table = self._session.engine(writing=writing).tables.get(self._name)
            if table is None or table.state.table_id != self._table_id:
                raise ClosedError(
                    f"table {self._name!r} was dropped, or rolled back to before it was made"
                )
            yield table


class _Scan:
    """Unlike a generator, it goes on failing once it has failed, and never looks finished."""

    def __init__(self, session: Session, chunks: Iterator[Chunk], schema: pa.Schema) -> None:
        self._session, self._chunks, self._schema = session, chunks, schema
        self._error: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        self._session.check_process()
        if self._error:
            raise ClosedError(f"this scan was ended by {self._error!r}; start another")
        try:
            for chunk in self._chunks:
                if len(chunk.rows):
                    return to_arrow(chunk.rows, self._schema)
        except BaseException as error:
            self._error = error
            raise
        raise StopIteration


def _vectors(table: TieredTable, values: Any, argument: str, shape: tuple[int, ...]) -> Floats:
    settings = table.state.settings
    return as_vectors(values, argument, shape, settings.dim, np.dtype(settings.dtype))


def _project(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    names = list(columns)
    if not names or not all(name in schema.names for name in names):
        raise ValueError(f"columns must be some of {schema.names}, not {_checks.show(names)}")
    return pa.schema([schema.field(name) for name in names])
