"""Holds a table's latest backward pass apart from earlier ones.

A `LossScaleOptimizer` skips a step without a word to the variables. The skip shows only at the next
step, when the skipped gradients must go and the latest must stay.
"""

import weakref
from typing import Any

from emberstore.nn._link import Limits, Link
from emberstore.nn._request import Request

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """One for each table; get it from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.chosen_limits: Limits | None = None  # by a `TableOptimizer`
        self._latest: list[tuple[Request, Any]] = []

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, request: Request, grads: Any) -> None:
        with self.link.lock:
            self._latest.append((request, grads))

    def flush(self) -> None:
        """Hand the latest pass to the link: before a training read, a step or a discard."""
        with self.link.lock:
            latest, self._latest = self._latest, []
            for request, grads in latest:
                self.link.gather(request, grads)
