"""mxrec's optimizer, whose train op steps the tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from emberstore._base import checks
from emberstore.compat.mxrec import _runtime
from emberstore.compat.mxrec._lookup import Lookup, get_sparse_embedding, lookups_in
from emberstore.compat.mxrec._operations import TrainStep
from emberstore.compat.mxrec._tables import checked_table
from emberstore.errors import ReadOnlyError
from emberstore.optim import AdamW

_LIMITS: dict[str, dict[str, float]] = {
    "learning_rate": {"at_least": 0},
    "weight_decay": {"at_least": 0},
    "beta_1": {"at_least": 0, "below": 1},
    "beta_2": {"at_least": 0, "below": 1},
    "epsilon": {"above": 0},
}


class AdamWOptimizer:
    """`es.optim.AdamW` on the rows that were looked up. Each setting may be a scalar tensor."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        weight_decay: Any = 0.004,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-6,
        name: str = "AdamWOptimizer",
    ) -> None:
        values = learning_rate, weight_decay, beta_1, beta_2, epsilon
        self._settings = [_setting(*pair) for pair in zip(_LIMITS, values, strict=True)]
        self._name = name

    def compute_gradients(
        self, loss: tf.Tensor, var_list: Sequence[tf.Tensor] | None = None
    ) -> list[tuple[Any, tf.Tensor]]:
        """Pairs for `apply_gradients`, by default of every lookup so far."""
        with loss.graph.as_default():
            embeddings = get_sparse_embedding() if var_list is None else list(var_list)
            return list(zip(tf.gradients(loss, embeddings), embeddings, strict=True))

    def minimize(
        self, loss: tf.Tensor, global_step: Any = None, var_list: Sequence[tf.Tensor] | None = None
    ) -> tf.Operation:
        return self.apply_gradients(self.compute_gradients(loss, var_list), global_step)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, tf.Tensor]],
        global_step: Any = None,
        name: str | None = None,
    ) -> tf.Operation:
        """The op that gives each table one step with the sum of its gradients: all, or none.

        Pairs whose gradient is None are passed over. The op also adds one to `global_step`.
        """
        pairs = [(grads, _lookup_of(embedding)) for grads, embedding in grads_and_vars]
        pairs = [(grads, lookup) for grads, lookup in pairs if grads is not None]
        if not pairs:
            raise ValueError(
                "no lookup has a gradient, so no table would train. Pass zip(tf.gradients(loss, "
                "embeddings), embeddings), with get_sparse_embedding() called after the lookups"
            )
        runtime = _runtime.current()
        if runtime.store.read_only:
            raise ReadOnlyError("the store is read-only, so its tables cannot train")
        number, tables = next(runtime.step_numbers), [lookup.table for _, lookup in pairs]

        def run(settings: Any, *arrays: Any) -> bool:
            parts: dict[str, list[tuple[Any, Any]]] = {}
            for table, ids, grads in zip(tables, arrays[::2], arrays[1::2], strict=True):
                if grads.shape != (*np.shape(ids), table.dim):
                    raise ValueError(_misshapen(table.name, grads.shape, np.shape(ids)))
                flat = np.ravel(ids), grads.reshape(-1, table.dim)
                parts.setdefault(table.name, []).append(flat)
            updates = {table: _joined(each) for table, each in parts.items()}
            runtime.operations.step(number, TrainStep(_rule(settings), updates))
            return True

        with pairs[0][1].vectors.graph.as_default(), tf.name_scope(name or self._name):
            tensors = [tf.stack([_as_double(setting) for setting in self._settings])]
            for grads, lookup in pairs:
                tensors += lookup.ids, _dense(grads, lookup)
            # A gradient may not depend on its lookup, which must create the rows all the same.
            with tf.control_dependencies([lookup.vectors for _, lookup in pairs]):
                done = tf.numpy_function(run, tensors, tf.bool)
            with tf.control_dependencies([done]):
                return tf.group([] if global_step is None else global_step.assign_add(1))


def _setting(argument: str, value: Any) -> Any:
    if not tf.is_tensor(value):
        return checks.real(argument, value, **_LIMITS[argument])
    if not value.shape.is_compatible_with([]):
        raise ValueError(f"{argument} must be a scalar, not of shape {value.shape}")
    return value


def _as_double(setting: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(setting, dtype_hint=tf.float64), tf.float64)


def _rule(settings: Any) -> AdamW:
    lr, decay, beta_1, beta_2, eps = map(_setting, _LIMITS, settings.tolist())
    return AdamW(lr=lr, betas=(beta_1, beta_2), eps=eps, weight_decay=decay)


def _lookup_of(embedding: Any) -> Lookup:
    symbolic = tf.is_symbolic_tensor(embedding)
    lookup = lookups_in(embedding.graph).get(embedding.name) if symbolic else None
    if lookup is None:
        raise TypeError(
            f"this optimizer trains only what get_sparse_embedding() gives, not "
            f"{checks.show(embedding)}; dense variables need one of TensorFlow's"
        )
    checked_table("emb_table", lookup.table)
    return lookup


def _dense(grads: Any, lookup: Lookup) -> tf.Tensor:
    if isinstance(grads, tf.IndexedSlices):  # A later `tf.gather` gives these.
        rows = tf.shape(lookup.vectors)[0]
        grads = tf.math.unsorted_segment_sum(grads.values, grads.indices, rows)
    grads = tf.cast(grads, tf.float32)
    if not grads.shape.is_compatible_with(lookup.vectors.shape):
        raise ValueError(_misshapen(lookup.table.name, grads.shape, lookup.ids.shape))
    return grads


def _joined(parts: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    ids, grads = zip(*parts, strict=True)
    return np.concatenate(ids), np.concatenate(grads)


def _misshapen(name: str, grads_shape: object, ids_shape: object) -> str:
    return (
        f"a gradient of shape {grads_shape} is not that of a lookup of table {name!r} with ids of "
        f"shape {ids_shape}; pair each gradient with its own embedding"
    )
