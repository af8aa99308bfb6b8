"""How a layer hears of `zero_grad`, which PyTorch tells only to parameters.

Each layer has one parameter, its anchor: a single number that nothing reads. Autograd calls the
layer back because of it, and `requires_grad_(False)` freezes the layer through it. Its gradient is
zero, and casts, hooks, penalties and other ranks may make of that what they like, since the value
is never looked at. What counts is that the gradient is set to None, or that its `zero_` is called.
Where neither can be seen, the table's gradients are kept.
"""

from types import MethodType

import torch
from torch import Tensor

_OVERRIDDEN = "zero_", "requires_grad_", "__getstate__"


class AnchorWatch:
    """Watches one layer's anchor, from the end of a backward pass until the table's step."""

    def __init__(self) -> None:
        # For the length of a pass, FSDP swaps this for a stand-in whose gradient it takes away.
        self.sharded: Tensor | None = None
        self.anchor: Tensor | None = None
        self._grad: Tensor | None = None
        self._anchor_version = self._grad_version = 0
        self._zero: Tensor | None = None

    def zero_for(self, anchor: Tensor) -> Tensor:
        """The gradient to return for the anchor. Autograd copies it, and casts it if need be."""
        if self._zero is None or not (anchor.is_cpu and self._zero.is_cpu):
            self._zero = torch.zeros_like(anchor)
        return self._zero

    def start(self, anchor: Tensor) -> None:
        self.anchor = anchor = anchor if self.sharded is None else self.sharded
        self._anchor_version = anchor._version
        self._follow(anchor.grad)

    def stop(self) -> None:
        if self._grad is not None:
            _restore(self._grad)
        self.anchor = self._grad = None

    def was_cleared(self) -> bool:
        if self._grad is None or self.anchor is None:
            return False
        grad = self.anchor.grad
        if grad is None or "zero_" not in self._grad.__dict__:
            return True
        if grad is not self._grad:
            self._follow(grad)
        return False

    def was_stepped(self) -> bool:
        """Whether an optimizer has stepped since the backward pass."""
        return self.anchor is not None and self.anchor._version != self._anchor_version

    def was_rescaled(self) -> bool:
        """Whether the gradient was changed in place, as by clipping, since the backward pass."""
        return self._grad is not None and self._grad._version != self._grad_version

    def excuse_change(self, _anchor: Tensor) -> None:
        """A hook for when a backward pass, such as a penalty's own, adds to the gradient."""
        if self._grad is not None:
            self._grad_version = self._grad._version

    def _follow(self, grad: Tensor | None) -> None:
        if self._grad is not None:
            _restore(self._grad)
        self._grad = grad
        if grad is not None:
            self._grad_version = grad._version
            # These are set on the one tensor, since a subclass would put optimizers and clipping
            # on their slow paths. `__getstate__` keeps them out of a file that it is saved in.
            own = grad.__dict__
            own["zero_"] = MethodType(_zero, grad)
            own["requires_grad_"] = MethodType(_require_grad, grad)
            own["__getstate__"] = dict


def _restore(grad: Tensor) -> None:
    own = grad.__dict__
    for name in _OVERRIDDEN:
        own.pop(name, None)


def _zero(grad: Tensor) -> Tensor:
    _restore(grad)
    return grad.zero_()


def _require_grad(grad: Tensor, requires_grad: bool = True) -> Tensor:
    """An optimizer that zeroes all gradients in one operation calls only this on each."""
    if not requires_grad:
        _restore(grad)
    return torch.Tensor.requires_grad_(grad, requires_grad)
