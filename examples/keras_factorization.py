"""Factorize ratings in Keras, with most rows on disk and no training loop for the tables."""

import sys

import factorization
import keras
import numpy as np
import tensorflow as tf
from log_files import LogError

import emberstore as es
import emberstore.nn.tensorflow as enn


class Model:
    """SVD++: a user is a row of their own, plus the rows of the items that they have rated."""

    def __init__(self, users: es.Table, items: es.Table, history: es.Table) -> None:
        ids, rows, columns = (keras.Input((), dtype="int64") for _ in range(3))
        rated = keras.Input((None,), dtype="int64", ragged=True)
        user = enn.Embedding(users)(ids) + enn.EmbeddingBag(history, mode="sqrtn")(rated)
        user, item = keras.ops.take(user, rows, axis=0), enn.Embedding(items)(columns)
        stars = user[:, 0] + item[:, 0] + keras.ops.sum(user[:, 1:] * item[:, 1:], axis=1)
        self.model = keras.Model([ids, rated, rows, columns], stars[:, None])
        # Any Keras optimizer steps the tables, and each moves by its own rule.
        loss = keras.losses.MeanSquaredError(reduction="sum")
        self.model.compile("sgd", loss, loss_weights=0.5)

    def learn(self, known: factorization.Block) -> None:
        batch = inputs(known, known.indices), known.values[:, None]
        self.model.fit(tf.data.Dataset.from_tensors(batch), shuffle=False, verbose=0)

    def predict(self, known: factorization.Block, indices: np.ndarray) -> np.ndarray:
        return self.model(inputs(known, indices), training=False).numpy()[:, 0]


def inputs(known: factorization.Block, at: np.ndarray) -> tuple:
    rows, columns = known.indices
    rated = tf.RaggedTensor.from_value_rowids(columns, rows, len(known.users))
    return tf.constant(known.users), rated, *tf.unstack(at)


def main(arguments: list[str] | None = None) -> None:
    factorization.run(Model, __doc__, arguments)


if __name__ == "__main__":
    try:
        main()
    except (LogError, es.EmberstoreError) as error:
        sys.exit(f"error: {error}")
