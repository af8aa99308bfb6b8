"""One opening of a store: its clock, and who may use its engine."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator

from emberstore._base import checks
from emberstore._base.folders import Scratch
from emberstore.errors import ClosedError, EmberstoreError, ReadOnlyError
from emberstore.store.leases import Leases
from emberstore.store.lifetime import Lifetime
from emberstore.store.locks import Locks, holding, is_held, refuse_if_called_back
from emberstore.tiers.engine import Engine


class Session:
    def __init__(self, engine: Engine, clock: Callable[[], float], scratch: Scratch | None) -> None:
        self.path = engine.folder.path
        self.read_only = engine.folder.read_only
        self.scratch = scratch is not None
        self.last_time = engine.origin.time  # so that a close does not depend on the clock
        self.leases, self.locks = Leases(engine), Locks()
        self.table_lock = self.locks.of_table
        self._clock = clock
        self.life = Lifetime(self, self.leases, self.locks, scratch)
        self.work_ahead = _Background(self.leases, self.locks, self.life).work_ahead

    @property
    def closed(self) -> bool:
        return self.life.closed

    @property
    def forked(self) -> bool:
        return self.life.forked

    def now(self) -> int:
        seconds = self._clock()
        if not (type(seconds) is float and -1e18 <= seconds <= 1e18):
            seconds = checks.real("the clock's time", seconds, at_least=-1e18, at_most=1e18)
        now = self.last_time = math.floor(seconds)
        return now

    def engine(self, *, writing: bool = False, healthy: bool = True) -> Engine:
        """The engine, for a caller who holds a lock."""
        if self.life.closed:
            self.life.stop_daemon_at_exit()
            raise ClosedError(f"the store at {self.path} is closed")
        if writing and self.read_only:
            raise ReadOnlyError(f"the store at {self.path} was opened with read_only=True")
        engine = self.leases.in_use().engine
        if healthy:
            engine.health.check()
        return engine

    def check_open(self) -> None:
        self.engine(healthy=False)

    def check_process(self) -> None:
        """Before any lock is taken: in a forked child it may be held by a thread that is gone."""
        if self.life.forked:
            raise ClosedError(
                f"the store at {self.path} belongs to the process that this one was forked from; "
                "send ids to that process, or open the store here with read_only=True"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._check_caller()
        with self.locks.whole():
            yield

    @contextlib.contextmanager
    def whole(self, *, writing: bool = False, healthy: bool = True) -> Iterator[Engine]:
        with self.locked():
            yield self.engine(writing=writing, healthy=healthy)

    @contextlib.contextmanager
    def outline(self, *, healthy: bool = True) -> Iterator[Engine]:
        """The engine, to read only what no table's call changes. It waits for none of those.

        So it is safe halfway through one, whose lock keeps out the calls on the whole store. To
        wait for the store's lock there could deadlock with them.
        """
        self.check_process()
        with contextlib.nullcontext() if self.locks.any_held() else self.locks.store:
            yield self.engine(healthy=healthy)

    @contextlib.contextmanager
    def some(self, names: Iterable[str], *, writing: bool) -> Iterator[Engine]:
        """The engine, with these tables' locks."""
        self._check_caller()
        with holding() as take:
            with self.locks.store:
                take(map(self.table_lock, self.engine().tables.keys() & names))
                engine = self.engine(writing=writing)
            yield engine

    @contextlib.contextmanager
    def without_refreshes(self) -> Iterator[None]:
        self._check_caller()
        if is_held(self.locks.refresh):
            refuse_if_called_back()
        with self.locks.refresh:
            yield

    def close(self) -> None:
        self.life.end()

    def _check_caller(self) -> None:
        self.check_process()
        self.locks.refuse_nesting()


class _Background:
    """What a store's own threads hold. If that were the session, it could outlive its last user."""

    def __init__(self, leases: Leases, locks: Locks, life: Lifetime) -> None:
        self._leases, self._locks, self._life = leases, locks, life

    def work_ahead(self, name: str) -> None:
        """Whenever a table's announced ids have something to be done."""
        try:
            with self._locks.tables[name]:
                engine = self._leases.newest.engine
                if not self._life.closed and (table := engine.tables.get(name)):
                    engine.health.check()
                    table.work_ahead()
        except EmberstoreError:
            pass  # the next call meets the same condition, and raises it to someone who can act
        except Exception:
            logging.getLogger("emberstore").exception("prefetching for table %r failed", name)
