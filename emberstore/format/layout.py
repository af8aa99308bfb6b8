"""The bytes of a row, and its Arrow columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Floats, Ints, Records, as_matrix
from emberstore.format import precision

HEADER_COLUMNS = ("id", "count", "last_seen")


@dataclass(frozen=True)
class RowLayout:
    """A header, the vector, then each state array, padded to a multiple of 8 bytes."""

    dtype: str
    dim: int
    state: tuple[tuple[str, int], ...]
    state_dtype: str

    @cached_property
    def record(self) -> np.dtype[np.void]:
        fields = (field for array in self._arrays for field in precision.fields_of(*array))
        return np.dtype([*HEADER.descr, *fields], align=True)

    @cached_property
    def schema(self) -> pa.Schema:
        row_id, *usage = [(name, pa.int64()) for name in HEADER_COLUMNS]
        vector, *state = [
            [_arrow_field(array[1], *field) for field in precision.fields_of(*array)]
            for array in self._arrays
        ]
        return pa.schema([row_id, *vector, *usage, *(field for (field,) in state)])

    @cached_property
    def wide(self) -> "RowLayout":
        """The layout in which rules and users see these rows."""
        real = precision.computed_in(self.dtype)
        wide = RowLayout(real, self.dim, self.state, real)
        return self if wide == self else wide

    @cached_property
    def values(self) -> int:
        """How many the vector and the state have together."""
        return self.dim + sum(length for _, length in self.state)

    @cached_property
    def value_bytes(self) -> int:
        """The size of the vector and the state, without the header or padding."""
        fields = (field for array in self._arrays for field in precision.fields_of(*array))
        return np.dtype([*fields]).itemsize

    @cached_property
    def stored_vector(self) -> np.dtype[np.void]:
        """The fields that follow a header and hold the vector."""
        return np.dtype(precision.fields_of(*self._arrays[0]), align=True)

    @property
    def _arrays(self) -> list[tuple[str, str, int]]:
        state = [(name, self.state_dtype, length) for name, length in self.state]
        return [("vector", self.dtype, self.dim), *state]

    def rows_from(self, headers: Records) -> Records:
        """Rows of zeros with the headers of these records."""
        rows = np.zeros(len(headers), self.record)
        _header_bytes(rows)[:] = _header_bytes(headers)
        return rows

    def converted(self, rows: Records, source: "RowLayout") -> Records:
        """Rows of another layout in this one, which has the same arrays or only the vector.

        Values are rounded to the nearest, and one that overflows is a ValueError.
        """
        if source == self:
            return rows
        result = self.rows_from(rows)
        for (name, dtype, length), (_, former, _) in zip(
            self._arrays, source._arrays, strict=False
        ):
            if dtype == former:
                fields = {key: rows[key] for key, *_ in precision.fields_of(name, dtype, length)}
            else:
                values = precision.decode(name, rows, former, length)
                fields = _encoded(name, values, dtype, rows["id"])
            for key, field in fields.items():
                result[key] = field
        return result

    def readable(self, rows: Records, schema: pa.Schema | None = None) -> pa.RecordBatch:
        """Rows as users get them, with some or all of the columns of the wide layout."""
        schema = self.wide.schema if schema is None else schema
        columns = {name: rows[name] for name in HEADER_COLUMNS} | {
            name: precision.decode(name, rows, dtype, length)
            for name, dtype, length in self._arrays
            if name in schema.names
        }
        return to_arrow(columns, schema)

    def packed(self, vectors: Floats, ids: Ints) -> Any:
        """Each vector as the bytes that follow a header. One that overflows is a ValueError."""
        if vectors.dtype.name == self.dtype:
            return vectors.view(np.uint8)
        packed = np.zeros(len(vectors), self.stored_vector)
        for key, field in _encoded("vector", vectors, self.dtype, ids).items():
            packed[key] = field
        return as_matrix(packed, "uint8")


def _encoded(name: str, values: Floats, dtype: str, ids: Ints) -> precision.Fields:
    fields = precision.encode(name, values, dtype)
    for field in fields.values():
        if not (finite := precision.is_finite(field)).all():
            row = np.unravel_index(finite.argmin(), finite.shape)[0]
            raise ValueError(
                f"the {name} of id {ids[row]} holds {max(values[row], key=abs)}, which overflows "
                f"{dtype}; nothing was changed"
            )
    return fields


def _arrow_field(dtype: str, name: str, element: Any, shape: tuple[int, ...] = ()) -> pa.Field:
    kind = pa.from_numpy_dtype(np.dtype(element))
    metadata = {precision.ENCODING_KEY: dtype} if pa.types.is_integer(kind) else None
    return pa.field(name, pa.list_(kind, *shape) if shape else kind, metadata=metadata)


def headers_of(records: Records) -> Records:
    headers: Records = _header_bytes(records).copy().view(HEADER).reshape(-1)
    return headers


def to_arrow(records: Records | dict[str, Any], schema: pa.Schema) -> pa.RecordBatch:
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
