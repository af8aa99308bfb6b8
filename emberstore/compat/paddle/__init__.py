"""Paddle's `sparse_embedding` over a store, with no parameter server. See docs/migration.md."""

from emberstore.nn._frameworks import require as _require

_require("paddle")

from emberstore.compat.paddle._embedding import sparse_embedding  # noqa: E402
from emberstore.compat.paddle._entries import CountFilterEntry, ProbabilityEntry  # noqa: E402
from emberstore.compat.paddle._runtime import configure  # noqa: E402

__all__ = ["CountFilterEntry", "ProbabilityEntry", "configure", "sparse_embedding"]
