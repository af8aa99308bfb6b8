"""Where kernels put the records that they find, whose length tells rows from counters."""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.intrinsics import address
from emberstore._base.jit import inline
from emberstore._base.record import HEADER, Ints, Records
from emberstore.cache import simd
from emberstore.cache.index import Words


class Found(NamedTuple):
    rows: Words
    counters: Words
    counts: Ints  # how many of each are filled

    @classmethod
    def with_room(cls, records: int, row_dtype: np.dtype[np.void]) -> "Found":
        rows, counters = (
            np.empty((records, dtype.itemsize // 8), np.int64) for dtype in (row_dtype, HEADER)
        )
        return cls(rows, counters, np.zeros(2, np.int64))

    def records(self, row_dtype: np.dtype[np.void]) -> tuple[Records, Records]:
        rows, counters = self.counts.tolist()
        return self.rows[:rows].ravel().view(row_dtype), self.counters[:counters].ravel().view(
            HEADER
        )


@inline
def deliver(found: Found, source: Any, size_bytes: Any) -> bool:
    """Copy a record from an address. Returns False if it has the size of neither kind."""
    kind = 0 if size_bytes == 8 * found.rows.shape[1] else 1
    records = found.counters if kind else found.rows
    if size_bytes != 8 * records.shape[1]:
        return False
    simd.copy(address(records, found.counts[kind]), source, records.shape[1], records)
    found.counts[kind] += 1
    return True
