"""Keeps a table's gathered gradients in step with Paddle's ways of clearing gradients.

Each layer has one parameter, its anchor: a single number that nothing reads. Autograd calls the
layer back because of it, `stop_gradient` freezes the layer through it, and a backward pass leaves a
mark in its gradient. If the mark has gone by the next pass, someone has cleared the gradients.
"""

import weakref
from collections.abc import Iterable

import paddle
from paddle import Tensor

from emberstore.nn._link import Link
from emberstore.nn._request import Request
from emberstore.nn.paddle._inputs import to_numpy

# Too small to change a norm. Scaled down to nothing it is still -0.0, while clearing writes +0.0.
_MARK = -(2.0**-60)

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """One for each table; get it from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._marked: dict[int, Tensor] = {}

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, anchor: Tensor, request: Request, grads: Tensor) -> Tensor:
        """Gather a gradient in a backward pass. Returns the anchor's."""
        self.settle()
        # A copy, since Paddle adds to gradients in place as the pass goes on.
        self.link.gather(request, to_numpy(grads).copy())
        # The mark reaches the anchor only after all of its reads in this pass.
        paddle.core.eager._add_backward_final_hook(lambda: self._note(anchor))
        return paddle.full_like(anchor, _MARK)

    def settle(self) -> None:
        """Before a pass, but not a step: the dense optimizer may step and clear just before it."""
        with self.link.lock:
            if any(map(_cleared, self._marked.values())):
                self.link.discard()
                self.forget()

    def adopt(self, anchors: Iterable[Tensor]) -> None:
        """Drop what only other models left: clearing the one with these anchors could not."""
        with self.link.lock:
            if self._marked and self._marked.keys().isdisjoint(map(id, anchors)):
                self.link.discard()
                self.forget()

    def forget(self) -> None:
        """After the link has let go of its gradients."""
        self._marked = {}

    def _note(self, anchor: Tensor) -> None:
        if not _cleared(anchor):  # `paddle.grad` leaves no mark
            self._marked[id(anchor)] = anchor


def _cleared(anchor: Tensor) -> bool:
    return anchor.grad is None or repr(anchor.grad.item()) == "0.0"
