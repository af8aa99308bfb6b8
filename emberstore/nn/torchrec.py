"""TorchRec's collections, with their tables in a store. See docs/converting.md."""

from emberstore.nn._frameworks import require

require("torchrec")

from emberstore.nn.torch._torchrec import EmbeddingBagCollection, EmbeddingCollection  # noqa: E402

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection"]
