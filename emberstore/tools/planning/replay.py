"""A table's cache without its vectors or its disk: the same arena, under the same policy."""

import numpy as np

from emberstore._base.record import HEADER, Ints
from emberstore.cache import policy
from emberstore.cache.arena import Arena


class Replay:
    """Counts the misses of training lookups among `ids` known ids, each with a number."""

    def __init__(self, capacity: int, ids: int) -> None:
        self.misses = 0
        self._arena, self._clock = Arena(HEADER, capacity, huge_pages=False), 0.0
        self._demoted_heat = np.zeros(ids, HEADER["heat"])

    def lookup(self, ids: Ints, numbers: Ints) -> None:
        """One batch, of distinct ids."""
        arena = self._arena
        slots, misses = arena.find(ids)
        if misses:
            missing = np.flatnonzero(slots < 0)
            headers = np.zeros(misses, HEADER)
            # The policy does not read counts, so that field can hold the id's number.
            headers["id"], headers["count"] = ids[missing], numbers[missing]
            headers["heat"] = self._demoted_heat[headers["count"]]
            slots[missing] = arena.append(headers, dirty=False)
            self.misses += misses
        policy.warm(arena, slots, self._clock)
        policy.learn(arena, slots, self._clock)
        self._clock = policy.advance(self._clock, len(slots), arena.size)
        if (excess := arena.size - arena.capacity) > 0:
            victims = policy.coldest(arena, excess, slots, self._clock)
            demoted = arena.take(victims)
            self._demoted_heat[demoted["count"]] = demoted["heat"]
            arena.remove(victims)
