"""Rounds for background work, through the key-value store at which the group's ranks met.

The group itself belongs to the caller, whose collectives these would get in among. Nothing here
blocks in that store either, since all threads of a process share one connection to it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import numpy as np

from emberstore._base.record import Bytes
from emberstore.distributed._calls import Call
from emberstore.distributed._wire import PeerError, Wire, pack, padded
from emberstore.store.tasks import POLL_SECS

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.001, 0.1
_FAREWELL_SECS = 5.0  # after the last round, a rank that takes longer has died


class Mail(Wire):
    """The wire of one task, on which a rank sends the same message to all."""

    def __init__(self, wire: Wire, call: Call, given_up: Callable[[], bool]) -> None:
        super().__init__(wire._group)
        self.lock, self._closing, self._closed = threading.RLock(), threading.Lock(), False
        self._store, self._timeout_secs = self.meeting_place()
        # A meeting file often lies in a temporary folder, which goes once the group is made.
        if (file := self.meeting_file()) and any(call.agree(not file.exists())):
            self._store = self.meet_at(file.with_name(f"{file.name}.{call.nonce}"))
        self._prefix, self._given_up, self._rounds = f"emberstore/{call.nonce}", given_up, 0
        self.cancelled = False  # whether this rank has stopped waiting for one that is stuck

    def exchange(self, messages: Sequence[Sequence[Bytes]]) -> list[Bytes]:
        (rank, world_size), store = self.shard, self._store
        if world_size == 1:
            return super().exchange(messages)
        self._require_wanted()
        self._rounds += 1
        keys = self._keys(self._rounds)
        message = np.empty(sum(padded(len(piece)) for piece in messages[rank]), np.uint8)
        pack(messages[rank], message)
        try:
            self._require_peers()
            store.set(keys[rank], message.tobytes())
            self._wait_for(keys)
            return [np.frombuffer(store.get(key), np.uint8) for key in keys]
        except (RuntimeError, ValueError) as error:
            raise self._lost(f"the ranks' key-value store failed: {error}") from error

    def cancel(self) -> None:
        """Spare the others the wait for cancelled work that is stuck in a progress function."""
        with contextlib.suppress(RuntimeError, ValueError), self._closing:
            if not self._closed and self.shard.world_size > 1:
                self._store.set(f"{self._prefix}/cancelled", b"")

    def close(self, *, in_step: bool) -> None:
        """The last rank to get here removes the task's keys."""
        world_size, ended = self.shard.world_size, f"{self._prefix}/ended"
        # The rank that hosts the store may have finished.
        with contextlib.suppress(RuntimeError, ValueError), self._closing:
            self._closed = True
            if in_step and self.shard.rank == 0 and world_size > 1:
                self._see_others_out(ended)
            if world_size > 1 and self._store.add(ended, 1) == world_size:
                keys = [key for number in range(self._rounds) for key in self._keys(number + 1)]
                for key in (*keys, f"{self._prefix}/cancelled", f"{self._prefix}/left", ended):
                    self._store.delete_key(key)

    def leave(self) -> None:
        """Spare the others the wait for a rank that will send no more."""
        with contextlib.suppress(RuntimeError, ValueError):
            self._store.set(f"{self._prefix}/left", b"")

    def _see_others_out(self, ended: str) -> None:
        """Rank 0 often hosts the store, which must not go before all have read the last round."""
        deadline = time.monotonic() + _FAREWELL_SECS
        while self._store.add(ended, 0) < self.shard.world_size - 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECS)

    def _keys(self, number: int) -> list[str]:
        return [f"{self._prefix}/{number}/{rank}" for rank in range(self.shard.world_size)]

    def _wait_for(self, keys: list[str]) -> None:
        deadline, pause = time.monotonic() + self._timeout_secs, _FIRST_PAUSE_SECS
        while True:
            left = self._store.check([f"{self._prefix}/left"])  # it may have sent its part first
            if self._store.check(keys):
                return
            self._require_peers()
            self.cancelled = self._store.check([f"{self._prefix}/cancelled"])
            self._require_wanted()
            if left:
                raise self._lost("another rank has closed its store or given up")
            if time.monotonic() > deadline:
                raise self._lost("another rank has died or did not end within the group's timeout")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECS)

    def _require_wanted(self) -> None:
        if self.cancelled:
            raise CancelledError("the work was cancelled")

    def _require_peers(self) -> None:
        if self._given_up():
            raise self._lost("the ranks are out of step")

    def _lost(self, cause: str) -> PeerError:
        return PeerError(
            f"rank {self.shard.rank} cannot finish its background work, because {cause}. "
            "Restart all ranks"
        )
