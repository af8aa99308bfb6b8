"""A trace's distinct ids, or a bounded share of them that is chosen by hash.

A cache of that share of a capacity, given every use of those ids, misses that share as often.
"""

from collections.abc import Iterable

import numpy as np

from emberstore._base.hashing import hash_ids
from emberstore._base.record import Ints

_SALT = 0x706C616E  # ids may be hashes already, and must not meet the same function again


class IdSample:
    def __init__(self, pieces: Iterable[Ints], max_ids: int) -> None:
        self.one_in = 1  # a power of two
        self._ascending = np.empty(0, np.int64)
        waiting: list[Ints] = []
        count = 0
        for ids in pieces:
            waiting.append(self._among(ids))
            count += len(waiting[-1])
            if count >= len(self):  # so that each id is sorted only a few times
                self._merge(waiting, max_ids)
                waiting, count = [], 0
        self._merge(waiting, max_ids)

    def __len__(self) -> int:
        return len(self._ascending)

    def numbered(self, ids: Ints) -> tuple[Ints, Ints]:
        """Those of `ids` that are in the sample, and the number of each."""
        ids = self._among(ids)
        numbers = self._ascending.searchsorted(ids)
        if len(ids) and (numbers.max() == len(self) or (self._ascending[numbers] != ids).any()):
            raise ValueError("the trace changed while it was being read; plan from a copy")
        return ids, numbers

    def _among(self, ids: Ints) -> Ints:
        return ids if self.one_in == 1 else ids[hash_ids(ids, _SALT) & (self.one_in - 1) == 0]

    def _merge(self, pieces: list[Ints], max_ids: int) -> None:
        ids = np.sort(np.concatenate([self._ascending, *pieces]))
        self._ascending = np.append(ids[:1], ids[1:][ids[1:] != ids[:-1]])
        while len(self) > max_ids:
            self.one_in *= 2
            self._ascending = self._among(self._ascending)
