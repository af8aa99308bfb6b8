"""Tables as MindSpore layers. See docs/frameworks.md."""

from emberstore.nn._frameworks import require

require("mindspore")

from emberstore.nn.mindspore._layers import Embedding, EmbeddingBag  # noqa: E402
from emberstore.nn.mindspore._optimizer import TableOptimizer  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "TableOptimizer"]
