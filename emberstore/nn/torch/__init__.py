"""Tables as PyTorch layers. See docs/pytorch.md."""

from emberstore.nn._frameworks import require

require("torch")

from emberstore.nn.torch._collections import EmbeddingBagCollection, EmbeddingCollection  # noqa: E402
from emberstore.nn.torch._convert import convert  # noqa: E402
from emberstore.nn.torch._converted import materialize  # noqa: E402
from emberstore.nn.torch._folders import CheckpointFolders  # noqa: E402
from emberstore.nn.torch._layers import Embedding, EmbeddingBag  # noqa: E402
from emberstore.nn.torch._optimizer import TableOptimizer  # noqa: E402
from emberstore.nn.torch._saving import load, save  # noqa: E402
from emberstore.nn.torch._transfers import TransferStats, transfer_stats  # noqa: E402

__all__ = [
    "CheckpointFolders",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "TableOptimizer",
    "TransferStats",
    "convert",
    "load",
    "materialize",
    "save",
    "transfer_stats",
]
