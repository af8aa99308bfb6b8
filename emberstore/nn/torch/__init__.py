"""Tables as PyTorch layers. See docs/pytorch.md."""

from emberstore.nn._frameworks import require

require("torch")

from emberstore.nn.torch._collections import EmbeddingBagCollection, EmbeddingCollection  # noqa: E402
from emberstore.nn.torch._layers import Embedding, EmbeddingBag  # noqa: E402
from emberstore.nn.torch._optimizer import TableOptimizer  # noqa: E402

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "TableOptimizer",
]
