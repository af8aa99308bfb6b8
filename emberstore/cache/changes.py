"""Values that wait to be written, found by id. The newest of an id counts; it may be a deletion."""

from collections.abc import Iterator

import numpy as np

from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Ints
from emberstore.cache import simd
from emberstore.cache.arena import Arena, slot_bytes
from emberstore.cache.found import Found, deliver
from emberstore.cache.index import Words
from emberstore.cache.kernels import ROWS_AHEAD
from emberstore.cache.pages import Pages

_ENTRY = np.dtype([("id", "i8"), ("start", "i8"), ("length", "i8")])  # in words; none deletes
_START, _LENGTH = 1, 2
# Besides its value: an entry, an index that may have just doubled, and a place in the sort.
OVERHEAD_BYTES = slot_bytes(_ENTRY.itemsize) + 32

DELETED: Words = np.empty((1, 0), np.int64)


class Changes:
    """The values lie one after another in a block that only grows."""

    def __init__(self, *, huge_pages: bool) -> None:
        self._entries = Arena(_ENTRY, 1 << 30, huge_pages=False)
        self._pages = Pages(0, huge_pages)
        self._words: Ints = self._pages.view(0).view(np.int64)
        self._used = 0

    @property
    def size_bytes(self) -> int:
        return 8 * self._used + OVERHEAD_BYTES * self._entries.size

    def put(self, ids: Ints, values: Words, positions: Ints) -> None:
        """Give distinct ids copies of some rows of `values`, or with `DELETED` delete them."""
        needed = self._used + len(ids) * values.shape[1]
        if needed > len(self._words):
            del self._words
            self._pages.resize(16 * needed)
            self._words = self._pages.view(16 * needed).view(np.int64)
        slots, new = self._entries.find(ids)
        if new:
            fresh = np.zeros(new, _ENTRY)
            fresh["id"] = ids[slots < 0]
            slots[slots < 0] = self._entries.append(fresh, dirty=False)
        _append(self._entries.words, slots, self._words, self._used, values, positions)
        self._used = needed

    def read(self, ids: Ints, found: Found) -> Ints:
        """Deliver the records that are here. Returns the ids of which nothing is known."""
        slots, unknown = self._entries.find(ids)
        if unknown == len(ids):
            return ids
        _deliver_each(self._entries.words, slots, self._words, found)
        rest: Ints = ids[slots < 0]
        return rest

    def in_order(self, chunk_bytes: int) -> Iterator[tuple[Ints, Bytes, Ints, Ints]]:
        """Ascending ids, the block, and the starts and sizes of their values in it."""
        entries = self._entries.words[: self._entries.size]
        order, data = entries[:, 0].argsort(), self._words.view(np.uint8)
        size = max(1, chunk_bytes // (8 * int(entries[:, _LENGTH].max(initial=0)) + OVERHEAD_BYTES))
        for start in range(0, len(order), size):
            part = entries.take(order[start : start + size], axis=0)
            yield part[:, 0], data, 8 * part[:, _START], 8 * part[:, _LENGTH]


@kernel
def _append(
    entries: Words, slots: Ints, words: Ints, used: int, values: Words, positions: Ints
) -> None:
    length = values.shape[1]
    for i in range(len(slots)):
        entries[slots[i], _START], entries[slots[i], _LENGTH] = used + i * length, length
        if length:
            if i + ROWS_AHEAD < len(slots):
                simd.prefetch_span(address(values, positions[i + ROWS_AHEAD]), 8 * length)
            target = address(words, used + i * length)
            simd.copy(target, address(values, positions[i]), length, values)


@kernel
def _deliver_each(entries: Words, slots: Ints, words: Ints, found: Found) -> None:
    for slot in slots:
        if slot >= 0 and entries[slot, _LENGTH]:
            deliver(found, address(words, entries[slot, _START]), 8 * entries[slot, _LENGTH])
