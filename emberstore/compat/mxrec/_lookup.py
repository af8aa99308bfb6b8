"""Lookups in a graph.

A lookup's result is itself the tensor to differentiate. So `tf.gradients` has no side effect, and
the optimizer applies exactly what it is given, clipped or not.
"""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from emberstore.compat.mxrec._tables import BaseEmbeddingTable, checked_table, get_existing_tables


class Lookup(NamedTuple):
    table: BaseEmbeddingTable
    ids: tf.Tensor
    vectors: tf.Tensor


def embedding_lookup(emb_table: BaseEmbeddingTable, ids: Any) -> tf.Tensor:
    """Vectors of shape `ids.shape + (dimension,)`. Each run counts the ids, and creates rows."""
    table = checked_table("emb_table", emb_table)
    require_graph("embedding_lookup")
    if isinstance(ids, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"ids must be dense, not a {type(ids).__name__}; look up its values")
    ids = tf.convert_to_tensor(ids, dtype_hint=tf.int64)
    if not ids.dtype.is_integer:
        raise TypeError(f"ids must be integers, not {ids.dtype.name}")
    with ids.graph.as_default():
        ids = tf.cast(ids, tf.int64)
        read = functools.partial(table._runtime.operations.lookup, table.name)
        vectors = tf.numpy_function(read, [ids], tf.float32, name="embedding_lookup")
    vectors.set_shape(ids.shape.concatenate([table.dim]))
    lookups_in(vectors.graph)[vectors.name] = Lookup(table, ids, vectors)
    return vectors


def get_sparse_embedding() -> list[tf.Tensor]:
    """What `tf.gradients` differentiates: a tensor for each lookup so far in the default graph."""
    tables, lookups = get_existing_tables(), lookups_in(tf.compat.v1.get_default_graph())
    return [lookup.vectors for lookup in lookups.values() if lookup.table in tables]


def get_init_hashtable_op() -> list[tf.Operation]:
    """An operation for each table. They do nothing, since a table is ready when it is created."""
    require_graph("get_init_hashtable_op")
    return [tf.no_op("init_hashtable") for _ in get_existing_tables()]


def lookups_in(graph: tf.Graph) -> dict[str, Lookup]:
    """A graph's lookups by tensor name. `tf.train.Saver` would try to write a graph collection."""
    if not hasattr(graph, "_emberstore_lookups"):
        graph._emberstore_lookups = {}
    lookups: dict[str, Lookup] = graph._emberstore_lookups
    return lookups


def require_graph(call: str) -> None:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{call} builds a graph: call tf.compat.v1.disable_eager_execution() first, or work "
            "inside tf.Graph().as_default(). For eager code, use emberstore.nn.tensorflow"
        )
