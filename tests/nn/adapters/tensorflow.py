"""TensorFlow for the contract suite. See torch.py for what each name means."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import emberstore.nn.tensorflow as nn  # noqa: F401

tanh, total = tf.tanh, tf.reduce_sum
_unsaid = []


@contextlib.contextmanager
def no_grad():
    """TensorFlow's is a call outside any tape, that says nothing of training."""
    _unsaid.append(True)
    try:
        yield
    finally:
        _unsaid.pop()


def tensor(array):
    return tf.constant(np.asarray(array))


def variable(array):
    return tf.Variable(array)


def assign(variable, array):
    variable.assign(array)


def numpy(tensor):
    return tf.convert_to_tensor(tensor).numpy()


def model(*layers):
    outer, inner = keras.Model(), keras.layers.Layer()
    inner.parts = list(layers)
    outer.inner = inner
    return outer


def dense_embedding(matrix):
    layer = keras.layers.Embedding(*matrix.shape, weights=matrix)
    return layer, layer.embeddings


def call(layer, ids, *, training=True, **options):
    return layer(ids, **options) if _unsaid else layer(ids, training=training, **options)


def freeze(layer):
    layer.trainable = False


def backward(loss_of, variables=()):
    with tf.GradientTape() as tape:
        loss = loss_of()
    grads = tape.gradient(loss, [*variables, *tape.watched_variables()])
    return float(loss), [numpy(grad) for grad in grads[: len(variables)]]


def padded(layer, ids, weights):
    return layer(tensor(ids), weights=weights, training=True)


def _offsets(layer, ids, offsets, weights):
    return layer(tensor(ids), tensor(offsets), weights, training=True)


def _ragged(layer, ids, offsets, weights):
    def nest(values):
        return None if values is None else tf.RaggedTensor.from_row_splits(values, offsets)

    return layer(nest(ids), weights=nest(weights), training=True)


def _sparse(columns, offsets, values):
    """With its entries out of order."""
    rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    indices = np.stack([rows, columns], axis=1)[::-1]
    return tf.SparseTensor(indices, tf.reverse(values, [0]), [len(offsets) - 1, 1000])


def _sparse_ids(layer, ids, offsets, weights):
    columns = np.arange(len(ids))
    weights = None if weights is None else _sparse(columns, offsets, weights)
    return layer(_sparse(columns, offsets, ids), weights=weights, training=True)


def _matrix(layer, ids, offsets, weights):
    values = tf.ones(len(ids)) if weights is None else weights
    return layer(_sparse(ids, offsets, values), training=True)


def _in_a_graph(form):
    return lambda *arguments: tf.function(lambda: form(*arguments), autograph=False)()


BAG_FORMS = {"offsets": _offsets, "ragged": _ragged, "sparse": _sparse_ids, "matrix": _matrix}
BAG_FORMS |= {f"{name} in a graph": _in_a_graph(form) for name, form in BAG_FORMS.items()}

WARNINGS = []
