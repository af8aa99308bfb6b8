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
from emberstore.nn._request import IdRequest
from emberstore.nn.paddle._inputs import to_numpy

# The mark is too small to change a norm. It underflows to -0.0, while clearing writes +0.0.
_MARK = -(2.0**-60)

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """The gradient state that a table's layers share. Get one from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._marked: dict[int, Tensor] = {}

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, anchor: Tensor, request: IdRequest, grads: Tensor) -> Tensor:
        """Accumulate the table's gradient in a backward pass, and return the anchor's."""
        self.settle()
        # It is copied, since Paddle adds to gradients in place as the pass goes on.
        self.link.gather(request, to_numpy(grads).copy())
        # The mark reaches the anchor only after all of its reads in this pass.
        paddle.core.eager._add_backward_final_hook(lambda: self._record_mark(anchor))
        return paddle.full_like(anchor, _MARK)

    def settle(self) -> None:
        """Discard the gradients if an anchor was cleared.

        A table's step does not call this, since the dense optimizer may have just cleared them.
        """
        with self.link.lock:
            if any(map(_cleared, self._marked.values())):
                self.link.discard()
                self.forget()

    def adopt(self, anchors: Iterable[Tensor]) -> None:
        """Discard gradients that only other models left, which clearing this model misses."""
        with self.link.lock:
            if self._marked and self._marked.keys().isdisjoint(map(id, anchors)):
                self.link.discard()
                self.forget()

    def forget(self) -> None:
        """Forget the marks. Call it once the link's gradients are applied or discarded."""
        self._marked = {}

    def _record_mark(self, anchor: Tensor) -> None:
        if not _cleared(anchor):  # `paddle.grad` leaves no mark.
            self._marked[id(anchor)] = anchor


def _cleared(anchor: Tensor) -> bool:
    return anchor.grad is None or repr(anchor.grad.item()) == "0.0"
