"""Users' ids and vectors, checked once for each batch and turned into flat arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from emberstore import _checks
from emberstore._record import Floats, Ints

MAX_BATCH = 2**30


def as_ids(ids: Any, argument: str = "ids") -> tuple[Ints, tuple[int, ...]]:
    """A flat int64 copy of the ids, which the caller cannot change under us, and their shape."""
    array = _as_array(ids, argument)
    if array.dtype == object or (array.dtype.kind == "f" and isinstance(ids, list | tuple | range)):
        array = _from_python_integers(ids, argument)
    if array.dtype.kind not in "iu":
        advice = {
            "f": "; floats lose digits above 2**53",
            "U": "; es.hash_ids makes ids from text",
            "S": "; es.hash_ids makes ids from text",
        }.get(array.dtype.kind, "")
        raise TypeError(f"{argument} must be integers, not {array.dtype}{advice}")
    if array.size > MAX_BATCH:
        raise ValueError(f"{argument} has {array.size} entries; one call takes {MAX_BATCH} at most")
    return array.astype(np.int64, order="C").reshape(-1), array.shape


def as_vectors(
    values: Any,
    argument: str,
    ids_shape: tuple[int, ...],
    dim: int,
    dtype: np.dtype[Any],
    *,
    of_bags: bool = False,
) -> Floats:
    """One contiguous row of `dtype` for each id. Values too large for it become infinite."""
    array = as_reals(values, argument, dtype)
    shape = (*ids_shape, dim)
    if array.shape != shape and not array.shape == ids_shape == (0,):
        owners = f"{ids_shape[0]} bags" if of_bags else f"ids of shape {ids_shape}"
        raise ValueError(
            f"{argument} has shape {array.shape}, but {owners} in a table of dim {dim} need {shape}"
        )
    return array.reshape(-1, dim)


def as_reals(values: Any, argument: str, dtype: np.dtype[Any]) -> Floats:
    array = _as_array(values, argument)
    if array.dtype.kind not in ("fiub" if argument == "weights" else "fiu"):
        raise TypeError(f"{argument} must be real numbers, not {array.dtype}")
    if array.dtype != dtype:
        with np.errstate(over="ignore"):
            array = array.astype(dtype, order="C")
    flags = array.flags
    reals: Floats = array if flags.c_contiguous and flags.aligned else array.copy()
    return reals


def require_finite(vectors: Floats, argument: str, ids: Ints | None) -> None:
    """Without `ids`, the vectors belong to bags."""
    finite = np.isfinite(vectors)
    if not finite.all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        owner = f"bag {row}" if ids is None else f"id {ids[row]} at position {row}"
        raise ValueError(
            f"{argument} must be finite as {vectors.dtype}, but the one for {owner} "
            f"holds {vectors[row, column]}; nothing was changed"
        )


def _as_array(values: Any, argument: str) -> Any:
    if type(values) is np.ndarray:
        return values
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _from_arrow(values, argument)
    if np.ma.is_masked(values):
        raise ValueError(f"{argument} has masked entries; fill or drop them first")
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{argument} must be a rectangular array: {error}") from None


def _from_arrow(array: Any, argument: str) -> Any:
    if array.null_count:
        raise ValueError(f"{argument} has {array.null_count} nulls; fill or drop them first")
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_fixed_size_list(array.type):
        values = _from_arrow(array.flatten(), argument)
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    return array.to_numpy(zero_copy_only=False)


def _from_python_integers(ids: Any, argument: str) -> Ints:
    """For lists that NumPy turns into floats or objects: empty, or with both signs and 2**63."""
    objects = np.asarray(ids, dtype=object)
    numbers = [_checks.row_id(f"each of {argument}", item) for item in objects.flat]
    return np.array(numbers, np.int64).reshape(objects.shape)
