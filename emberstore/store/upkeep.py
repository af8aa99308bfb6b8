"""How a task is run and settled, and two of the three kinds: `evict` and `compact`.

A task's outcome enters the store's state only in a call on the whole store, which *settles* it.
There the shards can agree on which tasks have ended, and no commit sees half of an outcome.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from emberstore._base import checks, interrupts
from emberstore.format.streams import Progress
from emberstore.store.coordinator import Coordinator
from emberstore.store.session import Session
from emberstore.store.tasks import POLL_SECS, Awaited, Task
from emberstore.tiers import expiry
from emberstore.tiers.engine import Engine
from emberstore.tiers.residency import Residency
from emberstore.tiers.table import TieredTable

Work = Callable[[Coordinator], Any]  # it is given the way to agree with the other shards

_HANDOVER_SECS = 0.0002  # Python's locks are not fair, so a waiter needs time to wake


def run(
    session: Session, coordinator: Coordinator, task: Task, begin: Callable[[Task], Work]
) -> Any:
    """Gives the work's result, or its future. `begin` fixes the moment, and adds the task."""
    started = False
    with interrupts.whole_call():
        try:
            with task.in_call, contextlib.ExitStack() as on_failure:
                on_failure.push(task.cleanup)
                work = begin(task)
                if task.blocking:
                    return task.perform(lambda: work(coordinator))
                aside = coordinator.aside(session, task)

                def in_background() -> Any:
                    with aside as peers:
                        result = work(peers)
                    if peers.shard.world_size == 1:
                        task.succeeded = True
                        task.settle_if_idle()
                    return result

                with interrupts.deferred:
                    on_failure.pop_all()
                    task.start(in_background)
                    started = True
                return task.future
        except CancelledError:
            session.check_open()  # only an exit cancels a blocking call
            raise
        finally:
            task.unmark_thread()
            if not started and task in session.tasks.all:
                with session.locks.whole() if task.on_settling else contextlib.nullcontext():
                    if not session.closed:
                        task.settle()
                    session.tasks.forget([task])


@contextlib.contextmanager
def settled(
    session: Session,
    coordinator: Coordinator,
    awaited: Awaited,
    *,
    writing: bool = True,
    healthy: bool = True,
) -> Iterator[Engine]:
    """As `Session.whole`, once the `awaited` tasks have ended and all that have are settled."""
    with session.tasks.after(awaited, session.locked):
        engine = session.engine(writing=writing, healthy=healthy)
        settle(session, coordinator)
        yield engine


def settle(session: Session, coordinator: Coordinator) -> list[Task]:
    """Call with every lock held. Returns the tasks whose failure no shard has heard of."""
    unheard: list[Task] = []
    if not (tasks := session.tasks.all):
        return unheard
    by_rank = coordinator.gather([(not task.running, task.future.collected) for task in tasks])
    for task, *notes in zip(tasks, *by_rank, strict=False):
        ended, collected = zip(*notes, strict=True)
        # What has ended on one shard is about to on all. A sweep needs its table's lock for that.
        if all(ended) or (any(ended) and task.kind != "evict" and not task.cancelled):
            task.wait()
            task.settle()
            if task.error and not any(collected):
                unheard.append(task)
            else:
                session.tasks.forget([task])
    return unheard


def is_sweep(task: Task) -> bool:
    return task.kind == "evict"


def is_blocking(task: Task) -> bool:
    """Another thread's blocking call has no future to cancel, so it is waited for instead."""
    return task.blocking


def chosen_tables(wanted: Iterable[str] | None, known: Collection[str]) -> list[str]:
    if wanted is None:
        return list(known)
    if isinstance(wanted, str):
        raise TypeError(f"tables must be a list of names, such as [{wanted!r}]")
    names = list(dict.fromkeys(checks.name("each of tables", name) for name in wanted))
    if not names or not set(names) <= set(known):
        raise ValueError(f"tables must be some of {list(known)}, not {names}")
    return names


def activity(tables: Iterable[Residency]) -> int:
    """A number that rises while any of the tables is in use."""
    return sum(t.state.revision + t.traffic.hits + t.traffic.misses for t in tables)


def begin_eviction(
    session: Session, coordinator: Coordinator, task: Task, table: TieredTable
) -> Work:
    """Call with the table's lock held, and Ctrl-C put off."""
    residency, state, lock = table.residency, table.state, session.locks.tables[table.state.name]
    now, new_token = coordinator.now(session), coordinator.new_id()
    before, token, limit = (
        coordinator.total_rows(table),
        state.token(),
        state.settings.max_cold_secs,
    )
    coordinator.decide()
    # The table's earlier sweeps have ended on all shards, and may never meet a commit.
    session.tasks.forget(
        [t for t in session.tasks.all if is_sweep(t) and t.succeeded and state.name in t.tables]
    )
    session.tasks.add(task, [state.name])
    sweep = expiry.begin(residency, now)

    @task.cleanup.callback
    def refuse_half_a_sweep() -> None:
        if residency.sweep and not task.cancelled:
            residency.health.fail("an evict was cut short halfway")

    @contextlib.contextmanager
    def hold() -> Iterator[None]:
        with task.holding(lock):
            residency.health.check()
            start = time.monotonic()
            yield
        task.rest(max(_HANDOVER_SECS, task.pace(activity([residency]), time.monotonic() - start)))

    def work(peers: Coordinator) -> int:
        try:
            expiry.finish(residency, now, hold, task.check)
        except Exception as error:
            if not task.cancelled:  # rows that are as good as deleted would stay for ever
                residency.health.fail(f"an evict was cut short halfway by {error!r}", error)
            raise
        by_rank = peers.gather((sweep.rows, sweep.counters, sweep.words))
        rows, counters, words = map(sum, zip(*by_rank, strict=True))
        with contextlib.suppress(CancelledError), task.holding(lock):
            coordinator.note_expired(table, rows - sweep.rows)
            if rows or counters or words:
                residency.note_touch()
            # The shards get here at different times. A later call's token wins on all of them.
            if (rows or counters) and state.token() == token:
                residency.set_token(new_token)
        if 2 * rows > before and coordinator.leads:
            logging.getLogger("emberstore").warning(
                "evict deleted %d of the %d rows of table %r, idle for more than %d seconds. "
                "If the clock is wrong, roll back before the next commit.",
                *(rows, before, state.name, limit),
            )
        return int(rows)

    return work


def begin_compaction(
    session: Session,
    coordinator: Coordinator,
    task: Task,
    wanted: Iterable[str] | None,
    progress: Progress | None,
) -> Work:
    with settled(session, coordinator, lambda _: False) as engine:
        names = chosen_tables(wanted, engine.tables)
        coordinator.require_same({"tables": names, "wait": task.blocking})
        coordinator.gather(None)
        disks = {name: engine.tables[name].residency.disk for name in names}
        sizes = [disk.size_bytes for disk in disks.values()]
        sweeps = session.tasks.running(
            lambda t: is_sweep(t) and not disks.keys().isdisjoint(t.tables)
        )
        session.tasks.add(task, names)
    report, total = task.reporter(progress, lambda: 0), sum(sizes)

    def work(peers: Coordinator) -> None:
        for sweep in sweeps:  # the rows that an earlier evict deletes are merged away too
            while sweep.running:
                sweep.wait(POLL_SECS)
                task.check()
        done = 0
        for disk, size in zip(disks.values(), sizes, strict=True):

            def report_part(part: int, whole: int, start: int = done, size: int = size) -> None:
                report(start + size * min(part, whole) // max(1, whole), total)

            disk.compact(report_part)
            engine.compacted, done = True, done + size
        report(total, total)
        peers.gather(None)

    return work
