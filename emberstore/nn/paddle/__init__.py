"""Tables as Paddle layers. See docs/frameworks.md."""

from emberstore.nn._frameworks import require

require("paddle")

from emberstore.nn.paddle._layers import Embedding, EmbeddingBag  # noqa: E402
from emberstore.nn.paddle._optimizer import TableOptimizer  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "TableOptimizer"]
