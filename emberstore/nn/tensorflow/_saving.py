"""Finds the tables of a saved model, which holds only their names."""

import contextvars
import os
from typing import Any

import keras
import tensorflow as tf

from emberstore._base import checks
from emberstore.nn import _token
from emberstore.nn.tensorflow._mailbox import Mailbox
from emberstore.store.store import Table

_STORE: contextvars.ContextVar[Any] = contextvars.ContextVar("store", default=None)


def load_model(filepath: str | os.PathLike[str], store: Any, **options: Any) -> keras.Model:
    """`keras.saving.load_model`, over the tables of a `Store` or of a mapping by name.

    `filepath` and `options` go to Keras, and the tables come from `store`. It raises unless each is
    in the state that the model was saved beside.
    """
    if not hasattr(store, "__getitem__") or isinstance(store, str):
        raise TypeError(f"store must be a Store or a mapping of tables, not {checks.show(store)}")
    previous = _STORE.set(store)
    try:
        return keras.saving.load_model(filepath, **options)
    finally:
        _STORE.reset(previous)


def table_named(name: str) -> Table:
    if (store := _STORE.get()) is None:
        raise ValueError(
            f"this model reads table {name!r}, whose rows are in a store. Load it with "
            "emberstore.nn.tensorflow.load_model(filepath, store)"
        )
    if name not in store:
        raise ValueError(f"this model reads table {name!r}, which the store does not have")
    table: Table = store[name]
    return table


class CheckpointedToken(tf.train.experimental.PythonState):
    """The table's state in a `tf.train.Checkpoint`."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def serialize(self) -> str:
        return self._mailbox.link.table.state_token

    def deserialize(self, string_value: str | bytes) -> None:
        saved = list(bytes.fromhex(tf.compat.as_str(string_value)))
        _token.require(self._mailbox.link.table, saved, "restore only the other layers")
