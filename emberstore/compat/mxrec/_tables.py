"""mxrec's tables, with its limits, over the store's."""

import enum
from typing import Any

import tensorflow as tf

from emberstore._base import checks
from emberstore.admit import MinCount
from emberstore.compat.mxrec import _initializers, _runtime
from emberstore.store.store import Table

_RANDOM_NORMAL = tf.compat.v1.random_normal_initializer()


class EmbDistributionStrategy(enum.Enum):
    MP = "MP"  # model parallel: each rank holds a share of the ids


class BaseEmbeddingTable:
    """Get one from `get_embedding_table`."""

    key_dtype, value_dtype = tf.int64, tf.float32
    dist_strategy = EmbDistributionStrategy.MP.value

    def __init__(
        self, runtime: _runtime.Runtime, name: str, dev_vocab_size: int, settings: dict[str, Any]
    ) -> None:
        self.name, self.dim, self.dev_vocab_size = name, settings["dim"], dev_vocab_size
        self._runtime, self._settings = runtime, settings
        if runtime.store.read_only:  # A read-only store keeps its stored rules.
            self._settings = {key: settings[key] for key in ("dim", "dtype", "capacity")}
        self._declare()

    @property
    def table(self) -> Table:
        """The store's table, for `stats`, `assign`, `prefetch` and the rest."""
        return self._runtime.store[self.name]

    def _declare(self) -> None:
        store, settings = self._runtime.store, dict(self._settings)
        if self.name in store and self.table.dtype == settings["dtype"]:
            del settings["dtype"]  # It may be stored in a narrower type.
        store.table(self.name, **settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, dim {self.dim}>"


class StaticEmbTable(BaseEmbeddingTable):
    """A table whose cache has a fixed size. Further rows go to disk."""


def get_embedding_table(
    name: str,
    dimension: int,
    device_vocabulary_size: int,
    initializer: Any = _RANDOM_NORMAL,
    key_dtype: Any = tf.int64,
    value_dtype: Any = tf.float32,
    distribution_strategy: str | EmbDistributionStrategy = EmbDistributionStrategy.MP.value,
    min_used_times: int | None = None,
    max_cold_secs: int | None = None,
) -> StaticEmbTable:
    """Get or create a table that caches `device_vocabulary_size` rows, over all ranks together.

    An id reads zeros until its count exceeds `min_used_times`, and one that is idle for more than
    `max_cold_secs` is deleted at the next save. 0 turns either off.
    """
    name = checks.name("name", name)
    dim = checks.integer("dimension", dimension, 1, 512)
    size = checks.integer("device_vocabulary_size", device_vocabulary_size, 1, 10**9)
    rule, seed = _initializers.translate(initializer, size, dim)
    _require_dtype("key_dtype", key_dtype, tf.int64)
    _require_dtype("value_dtype", value_dtype, tf.float32)
    if distribution_strategy not in ("MP", EmbDistributionStrategy.MP):
        raise ValueError(
            f'distribution_strategy must be "MP", not {checks.show(distribution_strategy)}'
        )
    threshold = _limit("min_used_times", min_used_times, 2**31 - 1)
    cold_secs = _limit("max_cold_secs", max_cold_secs, checks.UINT64_MAX)

    runtime = _runtime.current()
    if name not in runtime.tables:
        settings = {
            "dim": dim,
            "dtype": "float32",
            "capacity": -(-size // runtime.ranks),
            "initializer": rule,
            "seed": seed,
            "admission": threshold and MinCount(threshold + 1),
            "max_cold_secs": cold_secs,
        }
        runtime.tables[name] = StaticEmbTable(runtime, name, size, settings)
    table: StaticEmbTable = runtime.tables[name]
    if table.dim != dim:
        raise ValueError(f"table {name!r} has dimension {table.dim}, not {dim}; use another name")
    return table


def get_existing_tables() -> list[StaticEmbTable]:
    """The tables that `get_embedding_table` has given since `init`, in order of creation."""
    return list(_runtime.current().tables.values())


def checked_table(argument: str, value: object) -> BaseEmbeddingTable:
    if not isinstance(value, BaseEmbeddingTable):
        raise TypeError(
            f"{argument} must come from get_embedding_table, not be {checks.show(value)}"
        )
    if value._runtime is not _runtime.current():
        raise ValueError(f"table {value.name!r} is of a store that was closed; get it again")
    return value


def _require_dtype(argument: str, value: Any, dtype: Any) -> None:
    if dtype != value:
        raise ValueError(f"{argument} must be tf.{dtype.name}, not {checks.show(value)}")


def _limit(argument: str, value: object, high: int) -> int | None:
    return None if value is None else checks.integer(argument, value, 0, high) or None
