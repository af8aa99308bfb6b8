"""MindSpore's forms of ids and bags, as requests."""

from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.nn._request import IdRequest


class Input(NamedTuple):
    request: IdRequest
    device: str
    weights: Tensor | None = None  # the tensor that the weights' gradient goes to


def to_numpy(tensor: Tensor) -> Any:
    """No copy is made if the tensor is on the CPU and NumPy has its dtype."""
    return (tensor.float() if tensor.dtype == ms.bfloat16 else tensor).asnumpy()


def from_numpy(array: Any, device: str) -> Tensor:
    """No copy is made if the device is the CPU."""
    tensor = ms.from_numpy(array)
    return tensor if device == "CPU" else tensor.move_to(device.partition(":")[0])


def of_ids(ids: Any) -> Input:
    if _is_sparse(ids):
        raise TypeError("a sparse tensor holds bags; give it to an EmbeddingBag")
    return Input(IdRequest.of_ids(_array(ids, "ids")), ids.device)


def of_bags(ids: Any, offsets: Any, weights: Any, mode: str) -> Input:
    if _is_sparse(ids):
        if offsets is not None or weights is not None:
            raise ValueError("offsets and weights must be left out: a sparse tensor has its own")
        return _of_sparse(ids, mode)
    values = None if weights is None else _array(weights, "weights")
    if offsets is None:
        request = IdRequest.of_padded(_array(ids, "ids"), values, mode)
    else:
        request = IdRequest.of_offsets(_array(ids, "ids"), _array(offsets, "offsets"), values, mode)
    return Input(request, ids.device, weights)


def every_id(ids: Any) -> Ints:
    """The ids in an input of any form."""
    return (_of_sparse(ids, "sum") if _is_sparse(ids) else of_ids(ids)).request.ids


def _of_sparse(matrix: Any, mode: str) -> Input:
    """Column numbers are ids, and values their weights."""
    if len(matrix.shape) != 2:
        raise ValueError(f"a sparse input must have two dimensions, not the shape {matrix.shape}")
    if isinstance(matrix, ms.CSRTensor):
        return of_bags(matrix.indices, matrix.indptr, matrix.values, mode)
    (rows, ids), weights = to_numpy(matrix.indices).T, matrix.values
    request = IdRequest.of_coordinates(rows, ids, to_numpy(weights), mode, matrix.shape[0])
    return Input(request, matrix.indices.device, weights)


def _is_sparse(value: object) -> bool:
    return isinstance(value, ms.COOTensor | ms.CSRTensor)


def _array(value: object, argument: str) -> Any:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} must be a dense tensor, not {checks.show(value)}")
    return to_numpy(value)
