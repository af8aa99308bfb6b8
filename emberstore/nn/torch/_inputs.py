"""PyTorch's forms of ids and bags, as requests."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.nn._request import MODES, IdRequest

CPU = torch.device("cpu")

_MODES = (*MODES, "max")
_INT64, _new = torch.int64, tuple.__new__
_is_tracing, _is_transforming = torch._C._is_tracing, torch._C._are_functorch_transforms_active


class Input(NamedTuple):
    request: IdRequest
    device: torch.device
    weights: Tensor | None = None  # the tensor that the weights' gradient goes to
    offsets: Tensor | None = None  # if the result is to be a jagged tensor
    maxima: IdRequest | None = None  # the bags, if the request's vectors are to be pooled by "max"


def checked_mode(mode: object) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {checks.show(mode)}")
    return mode


def checked_transfer(transfer: object) -> str | None:
    if transfer is None or (isinstance(transfer, str) and transfer in ("distinct", "vectors")):
        return transfer
    raise ValueError(f'transfer must be "distinct", "vectors" or None, not {checks.show(transfer)}')


def to_numpy(tensor: Tensor) -> Any:
    """No copy is made if the tensor is on the CPU and NumPy has its dtype."""
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.float()
    try:
        return tensor.numpy()  # This takes half the time, but refuses some tensors.
    except (RuntimeError, TypeError):
        return tensor.numpy(force=True)


def of_ids(ids: object) -> Input:
    if type(ids) is Tensor and ids.dtype is _INT64 and not (_is_tracing() or _is_transforming()):
        try:
            array = ids.numpy()
        except (RuntimeError, TypeError):  # It is nested, sparse or on a GPU.
            pass
        else:  # The usual case takes a third of the time without the checks and the keywords.
            fields = array.flatten(), array.shape, None, None, "sum", None, True, None
            return _new(Input, (_new(IdRequest, fields), CPU, None, None, None))
    ids = _tensor(ids, "input")
    if ids.is_nested:
        values, offsets = _unnest(ids)
        return of_ids(values)._replace(offsets=offsets)
    if ids.layout is not torch.strided:
        raise TypeError("a sparse tensor holds bags; give it to an EmbeddingBag")
    return Input(IdRequest.of_ids(to_numpy(ids)), ids.device)


def of_bags(ids: object, offsets: object, weights: object, mode: str, *, closed: bool) -> Input:
    """`closed` says that the offsets end with the number of ids."""
    if mode == "max":
        return _as_maxima(of_bags(ids, offsets, weights, "sum", closed=closed))
    ids = _tensor(ids, "input")
    weights = None if weights is None else _tensor(weights, "per_sample_weights")
    if offsets is not None:
        if ids.is_nested or ids.layout is not torch.strided or ids.dim() != 1:
            raise ValueError("offsets go only with flat ids; other inputs have a bag in each row")
        make = IdRequest.of_offsets if closed else IdRequest.of_starts
        offsets = to_numpy(_tensor(offsets, "offsets"))
        return Input(make(to_numpy(ids), offsets, _values(weights), mode), ids.device, weights)
    if ids.is_nested:
        return _of_nested(ids, weights, mode)
    if ids.layout is not torch.strided:
        if weights is not None:
            raise ValueError("per_sample_weights must be left out: a sparse tensor has its own")
        return _of_sparse(ids, mode)
    return Input(IdRequest.of_padded(to_numpy(ids), _values(weights), mode), ids.device, weights)


def of_lengths(jagged: Any, mode: str) -> Input:
    """Bags as values with lengths, and perhaps weights."""
    if mode == "max":
        return _as_maxima(of_lengths(jagged, "sum"))
    if (parts := parts_of(jagged)) is None:
        raise TypeError(
            "expected a tensor, (values, lengths) or (values, lengths, weights), "
            f"not {checks.show(jagged)}"
        )
    ids, lengths = _tensor(parts[0], "values"), _tensor(parts[1], "lengths")
    weights = None if parts[2] is None else _tensor(parts[2], "weights")
    request = IdRequest.of_lengths(to_numpy(ids), to_numpy(lengths), _values(weights), mode)
    return Input(request, ids.device, weights)


def parts_of(jagged: Any) -> tuple[Any, Any, Any] | None:
    """The values, lengths and weights, unchecked. It is None for a value of another form."""
    if isinstance(jagged, (tuple, list)):
        if len(jagged) in (2, 3):
            return jagged[0], jagged[1], jagged[2] if len(jagged) == 3 else None
    elif hasattr(jagged, "weights_or_none"):  # TorchRec's JaggedTensor
        return jagged.values(), jagged.lengths(), jagged.weights_or_none()
    return None


def of_sequences(jagged: object) -> Input:
    """Values with lengths, where each id gets its own vector. TorchRec ignores weights here too."""
    request, device, *_ = of_lengths(jagged, "sum")
    offsets = torch.tensor(request.offsets, device=CPU)
    return Input(IdRequest(request.ids, request.ids.shape), device, offsets=offsets)


def with_options(given: Input, observe: object, return_found: object = False) -> Input:
    return given._replace(request=given.request.with_options(observe, return_found))


def found_in(given: Input, ids: Tensor) -> Tensor:
    """After the read: which entries of `ids`, that `given` was made from, had a row."""
    request = given.request
    if ids.layout is torch.sparse_coo:  # Coalescing has sorted the entries, and merged some.
        return torch.from_numpy(np.isin(to_numpy(ids._indices()[1]), request.ids[request.found]))
    return torch.from_numpy(request.found_as_given())


def every_id(ids: object) -> Ints:
    """The ids in an input of any form."""
    ids = _tensor(ids, "input")
    sparse = ids.layout is not torch.strided and not ids.is_nested
    return (_of_sparse(ids, "sum") if sparse else of_ids(ids)).request.ids


def _as_maxima(bags: Input) -> Input:
    if bags.weights is not None:
        raise ValueError('mode="max" takes no weights, and so no sparse matrix either')
    ids = bags.request.ids
    return Input(IdRequest(ids, ids.shape), bags.device, maxima=bags.request)


def _of_nested(ids: Tensor, weights: Tensor | None, mode: str) -> Input:
    values, offsets = _unnest(ids)
    if weights is not None:
        weights, weight_offsets = _unnest(weights) if weights.is_nested else (weights, None)
        if weight_offsets is None or not torch.equal(offsets, weight_offsets):
            raise ValueError("per_sample_weights must be nested, with the lengths of the ids")
    return of_bags(values, offsets, weights, mode, closed=True)


def _of_sparse(matrix: Tensor, mode: str) -> Input:
    """Column numbers are ids, and values their weights."""
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise TypeError(f"a sparse input must be COO or CSR, not {matrix.layout}")
    if matrix.dim() != 2 or matrix.dense_dim():
        raise ValueError(
            f"a sparse input must have two sparse dimensions and no other, not the shape "
            f"{tuple(matrix.shape)} with {matrix.sparse_dim()} sparse"
        )
    if matrix.layout is torch.sparse_csr:
        ids, offsets = matrix.col_indices(), matrix.crow_indices()
        return of_bags(ids, offsets, matrix.values(), mode, closed=True)
    matrix = matrix.coalesce()  # Autograd reaches only a coalesced matrix's values.
    (rows, ids), weights = to_numpy(matrix.indices()), matrix.values()
    request = IdRequest.of_coordinates(rows, ids, to_numpy(weights), mode, len(matrix))
    return Input(request, matrix.device, weights)


def _unnest(nested: Tensor) -> tuple[Tensor, Tensor]:
    """A nested tensor's flat values, and offsets from 0 to their number."""
    if nested.layout is torch.jagged:
        jagged: Any = nested.contiguous()  # `narrow` leaves gaps between the rows.
        return jagged.values(), jagged.offsets()
    rows = nested.unbind()
    lengths = torch.tensor([0, *map(len, rows)], device=nested.device)
    return torch.cat(rows), lengths.cumsum(0)


def _values(weights: Tensor | None) -> Any:
    return None if weights is None else to_numpy(weights)


def _tensor(value: object, argument: str) -> Tensor:
    # A trace would keep the example's ids, and give their vectors for any input.
    if _is_tracing() or _is_transforming():
        raise RuntimeError(
            "emberstore's layers call Python, so torch.jit.trace and torch.func cannot take them. "
            "Look the vectors up first, and pass them in"
        )
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} must be a tensor, not {checks.show(value)}")
    return value
