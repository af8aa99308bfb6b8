"""Spark ML's vectors: structs, each of which is dense (type 1) or sparse (type 0)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .convert import first
from .errors import Fault

FIELDS = ["type", "size", "indices", "values"]


def is_vector(stored: pa.DataType) -> bool:
    if not pa.types.is_struct(stored) or [field.name for field in stored] != FIELDS:
        return False
    return all(pa.types.is_integer(field.type) for field in list(stored)[:2]) and all(
        pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
        for field in list(stored)[2:]
    )


def sizes(cells: pa.StructArray) -> list[int]:
    return [row["size"] or len(row["values"] or ()) for row in cells.to_pylist() if row]


def to_lists(cells: pa.StructArray, width: int) -> pa.Array:
    kinds, lengths, indices, values = cells.flatten()
    is_sparse = pc.equal(kinds, 0).fill_null(False)
    if first(is_sparse) is None:
        return values
    indices, numbers = indices.filter(is_sparse), values.filter(is_sparse)
    places = indices.flatten().to_numpy(zero_copy_only=False)
    fits = pc.list_value_length(indices).equals(pc.list_value_length(numbers))
    is_even = pc.all(pc.equal(lengths.filter(is_sparse), width), skip_nulls=False).as_py()
    if not (fits and is_even and places.dtype.kind == "i" and np.isin(places, range(width)).all()):
        raise Fault(f"a sparse vector does not have {width} values; save vectors of one length")
    dense = np.zeros((len(indices), width))
    rows = pc.list_parent_indices(indices).to_numpy()
    dense[rows, places] = numbers.flatten().cast(pa.float64(), safe=False)
    filled = pa.FixedSizeListArray.from_arrays(dense.ravel(), width).cast(values.type)
    is_sparse = is_sparse.to_numpy(zero_copy_only=False)
    order = np.where(is_sparse, len(cells) + is_sparse.cumsum() - 1, np.arange(len(cells)))
    return pa.concat_arrays([values, filled]).take(order)
