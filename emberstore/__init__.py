"""Embedding tables too large for memory: a compiled hot cache over RocksDB."""

from emberstore import admit, init, optim, random
from emberstore._base.hashing import hash_ids
from emberstore._rules.custom import DELETE
from emberstore.errors import (
    BackgroundError,
    ClosedError,
    CorruptionError,
    EmberstoreError,
    LockedError,
    NotAStoreError,
    ReadOnlyError,
    StorageError,
    VersionError,
)
from emberstore.store.following import follow
from emberstore.store.lag import FollowStatus
from emberstore.store.multi_table import Bags
from emberstore.store.prefetched import prefetched
from emberstore.store.sampler import Sampler
from emberstore.store.stats import TableStats
from emberstore.store.store import Store, Table
from emberstore.tiers.bulk import Transformed

__version__ = "0.2.0"

__all__ = [
    "DELETE",
    "BackgroundError",
    "Bags",
    "ClosedError",
    "CorruptionError",
    "EmberstoreError",
    "FollowStatus",
    "LockedError",
    "NotAStoreError",
    "ReadOnlyError",
    "Sampler",
    "StorageError",
    "Store",
    "Table",
    "TableStats",
    "Transformed",
    "VersionError",
    "admit",
    "follow",
    "hash_ids",
    "init",
    "optim",
    "prefetched",
    "random",
]
