"""Paddle's forms of ids and bags, as requests."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.nn._request import IdRequest


class Input(NamedTuple):
    request: IdRequest
    place: Any
    weights: Tensor | None = None  # what the weights' gradient goes to: dense, or a CSR matrix


def to_numpy(tensor: Tensor) -> Any:
    """No copy is made if the tensor is on the CPU and NumPy has its dtype."""
    if tensor.dtype == paddle.bfloat16:  # NumPy would get its bits as integers.
        tensor = tensor.astype("float32")
    if tensor.place.is_cpu_place() and tensor.size:
        return np.from_dlpack(tensor.detach())
    return tensor.numpy()


def from_numpy(array: Any, place: Any) -> Tensor:
    """No copy is made if the place is the CPU."""
    if place.is_cpu_place() and array.size:
        return paddle.from_dlpack(array)
    return paddle.to_tensor(array, place=place)


def of_ids(ids: Any) -> Input:
    if _tensor(ids, "ids").is_sparse():
        raise TypeError("a sparse tensor holds bags; give it to an EmbeddingBag")
    return Input(IdRequest.of_ids(to_numpy(ids)), ids.place)


def of_bags(ids: Any, offsets: Any, weights: Any, mode: str) -> Input:
    if _tensor(ids, "ids").is_sparse():
        if offsets is not None or weights is not None:
            raise ValueError("offsets and weights must be left out: a sparse tensor has its own")
        return _of_sparse(ids, mode)
    values = None if weights is None else to_numpy(_dense(weights, "weights"))
    if offsets is None:
        return Input(IdRequest.of_padded(to_numpy(ids), values, mode), ids.place, weights)
    offsets = to_numpy(_dense(offsets, "offsets"))
    return Input(IdRequest.of_offsets(to_numpy(ids), offsets, values, mode), ids.place, weights)


def every_id(ids: Any) -> Ints:
    """The ids in an input of any form."""
    return (_of_sparse(ids, "sum") if _tensor(ids, "ids").is_sparse() else of_ids(ids)).request.ids


def _of_sparse(matrix: Tensor, mode: str) -> Input:
    """Column numbers are ids, and values their weights."""
    values = matrix.values()
    if matrix.ndim != 2 or values.ndim != 1:
        raise ValueError(
            f"a sparse input must have two sparse dimensions and no other, not the shape "
            f"{tuple(matrix.shape)} with {matrix.ndim - values.ndim + 1} sparse"
        )
    if matrix.is_sparse_csr():
        ids, offsets = to_numpy(matrix.cols()), to_numpy(matrix.crows())
        request = IdRequest.of_offsets(ids, offsets, to_numpy(values), mode)
        # Paddle cannot differentiate a CSR matrix's `values()`, so the matrix stands for them.
        return Input(request, matrix.place, matrix)
    rows, ids = to_numpy(matrix.indices())
    request = IdRequest.of_coordinates(rows, ids, to_numpy(values), mode, matrix.shape[0])
    return Input(request, matrix.place, values)


def _dense(value: object, argument: str) -> Tensor:
    if (tensor := _tensor(value, argument)).is_sparse():
        raise TypeError(f"{argument} must be dense, as the ids are")
    return tensor


def _tensor(value: object, argument: str) -> Tensor:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "these layers call Python, so they run only in dynamic mode. Give paddle.jit.to_static "
            "the layers after them, or pass it full_graph=False"
        )
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} must be a tensor, not {checks.show(value)}")
    return value
