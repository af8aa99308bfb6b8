"""A table's read as a differentiable operation, eager or in a graph. It needs no Keras."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from emberstore.nn._link import NotSteppedWarning, Use
from emberstore.nn.tensorflow._inputs import Input
from emberstore.nn.tensorflow._mailbox import Mailbox


def call(function: Callable[..., Any], tensors: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """Run a function from arrays to a list of arrays: now, or whenever the graph runs."""
    if not tf.executing_eagerly():
        return tf.numpy_function(function, list(tensors), list(dtypes), stateful=True)
    # The call is direct, since an operation would turn every error into one of TensorFlow's.
    results = function(*(np.asarray(tensor) for tensor in tensors))
    return [tf.convert_to_tensor(result) for result in results]


@tf.autograph.experimental.do_not_convert
def read(
    mailbox: Mailbox,
    given: Input,
    use: Use,
    anchor: tf.Tensor,
    *,
    guessed: bool,
    watched: bool = False,
) -> Any:
    """Read vectors. Differentiating by `anchor`, a float32 scalar, gathers the table's gradient.

    Nothing is kept in Python between the two passes, so a graph may run either any number of times.
    `guessed` says that the caller did not choose the use, and `watched` that a tape records a
    layer that is not frozen.
    """
    link, dtype = mailbox.link, tf.as_dtype(mailbox.link.dtype)
    weights = [] if given.weights is None else [given.weights]
    # The weights' gradient needs the rows as they were before any step. Evaluation seldom asks.
    keeps_entries = bool(weights) and use is not Use.EVALUATE
    borrowed = not tf.executing_eagerly()  # A graph reuses the memory of the arrays it passes in.
    this_read = object()

    def forward(*arrays: Any) -> list[Any]:
        request = given.make(*arrays)
        if use is Use.TRAIN:
            mailbox.flush()
        if watched:
            link.expect_gradient()
        return [link.read(request, use), *([link.entries(request)] if keeps_entries else [])]

    def gather(caller: object, grads: Any, *arrays: Any) -> list[Any]:
        grads = grads.copy() if borrowed else grads
        mailbox.warn_if_repeated(this_read, caller, grads)
        mailbox.deliver(given.make(*arrays), grads)
        # NaN lets a loss scaler see an overflow that only the table's gradient has.
        return [np.float32(0 if np.isfinite(grads).all() else "nan")]

    def for_weights(grads: Any, *arrays: Any) -> list[Any]:
        request = given.make(*arrays[keeps_entries:])
        entries = arrays[0] if keeps_entries else link.entries(request)
        return [link.weight_grads(request, entries, grads).reshape(arrays[-1].shape)]

    @tf.custom_gradient
    def differentiable(_anchor: tf.Tensor, *weights: tf.Tensor) -> Any:
        tensors = [*given.tensors, *weights]
        vectors, *entries = call(forward, tensors, [dtype] * (1 + keeps_entries))
        vectors.set_shape(given.shape.concatenate([link.dim]))

        def backward(grads: Any) -> list[Any]:
            grads = tf.convert_to_tensor(grads)  # A later `tf.gather` gives IndexedSlices.
            results = [None]
            if use.learns:
                results = call(functools.partial(gather, object()), [grads, *tensors], [tf.float32])
                results[0].set_shape(())
            elif guessed:
                warnings.warn(_evaluated(link.table.name), stacklevel=2)
            for each in weights:
                (result,) = call(for_weights, [grads, *entries, *tensors], [dtype])
                result.set_shape(each.shape)
                results.append(tf.cast(result, each.dtype))
            return results

        return vectors, backward

    if not tf.executing_eagerly():  # TensorFlow moves a graph's tensors to where they are used.
        return given.nest(differentiable(anchor, *weights))
    vectors, device = differentiable(anchor, *weights), given.tensors[0].device
    if vectors.device != device:
        with tf.device(device):
            vectors = tf.identity(vectors)
    return given.nest(vectors)


def _evaluated(name: str) -> NotSteppedWarning:
    return NotSteppedWarning(
        f"a gradient reached table {name!r}, which was read for evaluation, so it is not learning. "
        "Call the model with training=True, or with training=False if that is meant"
    )
