"""A table's rows as a stream of Arrow batches."""

from collections.abc import Iterator, Sequence
from typing import Self

import pyarrow as pa

from emberstore._base import checks
from emberstore._base.record import Chunk
from emberstore.errors import ClosedError
from emberstore.format.layout import to_arrow
from emberstore.store.leases import Lease
from emberstore.store.session import Session


class Scan:
    """Unlike a generator, it goes on failing once it has failed, and never looks finished.

    Make it while the table is locked. It keeps to its commit through a reader's refreshes.
    """

    def __init__(self, session: Session, chunks: Iterator[Chunk], schema: pa.Schema) -> None:
        self._session, self._chunks, self._schema = session, chunks, schema
        self._error: BaseException | None = None
        self._lease: Lease | None = session.leases.in_use()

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
            self._error, self._lease = error, None
            self._session.life.stop_daemon_at_exit()
            raise
        self._lease = None
        raise StopIteration


def project(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    names = list(columns)
    if not names or not all(name in schema.names for name in names):
        raise ValueError(f"columns must be some of {schema.names}, not {checks.show(names)}")
    return pa.schema([schema.field(name) for name in names])
