"""The coordinator of a store whose shards are the ranks of a torch.distributed group.

Between calls all ranks have the same tables, settings (but for capacity), update counts and state
tokens, and each knows how many rows the others hold. So reading any of these needs no round.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base import checks, interrupts
from emberstore._base.record import Bytes
from emberstore.distributed import _opening
from emberstore.distributed._calls import Call, Message
from emberstore.distributed._mail import Mail
from emberstore.distributed._wire import PeerError, Wire
from emberstore.errors import ClosedError
from emberstore.format import extra as extra_format
from emberstore.store.coordinator import Coordinator
from emberstore.store.locks import is_held
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.store.upkeep import is_sweep
from emberstore.tiers.engine import Engine
from emberstore.tiers.runtime import Resources
from emberstore.tiers.store_folder import StoreFolder
from emberstore.tiers.table import TieredTable

_EXTRA_BYTES_PER_ROUND = 8 << 20


def _takes_locks(task: Task) -> bool:
    """A progress function may read the store."""
    return is_sweep(task) or task.has_progress


class RankCoordinator(Coordinator):
    """It makes one collective call at a time, under the lock of its group."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.shard = self.wire.shard
        self._current: Call | None = None
        self._lost: str | None = None
        self._meets_first = False  # whether any rank may have background work that takes locks
        # Sweeps go at each rank's own pace, so the first includes their rows and the second is
        # raised only at their end.
        self._rows_elsewhere = weakref.WeakKeyDictionary[TieredTable, int]()
        self._expired_elsewhere = weakref.WeakKeyDictionary[TieredTable, int]()

    @property
    def current(self) -> Call:
        assert self._current is not None
        return self._current

    @contextlib.contextmanager
    def call(self, name: str, session: Session, *, same_commit: bool = True) -> Iterator[None]:
        session.check_process()
        if session.closed:
            raise ClosedError(f"the store at {session.path} is closed")
        with self.rounds(name) as call:
            if self._meets_first:
                # Another rank may be waiting for this one's work, and so be late. To wait for it
                # with a table's lock held would stop that work, so the ranks meet first.
                running = bool(session.tasks.running(_takes_locks))
                self._meets_first = any(Call(self.wire, name).agree(running))
            engine = session.engine(healthy=False)
            if same_commit:
                call.same["store and commit"] = engine.origin.store_id[:8], engine.origin.number
            try:
                yield
                if not call.over:
                    call.agree(last=True)
            except PeerError:
                raise  # `_lost` refuses every later call, where `health` would blame the disk
            except BaseException as error:
                if call.decided:  # the shards may differ now, so none of them must commit
                    engine.health.fail(f"a call over all ranks was cut short halfway by {error!r}")
                raise

    @contextlib.contextmanager
    def rounds(self, name: str) -> Iterator[Call]:
        """The block of a collective call, also for one that comes before there is a store."""
        with interrupts.whole_call(), self.wire.lock:
            if self._lost:
                raise PeerError(
                    f"the ranks are out of step, because an earlier call ended with {self._lost}. "
                    "The last commit is intact: restart all ranks"
                )
            if self._current:
                raise RuntimeError(
                    f"{name} is collective, and cannot be called inside another call"
                )
            call = Call(self.wire, name)
            try:
                self._current = call
                yield call
                if not call.over:
                    call.agree(last=True)
            except BaseException as error:
                self._end_early(call, error)
                raise
            finally:
                self._current = None

    def is_with_all_shards(self) -> bool:
        return bool(is_held(self.wire.lock))

    def aside(self, session: Session, task: Task) -> contextlib.AbstractContextManager[Coordinator]:
        mail = Mail(self.wire, self.current, lambda: task.alone or bool(self._lost))
        peers, decided = RankCoordinator(mail), self.current.decided
        health = session.engine().health
        # No rank may start unless all do, so nothing that can fail comes after this round.
        self._meets_first |= any(self.current.agree(_takes_locks(task), last=True))
        task.on_stuck = mail.cancel

        @contextlib.contextmanager
        def block() -> Iterator[Coordinator]:
            try:
                with peers.rounds(task.kind):
                    yield peers
            except BaseException as error:
                if peers._lost and not mail.cancelled:
                    self._lost = self._lost or peers._lost
                    mail.leave()
                elif decided and not (task.cancelled or isinstance(error, CancelledError)):
                    health.fail(f"a call over all ranks was cut short halfway by {error!r}")
                raise
            finally:
                task.on_stuck = None
                mail.close(in_step=not peers._lost)

        return block()

    def require_same(self, facts: Mapping[str, Any]) -> None:
        self.current.same |= facts

    def gather(self, note: Any) -> list[Any]:
        return self.current.agree(note)

    def exchange(self, arrays: Sequence[Sequence[Any]]) -> list[list[Bytes]]:
        return [message.arrays for message in self.current.exchange(arrays)]

    def decide(self) -> None:
        self.current.agree()
        self.current.decided = True

    def conclude(self, tables: Iterable[TieredTable], changed: Sequence[bool] = ()) -> None:
        self.last_round(list(tables), changed)

    def last_round(
        self,
        tables: Sequence[TieredTable],
        changed: Sequence[bool],
        replies: Sequence[Sequence[Any]] | None = None,
        *,
        times_only: bool = False,
    ) -> list[Message]:
        """As `conclude`, with arrays for each rank. A change on one shard counts on all."""
        call = self.current
        rows = {table.state.name: table.state.rows + table.residency.expired for table in tables}
        messages = call.exchange(replies, (rows, changed), last=True)
        rows_by_rank, changed_by_rank = zip(*(message.note for message in messages), strict=True)
        for table in tables:
            total = sum(counts[table.state.name] for counts in rows_by_rank)
            self._rows_elsewhere[table] = total - rows[table.state.name]
        for table, changed_here, *flags in zip(tables, changed, *changed_by_rank, strict=False):
            if any(flags) and not changed_here:
                table.residency.note_touch()
            if any(flags) and not times_only:  # all ranks derive the same token from the nonce
                token = hashlib.sha256(f"{call.nonce}/{table.state.name}".encode()).hexdigest()
                table.residency.set_token(token[:32])
        call.decided = False
        return messages

    def total_rows(self, table: TieredTable) -> int:
        elsewhere = self._rows_elsewhere.get(table, 0) - self._expired_elsewhere.get(table, 0)
        return table.state.rows + elsewhere

    def note_expired(self, table: TieredTable, elsewhere: int) -> None:
        self._expired_elsewhere[table] = self._expired_elsewhere.get(table, 0) + elsewhere

    def shared_extra(self, packed: bytes | None) -> bytes | None:
        """Rank 0's extra. Another rank may leave it out, but one that differs would be lost."""
        digests = self.gather(packed and (len(packed), hashlib.sha256(packed).digest()))
        for rank, digest in enumerate(digests):
            if digest not in (None, digests[0]):
                raise ValueError(
                    f"a store has one extra, rank 0's, and rank {rank} gave another. Pass it on "
                    "rank 0 alone, or the same on all ranks; nothing was committed"
                )
        if digests[0] is None or None not in digests:
            return packed
        data, parts = np.frombuffer(packed or b"", np.uint8), []
        for start in range(0, digests[0][0], _EXTRA_BYTES_PER_ROUND):
            part = data[start : start + _EXTRA_BYTES_PER_ROUND]
            arrays = [[part] if self.leads and not digest else [] for digest in digests]
            parts += self.current.exchange(arrays)[0].arrays
        return packed or extra_format.joined(parts)

    def open_engine(self, path: Path, resources: Resources, **how: Any) -> Engine:
        return _opening.open_engine(self.current, path, resources, **how)

    def choose_commit(self, folder: StoreFolder, wanted: int | str | None) -> int:
        return _opening.choose(self.current, folder, wanted)

    def _end_early(self, call: Call, error: BaseException) -> None:
        try:
            # After Ctrl-C there is no knowing whether a round was under way.
            if not call.over and isinstance(error, Exception) and not isinstance(error, PeerError):
                # A PeerError from this wins, since a death may be the cause: a leader that hears
                # of one removes the snapshot that the others are writing.
                call.share(error)
        finally:
            if not call.over:
                self._lost = checks.show(error)
