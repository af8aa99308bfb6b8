"""Users' bags and sparse matrices, checked and turned into ids, offsets and weights."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore import _checks
from emberstore._arrays import as_ids, as_reals
from emberstore._record import Floats, Ints


class Ragged(NamedTuple):
    ids: Ints
    offsets: Ints
    weights: Any  # as given, or None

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
    return _checked(ids, offsets, weights, "ids", "offsets")


def matrix_as_bags(sparse: Any) -> Ragged:
    """A matrix's rows as bags. Duplicate entries stay apart, so each counts as a sighting."""
    if isinstance(sparse, tuple) and len(sparse) == 3:
        indptr, indices, values = sparse
        return _checked(indices, indptr, values, "indices", "indptr")
    if not hasattr(sparse, "tocoo"):
        raise TypeError(
            "sparse must be a SciPy sparse matrix or a tuple (indptr, indices, values), "
            f"not {_checks.show(sparse)}"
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
    """A null list is an empty one."""
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    values = lists.flatten()
    if pa.types.is_null(values.type):  # how Arrow types lists that are all empty
        values = values.cast(pa.int64())
    return values, np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def _checked(ids: Any, offsets: Any, weights: Any, ids_name: str, name: str) -> Ragged:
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
