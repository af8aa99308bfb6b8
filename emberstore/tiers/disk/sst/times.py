"""A file's ids in the order of their `last_seen`, so that expiry finds those that are due.

They lie in blocks of their own, which RocksDB passes over, and one more block lists those. A lowest
time for each data block would be smaller, but would send every later sweep back to a block whose
oldest record has expired or been replaced.
"""

from collections.abc import Iterator

import numpy as np

from emberstore._base.intrinsics import load64
from emberstore._base.jit import kernel
from emberstore._base.record import HEADER, Bytes, Ints
from emberstore.tiers.disk.keys import Entries

TIMES = b"emberstore.times"  # the name of the block that lists the others
LISTED = np.dtype([("first", "<i8"), ("last", "<i8"), ("handle", "<i8")])
ENTRY = np.dtype([("id", "<i8"), ("after_first", "<u4")])
IDS_PER_BLOCK = 1024

_MAX_SECS = 2**32 - 1
_LAST_SEEN = HEADER.fields["last_seen"][1]  # type: ignore[index]


class TimeIndex:
    """Gathers the times of the records that go into one file."""

    def __init__(self) -> None:
        self._ids, self._times = [np.empty(0, np.int64)], [np.empty(0, np.int64)]

    def add(self, entries: Entries) -> None:
        records = entries.sizes >= HEADER.itemsize
        self._ids.append(entries.ids[records])
        self._times.append(entries.addresses[records] + _LAST_SEEN)
        _load_each(self._times[-1])

    def blocks(self) -> Iterator[tuple[int, int, Bytes]]:
        """Each block's first and last time, and its bytes."""
        ids, times = np.concatenate(self._ids), np.concatenate(self._times)
        order = times.argsort()
        ids, times = ids.take(order), times.take(order)
        firsts = times[::IDS_PER_BLOCK].repeat(IDS_PER_BLOCK)[: len(times)]
        entries = np.empty(len(ids), ENTRY)
        entries["id"] = ids
        entries["after_first"] = (times - firsts).view(np.uint64).clip(max=_MAX_SECS)
        for start in range(0, len(ids), IDS_PER_BLOCK):
            part = slice(start, start + IDS_PER_BLOCK)
            yield int(times[start]), int(times[part][-1]), entries[part].view(np.uint8)


def ids_between(block: Bytes, first: int, start: int, stop: int) -> Ints:
    """A block's ids that were seen in this span, and any whose time is too late to be stored."""
    entries = block.view(ENTRY)
    low, high = (min(max(time - first, 0), _MAX_SECS) for time in (start, stop))
    secs = entries["after_first"]
    ids: Ints = entries["id"][(secs >= low) & ((secs < high) | (high == _MAX_SECS))]
    return ids


@kernel
def _load_each(addresses: Ints) -> None:
    for i in range(len(addresses)):
        addresses[i] = np.int64(load64(addresses[i]))
