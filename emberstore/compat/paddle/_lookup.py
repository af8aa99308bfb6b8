"""One call of `sparse_embedding`, on arrays: what both of Paddle's modes run."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.record import Floats
from emberstore.compat.paddle._runtime import Runtime
from emberstore.nn._link import Link, Use
from emberstore.nn._request import IdRequest


class Lookup(NamedTuple):
    runtime: Runtime
    link: Link
    padding: int | None  # It is per call, since calls that share a table may pad differently.
    use: Use

    def read(self, ids: Any, *, evaluating: bool = False) -> Floats:
        use = Use.EVALUATE if evaluating else self.use
        if self.padding is None:
            return self.link.read(IdRequest.of_ids(ids), use)
        vectors: Floats = np.zeros((*ids.shape, self.link.dim), self.link.dtype)
        real = ids != self.padding
        vectors[real] = self.link.read(IdRequest.of_ids(ids[real]), use)
        return vectors

    def gather(self, ids: Any, grads: Floats) -> Floats:
        """Hold `grads`, which must be a copy, until the step. Return them without padding."""
        if self.padding is not None:
            real = ids != self.padding
            ids, grads = ids[real], grads[real]
        self.link.gather(IdRequest.of_ids(ids), grads)
        self.runtime.note_gradient(self.link)
        return grads
