"""A session's operations over a sharded store. Only this module needs PyTorch.

The store's calls must come in one order on all ranks, but TensorFlow runs whichever operation is
ready. So each operation is one turn, in which every rank says what it has come for. All lookups
are served at once, whoever asked; a step is held until the turn in which the last rank brings its
part. Ranks that run the same operations take as many turns, and none blocks a thread for another.
"""

import atexit
from collections import defaultdict
from typing import Any

import numpy as np

from emberstore._base.record import Floats, Ints
from emberstore.compat.mxrec._operations import Operations, Step
from emberstore.distributed._store import ShardedStore, gather_notes

_NO_IDS = np.empty(0, np.int64)


class ShardedOperations(Operations):
    store: ShardedStore

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(ShardedStore(group=_group(), **arguments))
        self._held: dict[int, Step] = {}
        self._brought: defaultdict[int, set[int]] = defaultdict(set)  # the ranks, for each step

    def lookup(self, name: str, ids: Ints) -> Floats:
        with self._lock:
            return self._turn(name, {name: ids})[name]

    def step(self, number: int, step: Step) -> None:
        with self._lock:
            self._held[number] = step
            self._turn(number, {})

    def _turn(self, wish: str | int, ids: dict[str, Ints]) -> dict[str, Floats]:
        """A wish is the name of a table to read, or the number of a step."""
        try:
            wishes = gather_notes(self.store, "Session.run", wish)
            wanted = {each: ids.get(each, _NO_IDS) for each in wishes if isinstance(each, str)}
            found = self.store.lookup(wanted) if wanted else {}
            for rank, number in enumerate(wishes):
                if isinstance(number, int):
                    self._bring(number, rank)
            return found
        except BaseException:  # the run ends on all ranks, and its steps with it
            self._held.clear()
            self._brought.clear()
            raise

    def _bring(self, number: int, rank: int) -> None:
        if rank in self._brought[number]:
            raise RuntimeError(
                f"rank {rank} ran a train op again before all ranks had run it once; every rank "
                "must run the same operations"
            )
        self._brought[number].add(rank)
        if len(self._brought[number]) == self.store.world_size:
            del self._brought[number]
            self._apply(self._held.pop(number))


def _group() -> Any:
    """The store's own, so that its calls cannot meet the program's collectives."""
    import torch.distributed as dist  # after emberstore.distributed, which says how to install it

    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend="gloo")
