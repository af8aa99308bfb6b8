"""mxrec's interface over a store, for TensorFlow v1 graphs and sessions. See docs/migration.md."""

from emberstore.nn._frameworks import require as _require

_require("tensorflow")

from emberstore.compat.mxrec._lookup import (  # noqa: E402
    embedding_lookup,
    get_init_hashtable_op,
    get_sparse_embedding,
)
from emberstore.compat.mxrec._optimizer import AdamWOptimizer  # noqa: E402
from emberstore.compat.mxrec._runtime import init  # noqa: E402
from emberstore.compat.mxrec._saver import EmbeddingTableSaver  # noqa: E402
from emberstore.compat.mxrec._tables import (  # noqa: E402
    BaseEmbeddingTable,
    EmbDistributionStrategy,
    StaticEmbTable,
    get_embedding_table,
    get_existing_tables,
)

get_existing_table = get_existing_tables

__all__ = [
    "AdamWOptimizer",
    "BaseEmbeddingTable",
    "EmbDistributionStrategy",
    "EmbeddingTableSaver",
    "StaticEmbTable",
    "embedding_lookup",
    "get_embedding_table",
    "get_existing_table",
    "get_existing_tables",
    "get_init_hashtable_op",
    "get_sparse_embedding",
    "init",
]
