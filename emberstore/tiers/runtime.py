"""What the tables of one open commit run on: their threads, their budgets and their health.

If `threads` is below the number of cores, all busy threads are kept within it. Writing and merging
files go first, and a call uses only as many helpers as there are threads left. If there is none
left for the call itself, the two sides take turns.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Self, TypeVar

from emberstore._base import aio, checks, machine
from emberstore._base.interrupts import deferred
from emberstore._base.record import Ints
from emberstore._base.threads import Job, Workers, on_own_thread
from emberstore.errors import ClosedError, CorruptionError, StorageError
from emberstore.tiers.budget import Budget
from emberstore.tiers.spool import Spool

Result = TypeVar("Result")

_MAX_IDS_PER_READ = 2048  # a few milliseconds, so that threads can share the work evenly
_MIN_DISK_BUFFER = 1 << 20
_POLL_SECS = 0.001
_TURN_SECS = 0.025
_PATIENCE_SECS = 0.1  # how much longer the callers' turn lasts while none of them ends a call


class _LeftOut(str):
    """A default that can be told from the same value when a user gives it."""


DEFAULT_DISK_BUFFER = _LeftOut("256MiB")


@dataclass(frozen=True)
class Resources:
    """What the user lets a store use, and how that is shared out."""

    threads: int
    direct_io: bool
    disk_buffer_bytes: int
    huge_pages: bool
    paced: bool  # whether `threads` was chosen, and is a tighter bound than the machine's
    budget: Budget | None = None  # what `memory` leaves to the caches

    @classmethod
    def checked(
        cls,
        threads: int | None = None,
        direct_io: bool = False,
        disk_buffer: int | str = DEFAULT_DISK_BUFFER,
        huge_pages: bool = True,
        memory: int | str | None = None,
    ) -> Self:
        size, budget = _bytes_in("disk_buffer", disk_buffer), None
        if not _MIN_DISK_BUFFER <= size <= 1 << 42:
            raise ValueError(f"disk_buffer must be from 1MiB to 4TiB, not {disk_buffer!r}")
        if memory is not None:
            total = _bytes_in("memory", memory)
            if disk_buffer is DEFAULT_DISK_BUFFER:
                size = max(min(size, total // 4), _MIN_DISK_BUFFER)
            if not size < total <= 1 << 50:
                raise ValueError(
                    f'memory must be bytes or a size such as "8GiB", above the {size:,} bytes of '
                    f"disk_buffer that it includes and up to 1024TiB, not {memory!r}"
                )
            budget = Budget(total - size)
        direct_io, huge_pages = (
            checks.flag("direct_io", direct_io),
            checks.flag("huge_pages", huge_pages),
        )
        if threads is None:
            return cls(min(machine.cores(), 8), direct_io, size, huge_pages, False, budget)
        threads = checks.integer("threads", threads, 1, 1024)
        return cls(threads, direct_io, size, huge_pages, threads < machine.cores(), budget)

    @property
    def memory_bytes(self) -> int | None:
        return self.disk_buffer_bytes + self.budget.pool_bytes if self.budget else None

    @property
    def write_bytes(self) -> int:
        """For demoted records on their way to disk."""
        return self.disk_buffer_bytes * 3 // 8

    @property
    def prefetch_bytes(self) -> int:
        """For announced ids, and their records on the way from disk."""
        return self.disk_buffer_bytes // 8

    @property
    def index_bytes(self) -> int:
        """For what the disk tier holds in order to find a record with one read."""
        return self.disk_buffer_bytes * 15 // 32

    @property
    def merge_bytes(self) -> int:
        """For the pieces of files that a merge has read."""
        return self.disk_buffer_bytes // 32

    @property
    def readers(self) -> int:
        if not self.direct_io:
            return self.threads
        # A direct read spends most of its time waiting, and an SSD needs many at once.
        return min((4 if aio.is_available() else 16) * self.threads, 128)


def _bytes_in(argument: str, size: int | str) -> int:
    if isinstance(size, str):
        return checks.size_bytes(argument, size)
    return checks.integer(argument, size)


class Change:
    """A `with` block that leaves the store inconsistent unless it runs to its end.

    Ctrl-C waits for that end.
    """

    def __init__(self, health: "Health") -> None:
        self._health = health
        self.unfinished: list[None] = []  # a count that threads can share without a lock

    def __enter__(self) -> None:
        deferred.__enter__()
        self.unfinished.append(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.unfinished.pop()
        else:
            self._health.fail(f"a call was cut short halfway by {error!r}", error)
        deferred.__exit__()


class Health:
    """Whether what a store holds in memory can still be trusted."""

    def __init__(self) -> None:
        self.fault: str | None = None
        self._met_damage = False
        self.changing = Change(self)

    def fail(self, fault: str, cause: BaseException | None = None) -> None:
        if not self.fault:
            self._met_damage, self.fault = isinstance(cause, CorruptionError), fault

    def check(self) -> None:
        if self.fault and self._met_damage:
            raise CorruptionError(
                f"the store refuses further calls, because {self.fault}. Reopen it or roll it "
                "back; `emberstore verify` says whether its commits are damaged too"
            )
        if self.fault:
            raise StorageError(
                f"the store refuses further calls, because {self.fault}. Its last commit is "
                "intact: reopen the store, or roll it back"
            )

    def require_whole(self) -> None:
        """As `check`, for a caller who has sole use of the tables and is about to save them."""
        if self.changing.unfinished:  # a second signal can keep a change from recording the first
            self.fail("a call was cut short halfway")
        self.check()


class Share:
    """Memory that all of a store's tables draw on. Each says what it holds, by its family."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._held: dict[str, int] = {}

    def hold(self, family: str, size_bytes: int) -> None:
        if size_bytes:
            self._held[family] = size_bytes
        else:
            self._held.pop(family, None)

    def allowed(self, family: str) -> int:
        """What the others leave to this table."""
        held = self._held.copy()
        return self.limit_bytes - sum(held.values()) + held.get(family, 0)


class Runtime:
    """A rollback or a refresh makes a new one. Its threads start when they are first needed."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.health = Health()
        self.closed = False
        self.workers = Workers(resources.threads, "emberstore-worker")
        self._readers = Workers(resources.readers, "emberstore-reader")
        self._prefetchers = Workers(resources.readers, "emberstore-prefetcher")
        self._planner = Workers(1, "emberstore-planner")
        self._scheduled: set[str] = set()
        self.unplanned = Share(resources.prefetch_bytes // 16)  # ids as they were announced
        self.spool = Spool(4 * resources.disk_buffer_bytes)  # on disk, for those beyond that
        self.horizons = Share(resources.prefetch_bytes * 3 // 16)  # when far ones will be used
        self.in_flight = Share(resources.prefetch_bytes // 4)  # near ones that are not cached
        self.fetched = Share(resources.prefetch_bytes // 2)  # their records, until they land
        # The disk tier sets these two, to say how many threads it keeps busy.
        self.writing = self.merging = False
        self._callers_until = -math.inf  # the disk tier pauses until then
        self._waiting_since: float | None = None  # of whoever found no thread free
        self._prefetching: set[int] = set()  # the threads that are in a read

    def claim_threads(self) -> None:
        """Wait for a free thread, and keep the call that follows to those that are free."""
        if self.resources.paced:
            free = self.workers.threads = self.wait_for_threads()
            self._readers.threads = self.resources.readers * free // self.resources.threads

    def wait_for_threads(self) -> int:
        """Wait until a thread may run, and return how many may."""
        threads = self.resources.threads
        while self._is_pacing:
            now = time.monotonic()
            busy = len(self._prefetching) * threads // self.resources.readers
            busy += (self.writing + self.merging) * (now >= self._callers_until)
            if busy < threads:
                self._waiting_since = None
                return threads - busy
            self._waiting_since = self._waiting_since or now
            time.sleep(_POLL_SECS)
        return threads

    def pace(self, *, merging: bool) -> None:
        """Between two steps of a write or a merge, let in the callers who have waited a turn."""
        since = self._waiting_since
        if since and time.monotonic() > since + _TURN_SECS:
            self._waiting_since, self._callers_until = None, time.monotonic() + _TURN_SECS
        while self._is_pacing:
            # A call that began in their turn may outlast it, and has ended when the next one waits.
            ends = self._callers_until + (0 if self._waiting_since else _PATIENCE_SECS)
            crowded = merging and self.writing and self.resources.threads == 1
            if time.monotonic() >= ends and not crowded:
                break
            time.sleep(_POLL_SECS)
        self.check_running()

    def give_way(self) -> None:
        """End the callers' turn, since one of them is about to wait for the disk tier."""
        self._callers_until = -math.inf

    def read_in_parts(self, read: Callable[[Ints], Result], ids: Ints) -> list[Result]:
        """Share a read between this thread and others. The results are in any order."""
        size = self._ids_per_read(len(ids), self._readers.threads)
        return self._readers.split(lambda start, stop: read(ids[start:stop]), len(ids), size)

    def read_ahead(
        self, read: Callable[[Ints], Result], ids: Ints, then: Callable[[], None]
    ) -> Job[Result]:
        """Start a read in the background. `then` is called if it ends before a caller needs it."""

        def part(start: int, stop: int) -> Result:
            # A caller who takes over a part has claimed its thread already.
            with self._counted_as_busy() if on_own_thread() else contextlib.nullcontext():
                self.check_running()
                return read(ids[start:stop])

        job = Job(part, len(ids), self._ids_per_read(len(ids), self._prefetchers.threads))
        job.when_helped = then
        self._prefetchers.start(job)
        return job

    def schedule(self, family: str, task: Callable[[], None]) -> None:
        """Run a table's task on the planner's thread. Requests that pile up count as one."""

        def run(*_: int) -> None:
            self._scheduled.discard(family)
            task()

        if family not in self._scheduled:
            self._scheduled.add(family)
            self._planner.start(Job(run, 1, 1))

    def forget(self, family: str) -> None:
        """Give back the memory that a dropped table held."""
        for share in (self.unplanned, self.horizons, self.in_flight, self.fetched):
            share.hold(family, 0)

    def check_running(self) -> None:
        if self.closed:
            raise ClosedError("the store was closed")

    def close(self) -> None:
        self.closed = True
        self._prefetchers.close(wait=True)
        # The planner is not waited for, since it may want a lock that the caller holds.
        for threads in (self._planner, self.workers, self._readers):
            threads.close()
        if self.resources.direct_io:
            aio.free_idle_queues()

    @property
    def _is_pacing(self) -> bool:
        return self.resources.paced and not (self.closed or self.health.fault)

    def _ids_per_read(self, ids: int, readers: int) -> int:
        # For fewer ids, waking a thread costs more than the reads that it takes over.
        fewest = 4 if self.resources.direct_io else 64
        return max(fewest, min(-(-ids // readers), _MAX_IDS_PER_READ))

    @contextlib.contextmanager
    def _counted_as_busy(self) -> Iterator[None]:
        """A read ahead counts as one thread, or with direct I/O as a share of one."""
        self.wait_for_threads()
        try:
            self._prefetching.add(threading.get_ident())
            yield
        finally:
            self._prefetching.discard(threading.get_ident())
