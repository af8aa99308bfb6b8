"""TensorFlow's forms of ids and bags. A graph has no values yet, so requests are made later."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from emberstore.nn._request import IdRequest


class Input(NamedTuple):
    make: Callable[..., IdRequest]  # takes the values of `tensors`, and then of any weights
    tensors: tuple[tf.Tensor, ...]
    weights: tf.Tensor | None
    shape: tf.TensorShape  # of the result without its last axis, as far as it is known
    nest: Callable[[tf.Tensor], Any] = lambda vectors: vectors  # gives a ragged result its rows
    pooled: bool = True


def of_ids(ids: Any) -> Input:
    if isinstance(ids, tf.RaggedTensor):
        return of_ids(ids.flat_values)._replace(nest=ids.with_flat_values)
    if isinstance(ids, tf.SparseTensor):
        raise TypeError("a sparse tensor holds bags; give it to an EmbeddingBag")
    ids = _integers(ids, "ids")
    return Input(IdRequest.of_ids, (ids,), None, ids.shape, pooled=False)


def of_bags(ids: Any, offsets: Any, weights: Any, mode: str) -> Input:
    if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
        if offsets is not None:
            raise ValueError("offsets go only with flat ids; other inputs have a bag in each row")
        if weights is not None and type(weights) is not type(ids):
            raise TypeError(f"weights must be a {type(ids).__name__}, as the ids are")
        return (_of_ragged if isinstance(ids, tf.RaggedTensor) else _of_sparse)(ids, weights, mode)
    ids, weights = _integers(ids, "ids"), _reals(weights)
    if offsets is None:
        return Input(functools.partial(_padded, mode), (ids,), weights, ids.shape[:-1])
    offsets = _integers(offsets, "offsets")
    ends = offsets.shape[0] if offsets.shape.rank == 1 else None
    shape = tf.TensorShape([ends - 1 if ends else None])
    return Input(functools.partial(_with_offsets, mode), (ids, offsets), weights, shape)


def every_id(ids: Any) -> tf.Tensor:
    """The ids in an input of any form."""
    if isinstance(ids, tf.SparseTensor):
        return ids.indices[:, -1] if ids.dtype.is_floating else ids.values
    return of_ids(ids).tensors[0]


def _of_ragged(ids: tf.RaggedTensor, weights: tf.RaggedTensor | None, mode: str) -> Input:
    """The bags lie along the last axis. The other axes stay as they are."""
    if weights is not None:
        weights = _checked_layout(ids.row_splits, weights.row_splits, weights.values)
    if ids.values.shape.rank == 1:
        return of_bags(ids.values, ids.row_splits, weights, mode)
    inner = of_bags(ids.values, None, weights, mode)
    return inner._replace(nest=lambda vectors: ids.with_values(inner.nest(vectors)))


def _of_sparse(matrix: tf.SparseTensor, weights: tf.SparseTensor | None, mode: str) -> Input:
    """Integer values are ids. Real values are weights, and their column numbers the ids."""
    if matrix.shape.rank not in (2, None):
        raise ValueError(f"a sparse input must have two dimensions, not the shape {matrix.shape}")
    if matrix.dtype.is_floating:
        if weights is not None:
            raise ValueError("weights must be left out: a sparse tensor of reals has its own")
        weights = matrix.values
    elif weights is not None:
        weights = _checked_layout(matrix.indices, weights.indices, weights.values)
    tensors = matrix.indices, _integers(every_id(matrix), "ids"), matrix.dense_shape
    shape = tf.TensorShape([matrix.shape[0]])
    return Input(functools.partial(_coordinates, mode), tensors, _reals(weights), shape)


def _checked_layout(layout: tf.Tensor, weights_layout: tf.Tensor, weights: Any) -> Any:
    """The weights, once they are known to be laid out as the ids are."""

    def check(one: Any, other: Any) -> bool:
        if not np.array_equal(one, other):
            raise ValueError("weights must have an entry for each id, in the same places")
        return True

    if tf.executing_eagerly():
        check(layout, weights_layout)
        return weights
    with tf.control_dependencies([tf.numpy_function(check, [layout, weights_layout], tf.bool)]):
        return tf.identity(weights)


def _padded(mode: str, ids: Any, weights: Any = None) -> IdRequest:
    return IdRequest.of_padded(ids, weights, mode)


def _with_offsets(mode: str, ids: Any, offsets: Any, weights: Any = None) -> IdRequest:
    return IdRequest.of_offsets(ids, offsets, weights, mode)


def _coordinates(mode: str, indices: Any, ids: Any, shape: Any, weights: Any = None) -> IdRequest:
    if len(shape) != 2:
        raise ValueError(f"a sparse input must have two dimensions, not the shape {shape}")
    return IdRequest.of_coordinates(indices[:, 0], ids, weights, mode, shape[0])


def require_integers(dtype: Any, argument: str) -> None:
    if not tf.as_dtype(dtype).is_integer:
        raise TypeError(
            f"{argument} must be integers, not {tf.as_dtype(dtype).name}. A Keras model makes its "
            'inputs floats unless it starts with keras.Input(..., dtype="int64")'
        )


def _integers(values: Any, argument: str) -> tf.Tensor:
    tensor = tf.convert_to_tensor(values, dtype_hint=tf.int64)
    require_integers(tensor.dtype, argument)
    return tensor


def _reals(weights: Any) -> tf.Tensor | None:
    if weights is None:
        return None
    if isinstance(weights, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"weights must be dense, as the ids are, not a {type(weights).__name__}")
    weights = tf.convert_to_tensor(weights)
    return weights if weights.dtype == tf.float64 else tf.cast(weights, tf.float32)
