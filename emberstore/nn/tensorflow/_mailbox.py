"""Holds a table's latest backward pass apart from earlier ones.

A `LossScaleOptimizer` skips a step without a word to the variables. The skip shows only at the next
step, when the skipped gradients must go and the latest must stay.
"""

import warnings
import weakref
from typing import Any

import numpy as np

from emberstore.nn._link import Limits, Link
from emberstore.nn._request import Request

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """One for each table; get it from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.chosen_limits: Limits | None = None  # by a `TableOptimizer`
        self._latest: list[tuple[Request, Any]] = []
        self._seen: dict[object, tuple[object, Any]] = {}  # by read: who last asked, and the answer

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, request: Request, grads: Any) -> None:
        with self.link.lock:
            self._latest.append((request, grads))

    def notice_repeat(self, read: object, asker: object, grads: Any) -> None:
        """A tape does not say which weights it was asked about, so each asking gathers."""
        with self.link.lock:
            before, earlier = self._seen.get(read, (asker, grads))
            self._seen[read] = asker, grads
        alike = before is not asker and earlier.shape == grads.shape and grads.any()
        if alike and np.allclose(earlier, grads, atol=0):
            warnings.warn(
                f"table {self.link.table.name!r} got one gradient twice, and its step will take "
                "both. Ask the tape about all weights in one call, or call "
                "TableOptimizer.zero_grad() between the calls",
                RuntimeWarning,
                stacklevel=2,
            )

    def flush(self) -> None:
        """Hand the latest pass to the link: before a training read, a step or a discard."""
        with self.link.lock:
            latest, self._latest, self._seen = self._latest, [], {}
            for request, grads in latest:
                self.link.gather(request, grads)
