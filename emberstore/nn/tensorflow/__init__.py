"""Tables as Keras 3 layers, on TensorFlow. See docs/frameworks.md."""

from emberstore.nn._frameworks import require

require("tensorflow")

from emberstore.nn.tensorflow._layers import Embedding, EmbeddingBag  # noqa: E402
from emberstore.nn.tensorflow._optimizer import TableOptimizer  # noqa: E402
from emberstore.nn.tensorflow._saving import load_model  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "TableOptimizer", "load_model"]
