"""The bytes of a row, and its Arrow columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Records, as_matrix

HEADER_COLUMNS = ("id", "count", "last_seen")


@dataclass(frozen=True)
class RowLayout:
    """A header, the vector, then each state array, padded to a multiple of 8 bytes."""

    dtype: str
    dim: int
    state: tuple[tuple[str, int], ...] = ()

    @cached_property
    def record(self) -> np.dtype[np.void]:
        element = np.dtype(self.dtype).newbyteorder("<")
        arrays = [(name, element, (length,)) for name, length in self._arrays]
        return np.dtype([*HEADER.descr, *arrays], align=True)

    @cached_property
    def schema(self) -> pa.Schema:
        element = pa.from_numpy_dtype(np.dtype(self.dtype))
        row_id, *usage = [(name, pa.int64()) for name in HEADER_COLUMNS]
        vector, *state = [(name, pa.list_(element, length)) for name, length in self._arrays]
        return pa.schema([row_id, vector, *usage, *state])

    @property
    def _arrays(self) -> tuple[tuple[str, int], ...]:
        return (("vector", self.dim), *self.state)

    def rows_from(self, headers: Records) -> Records:
        """Rows of zeros with the headers of these records."""
        rows = np.zeros(len(headers), self.record)
        _header_bytes(rows)[:] = _header_bytes(headers)
        return rows


def headers_of(records: Records) -> Records:
    headers: Records = _header_bytes(records).copy().view(HEADER).reshape(-1)
    return headers


def to_arrow(records: Records, schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(
        [_column(records[name]) for name in schema.names], schema=schema
    )


def from_arrow(batch: pa.RecordBatch, dtype: np.dtype[np.void]) -> Records:
    """Records with the batch's columns, which hold no nulls, and zeros in their other fields."""
    records = np.zeros(len(batch), dtype)
    for name in batch.schema.names:
        records[name] = values_of(batch[name])
    return records


def values_of(column: pa.Array) -> Any:
    """A view of a column of numbers, or of fixed-size lists as a matrix."""
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
    return column.to_numpy()


def _column(values: Any) -> pa.Array:
    flat = pa.array(np.ascontiguousarray(values).reshape(-1))
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _header_bytes(records: Records) -> Any:
    return as_matrix(records, "uint8")[:, : HEADER.itemsize]
