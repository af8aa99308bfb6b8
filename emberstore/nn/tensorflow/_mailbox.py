"""Holds a table's latest backward pass apart from earlier ones.

A `LossScaleOptimizer` skips a step without telling the variables. The skip shows only at the next
step, when the skipped gradients must go and the latest must stay.
"""

import warnings
import weakref
from typing import Any

import numpy as np

from emberstore.nn._link import Limits, Link
from emberstore.nn._request import IdRequest

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """The gradient state that a table's layers share. Get one from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.chosen_limits: Limits | None = None  # set by a `TableOptimizer`
        self._latest: list[tuple[IdRequest, Any]] = []
        self._seen: dict[object, tuple[object, Any]] = {}  # each read's last caller and gradient

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(self, request: IdRequest, grads: Any) -> None:
        with self.link.lock:
            self._latest.append((request, grads))

    def warn_if_repeated(self, read: object, caller: object, grads: Any) -> None:
        """Warn of a repeated gradient. Each `tape.gradient` accumulates, whatever its sources."""
        with self.link.lock:
            before, earlier = self._seen.get(read, (caller, grads))
            self._seen[read] = caller, grads
        alike = before is not caller and earlier.shape == grads.shape and grads.any()
        if alike and np.allclose(earlier, grads, atol=0):
            warnings.warn(
                f"table {self.link.table.name!r} got one gradient twice, and its step will take "
                "both. Ask the tape about all weights in one call, or call "
                "TableOptimizer.zero_grad() between the calls",
                RuntimeWarning,
                stacklevel=2,
            )

    def flush(self) -> None:
        """Hand the latest pass to the link. Call it before a training read, a step or a discard."""
        with self.link.lock:
            latest, self._latest, self._seen = self._latest, [], {}
            for request, grads in latest:
                self.link.gather(request, grads)
