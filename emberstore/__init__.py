"""Embedding tables too large for memory: a compiled hot cache over RocksDB."""

from emberstore import admit, init, optim, random
from emberstore._base.hashing import hash_ids
from emberstore._rules.custom import DELETE
from emberstore.errors import (
    ClosedError,
    CorruptionError,
    EmberstoreError,
    LockedError,
    NotAStoreError,
    ReadOnlyError,
    StorageError,
    VersionError,
)
from emberstore.store.lookahead import prefetched
from emberstore.store.several import Bags
from emberstore.store.stats import TableStats
from emberstore.store.store import Store
from emberstore.store.table import Table
from emberstore.tiers.transform import Transformed

__version__ = "0.1.0"

__all__ = [
    "DELETE",
    "Bags",
    "ClosedError",
    "CorruptionError",
    "EmberstoreError",
    "LockedError",
    "NotAStoreError",
    "ReadOnlyError",
    "StorageError",
    "Store",
    "Table",
    "TableStats",
    "Transformed",
    "VersionError",
    "admit",
    "hash_ids",
    "init",
    "optim",
    "prefetched",
    "random",
]
