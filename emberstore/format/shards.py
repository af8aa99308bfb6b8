"""Which shard an id belongs to. Stores and snapshots depend on this, so it never changes.

Shards are equal ranges of a hash, not its remainders. So a shard of one number of ranks overlaps
only a few shards of another, and a rank that restores a snapshot reads only those.
"""

from typing import Any, NamedTuple

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Bools, Ints
from emberstore.random import bits

MAX_SHARDS = 1 << 16

# The cache's index hashes the bare id. With the same hash, a shard would crowd one part of it.
_KEY = 0x5348415244


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def owns(self, ids: Ints) -> Bools:
        owned: Bools = owners(ids, self.world_size) == self.rank
        return owned

    def among(self, world_size: int) -> range:
        """The ranks of another number of shards that may have some of this one's ids."""
        first = self.rank * world_size // self.world_size
        return range(first, -(-(self.rank + 1) * world_size // self.world_size))


WHOLE = Shard()


def owners(ids: Ints, world_size: int) -> Any:
    """Each id's rank, as uint16."""
    ranks = np.empty(len(ids), np.uint16)
    _find_owners(np.require(ids, np.int64, ["C", "W"]), world_size, ranks)
    return ranks


@kernel
def _find_owners(ids: Ints, world_size: int, ranks: Any) -> None:
    for i in range(len(ids)):
        ranks[i] = (bits(_KEY, ids[i]) >> np.uint64(32)) * np.uint64(world_size) >> np.uint64(32)
