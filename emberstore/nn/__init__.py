"""Tables as layers: see `emberstore.nn.torch` and its siblings. This package imports no framework.

The layers' logic is in the private modules here. A back end turns its tensors into a `Request`,
chooses a `Use`, calls `Link.read` on the way forward and `Link.gather` on the way back, and builds
its `TableOptimizer` on a `Stepper`.
"""

from emberstore.nn._link import NotSteppedWarning

__all__ = ["NotSteppedWarning"]
