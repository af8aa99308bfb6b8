"""The layers over one table."""

from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop
from tensorflow.python.saved_model.save_context import in_save_context

from emberstore._base import checks
from emberstore.nn import _token
from emberstore.nn._link import Link, Use
from emberstore.nn._request import checked_mode
from emberstore.nn.tensorflow import _inputs, _ops, _saving
from emberstore.nn.tensorflow._anchor import Anchor, unexportable
from emberstore.nn.tensorflow._mailbox import Mailbox
from emberstore.store.store import Table


class TableLayer(keras.layers.Layer):
    def __init__(self, table: Table, **options: Any) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(f"these layers need KERAS_BACKEND=tensorflow, not {backend}")
        link = Link.of(table)
        if link.dtype == np.float64:
            options.setdefault("dtype", "float64")
        super().__init__(autocast=False, **options)
        self.supports_jit = False  # XLA cannot call Python.
        self._mailbox = Mailbox.of(link)
        self._checkpointed = _saving.CheckpointedToken(self._mailbox)
        with keras.name_scope(self.name):
            self.anchor = Anchor(self._mailbox)
        self.anchor.trainable = self.trainable
        self.built = True

    @property
    def table(self) -> Table:
        return self._mailbox.link.table

    @property
    def output_dim(self) -> int:
        return self._mailbox.link.dim

    def prefetch(self, ids: Any) -> None:
        """A hint that these ids come soon. It works in `es.prefetched` and in `Dataset.map`."""

        def prefetch(ids: Any) -> list[Any]:
            self.table.prefetch(ids)
            return [np.True_]

        _ops.call(prefetch, [_inputs.every_id(ids)], [tf.bool])

    def get_config(self) -> dict[str, Any]:
        own = {"table": self.table.name, "name": self.name, "trainable": self.trainable}
        return own | {"dtype": keras.dtype_policies.serialize(self.dtype_policy)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"table": _saving.table_named(config["table"])})

    def save_own_variables(self, store: Any) -> None:
        store["state_token"] = _token.of(self.table)

    def load_own_variables(self, store: Any) -> None:
        workaround = "pass skip_mismatch=True to load_weights"
        _token.require(self.table, store["state_token"], workaround)

    def _read(
        self, given: _inputs.Input, training: bool | None, observe: bool, return_found: bool
    ) -> Any:
        observe = checks.flag("observe", observe)
        return_found = checks.flag("return_found", return_found)
        if in_save_context():
            raise unexportable(self._mailbox)
        link, anchor, guessed = self._mailbox.link, tf.identity(self.anchor.value), training is None
        recording = should_record_backprop([anchor])
        if guessed:  # `fit` omits `training` if the model's `call` has no such argument.
            training = recording
        use = link.use(training=bool(training), trainable=self.trainable)
        doubtful = guessed and use is Use.EVALUATE and self.trainable and not link.read_only
        watched = recording and self.trainable
        result = _ops.read(
            self._mailbox,
            given,
            use,
            anchor,
            guessed=doubtful,
            watched=watched,
            observe=observe,
            return_found=return_found,
        )
        if return_found:
            return tf.cast(result[0], self.compute_dtype), result[1]
        return tf.cast(result, self.compute_dtype)


@keras.saving.register_keras_serializable("emberstore")
class Embedding(TableLayer):
    """`keras.layers.Embedding` over a table. `mask_padding` masks the table's `padding_id`.

    `options` are those of any Keras layer, such as `trainable`, `name` and `dtype`.
    """

    def __init__(self, table: Table, *, mask_padding: bool = False, **options: Any) -> None:
        super().__init__(table, **options)
        self.mask_padding = checks.flag("mask_padding", mask_padding)
        if mask_padding and table.padding_id is None:
            raise ValueError(f"mask_padding needs a padding_id, and table {table.name!r} has none")
        self.supports_masking = mask_padding

    def call(
        self,
        ids: Any,
        training: bool | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        """Vectors of shape `ids.shape + (dim,)`, which are ragged if the ids are.

        If `training` is left out, the layer trains when a `GradientTape` is recording.

        With `observe=False`, as for sampled negatives, existing rows train, but no id is counted,
        admitted or marked as used. With `return_found` the result is a pair, whose second tensor
        says in the shape of `ids` which were read from a row of their own.
        """
        return self._read(_inputs.of_ids(ids), training, observe, return_found)

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        if not self.mask_padding or (padding_id := self.table.padding_id) is None:
            return None
        return keras.ops.not_equal(keras.ops.cast(ids, "int64"), np.int64(padding_id))

    def compute_output_spec(
        self,
        ids: Any,
        training: bool | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        _inputs.require_integers(ids.dtype, "ids")
        ragged = getattr(ids, "ragged", False)
        vectors = keras.KerasTensor(
            (*ids.shape, self.output_dim), self.compute_dtype, ragged=ragged
        )
        found = keras.KerasTensor(ids.shape, "bool", ragged=ragged)
        return (vectors, found) if return_found else vectors

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"mask_padding": self.mask_padding}


@keras.saving.register_keras_serializable("emberstore")
class EmbeddingBag(TableLayer):
    """One vector for each bag of ids in a table. `mode` is "sum", "mean" or "sqrtn".

    `options` are those of any Keras layer, such as `trainable`, `name` and `dtype`.
    """

    def __init__(self, table: Table, mode: str = "mean", **options: Any) -> None:
        super().__init__(table, **options)
        self.mode = checked_mode(mode)

    def call(
        self,
        ids: Any,
        offsets: Any = None,
        weights: Any = None,
        training: bool | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        """`ids` is flat with `offsets`, or padded, ragged or sparse with a bag in each row.

        `weights` has the form of `ids`. In a sparse tensor of reals, the column numbers are the ids
        and the values their weights.

        `training`, `observe` and `return_found` are as for `Embedding`, but the second tensor is
        flat, with an entry for each id of each bag.
        """
        given = _inputs.of_bags(ids, offsets, weights, self.mode)
        return self._read(given, training, observe, return_found)

    def compute_output_spec(
        self,
        ids: Any,
        offsets: Any = None,
        weights: Any = None,
        training: bool | None = None,
        *,
        observe: bool = True,
        return_found: bool = False,
    ) -> Any:
        if not getattr(ids, "sparse", False):
            _inputs.require_integers(ids.dtype, "ids")
        bags = tuple(ids.shape[:-1]) if offsets is None else (None,)
        ragged = getattr(ids, "ragged", False) and len(bags) > 1
        vectors = keras.KerasTensor((*bags, self.output_dim), self.compute_dtype, ragged=ragged)
        return (vectors, keras.KerasTensor((None,), "bool")) if return_found else vectors

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"mode": self.mode}
