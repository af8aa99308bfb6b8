"""Tables as layers: see `emberstore.nn.torch` and its siblings. This package imports no framework.

The layers' logic is in the private modules here. A back end turns its tensors into a `IdRequest`,
chooses a `Use`, calls `Link.read` in the forward pass and `Link.gather` in the backward pass, and
builds its `TableOptimizer` on a `Stepper`.
"""

from emberstore.nn._link import NotSteppedWarning

__all__ = ["NotSteppedWarning"]
