"""A session's operations over a sharded store. Only this module needs PyTorch.

The store's calls must come in one order on all ranks, but TensorFlow runs whichever operation is
ready. So each operation is one round, in which the ranks all-gather their requests. All lookups are
served at once, whoever asked; a step is pending until the round in which the last rank requests it.
Ranks that run the same operations take as many rounds, and none blocks a thread for another.
"""

import atexit
import contextlib
from collections import defaultdict
from typing import Any

import numpy as np

from emberstore._base.record import Floats, Ints
from emberstore.compat.mxrec._operations import Operations, TrainStep
from emberstore.distributed._store import ShardedStore, gather_notes

_NO_IDS = np.empty(0, np.int64)


class ShardedOperations(Operations):
    store: ShardedStore

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(ShardedStore(group=_group(), **arguments))
        self._pending: dict[int, TrainStep] = {}
        self._arrived: defaultdict[int, set[int]] = defaultdict(set)  # ranks, by step number

    def lookup(self, name: str, ids: Ints) -> Floats:
        with self._lock:
            return self._round(name, {name: ids})[name]

    def step(self, number: int, step: TrainStep) -> None:
        with self._lock:
            self._pending[number] = step
            self._round(number, {})

    def _round(self, request: str | int, ids: dict[str, Ints]) -> dict[str, Floats]:
        """A request is the name of a table to read, or the number of a step."""
        try:
            requests = gather_notes(self.store, "Session.run", request)
            wanted = {each: ids.get(each, _NO_IDS) for each in requests if isinstance(each, str)}
            found = self.store.lookup(wanted) if wanted else {}
            for rank, number in enumerate(requests):
                if isinstance(number, int):
                    self._arrive(number, rank)
            return found
        except BaseException:  # The run ends on all ranks, so its pending steps are dropped.
            self._pending.clear()
            self._arrived.clear()
            raise

    def _arrive(self, number: int, rank: int) -> None:
        if rank in self._arrived[number]:
            raise RuntimeError(
                f"rank {rank} ran a train op again before all ranks had run it once; every rank "
                "must run the same operations"
            )
        self._arrived[number].add(rank)
        if len(self._arrived[number]) == self.store.world_size:
            del self._arrived[number]
            self._apply(self._pending.pop(number))


def _group() -> Any:
    """A process group for the store alone, whose calls cannot mix with the program's."""
    import torch.distributed as dist  # If it is missing, emberstore.distributed raises first.

    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    # A new group does not inherit the job's timeout, and torch has no public way to read that.
    job: Any = dist.group.WORLD
    timeout = None
    with contextlib.suppress(AttributeError):  # Some back ends, such as MPI, have no options.
        timeout = job._get_backend(job._device_types[0]).options._timeout
    return dist.new_group(backend="gloo", timeout=timeout)
