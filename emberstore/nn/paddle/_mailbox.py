"""Keeps a table's gathered gradients in step with Paddle's ways of clearing gradients.

Each layer has one parameter, its anchor: a single number that nothing reads. Autograd calls the
layer back because of it, `stop_gradient` freezes the layer through it, and its `clear_gradient`
tells that the model's gradients were cleared. The value of its gradient is never looked at.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from emberstore.nn._link import Link
from emberstore.nn._request import IdRequest
from emberstore.nn.paddle._inputs import to_numpy

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """The gradient state that a table's layers share. Get one from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._watched: dict[int, Tensor] = {}  # the anchors of the layers whose gradients wait

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, anchor: Tensor, request: IdRequest, grads: Tensor) -> Tensor:
        """Accumulate the table's gradient in a backward pass, and return the anchor's."""
        self.settle()
        # It is copied, since Paddle adds to gradients in place as the pass goes on.
        self.link.gather(request, to_numpy(grads).copy())
        if id(anchor) not in self._watched:
            self._watched[id(anchor)] = anchor
            anchor.clear_gradient = functools.partial(_clear_gradient, weakref.ref(anchor))
        return paddle.zeros_like(anchor)

    def settle(self) -> None:
        """Discard the gradients if an anchor was cleared.

        A table's step does not call this, since the dense optimizer may have just cleared them.
        """
        with self.link.lock:
            if any("clear_gradient" not in vars(anchor) for anchor in self._watched.values()):
                self.link.discard()
                self.forget()

    def adopt(self, anchors: Iterable[Tensor]) -> None:
        """Discard gradients that only other models left, which clearing this model misses."""
        with self.link.lock:
            if self._watched and self._watched.keys().isdisjoint(map(id, anchors)):
                self.link.discard()
                self.forget()

    def forget(self) -> None:
        """End the watch. Call it once the link's gradients are applied or discarded."""
        while self._watched:
            vars(self._watched.popitem()[1]).pop("clear_gradient", None)


def _clear_gradient(reference: "weakref.ref[Tensor]", *arguments: Any, **options: Any) -> None:
    """Stands in for one anchor's method until it is called. Every way to clear calls that."""
    if (anchor := reference()) is not None:
        vars(anchor).pop("clear_gradient", None)
        anchor.clear_gradient(*arguments, **options)
