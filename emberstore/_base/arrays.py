"""Users' ids, vectors, bags and sparse matrices, checked once and turned into flat arrays."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.record import Floats, Ints

MAX_BATCH = 2**30
_INT64 = np.dtype(np.int64)


def as_ids(ids: Any, argument: str = "ids") -> tuple[Ints, tuple[int, ...]]:
    """A flat int64 copy of the ids, which the caller cannot change under us, and their shape."""
    if type(ids) is np.ndarray and ids.dtype is _INT64 and ids.size <= MAX_BATCH:
        return ids.flatten(), ids.shape  # The checks would cost a small call more than this copy.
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
    """Refuse NaN and infinity. The error names the id, or the bag if `ids` is None."""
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
    """Convert ids one by one. NumPy finds no integer type for `[]` or for `[-1, 2**63]`."""
    objects = np.asarray(ids, dtype=object)
    numbers = [checks.row_id(f"each of {argument}", item) for item in objects.flat]
    return np.array(numbers, np.int64).reshape(objects.shape)


class Ragged(NamedTuple):
    """Bags of ids. Bag `i` is `ids[offsets[i] : offsets[i + 1]]`."""

    ids: Ints
    offsets: Ints
    weights: Any  # These are unchecked until the table's dtype is known, and may be None.

    def weights_in(self, dtype: np.dtype[Any]) -> Floats:
        """One finite weight for each id, or an empty array if there are none."""
        if self.weights is None:
            return np.empty(0, dtype)
        weights = as_reals(self.weights, "weights", dtype)
        if weights.shape != self.ids.shape:
            raise ValueError(
                f"weights has shape {weights.shape}, but the ids have {self.ids.shape}"
            )
        if not (finite := np.isfinite(weights)).all():
            at = finite.argmin()
            raise ValueError(
                f"weights must be finite as {dtype}, but weights[{at}] is {weights[at]}"
            )
        return weights


def is_list_array(values: Any) -> bool:
    kinds = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(values, pa.Array | pa.ChunkedArray) and isinstance(values.type, kinds)


def as_bags(ids: Any, offsets: Any, weights: Any) -> Ragged:
    if is_list_array(ids):
        if offsets is not None:
            raise ValueError("offsets must be left out when ids is an Arrow list array")
        ids, offsets = _unnest(ids)
        if is_list_array(weights):
            weights, weight_offsets = _unnest(weights)
            if not np.array_equal(offsets, weight_offsets):
                raise ValueError("weights must have lists of the same lengths as those of ids")
    elif offsets is None:
        raise TypeError("offsets is needed, unless ids is an Arrow list array")
    return _checked_bags(ids, offsets, weights, "ids", "offsets")


def matrix_as_bags(sparse: Any) -> Ragged:
    """A matrix's rows as bags. Duplicate entries stay apart, so each counts as a sighting."""
    if isinstance(sparse, tuple) and len(sparse) == 3:
        indptr, indices, values = sparse
        return _checked_bags(indices, indptr, values, "indices", "indptr")
    if not hasattr(sparse, "tocoo"):
        raise TypeError(
            "sparse must be a SciPy sparse matrix or a tuple (indptr, indices, values), "
            f"not {checks.show(sparse)}"
        )
    if len(sparse.shape) != 2:
        raise ValueError(f"sparse must have two dimensions, not the shape {sparse.shape}")
    if sparse.format == "csr":
        return matrix_as_bags(
            (sparse.indptr, sparse.indices[: sparse.nnz], sparse.data[: sparse.nnz])
        )
    entries = sparse.tocoo()
    order = entries.row.argsort(kind="stable")
    indptr = entries.row[order].searchsorted(np.arange(sparse.shape[0] + 1))
    return matrix_as_bags((indptr, entries.col[order], entries.data[order]))


def _unnest(lists: Any) -> tuple[pa.Array, Ints]:
    """The values and offsets of Arrow lists. A null list counts as an empty one."""
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    values = lists.flatten()
    if pa.types.is_null(values.type):  # Arrow gives this type when every list is empty.
        values = values.cast(pa.int64())
    return values, np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def _checked_bags(ids: Any, offsets: Any, weights: Any, ids_name: str, name: str) -> Ragged:
    (flat, ids_shape), (ends, shape) = as_ids(ids, ids_name), as_ids(offsets, name)
    if len(ids_shape) != 1:
        raise ValueError(f"{ids_name} must be flat, not of shape {ids_shape}")
    if len(shape) != 1 or not len(ends):
        raise ValueError(f"{name} must be flat, with one entry more than there are bags: {shape}")
    if ends[0] != 0:
        raise ValueError(f"{name}[0] must be 0, not {ends[0]}")
    if (falling := ends[1:] < ends[:-1]).any():
        at = falling.argmax() + 1
        raise ValueError(f"{name}[{at}] is {ends[at]}, below the {ends[at - 1]} before it")
    if ends[-1] != len(flat):
        raise ValueError(
            f"{name}[{len(ends) - 1}] is {ends[-1]}, but the last entry must be the number of "
            f"{ids_name}, {len(flat)}"
        )
    return Ragged(flat, ends, weights)
