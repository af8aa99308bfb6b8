"""`Store.commit`, `release`, `rollback` and `close`, given checked arguments.

A new head is prepared on every shard before any publishes it, so that a death between the two
phases leaves a state that all shards can reach.
"""

import logging
import math

from emberstore._base import interrupts
from emberstore._base.files import storage_errors
from emberstore.errors import BackgroundError, ClosedError
from emberstore.store import overlap, upkeep
from emberstore.store.coordinator import Coordinator, all_shared_settings
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers import expiry
from emberstore.tiers.engine import CommitRequest, Engine, FixedCommit

_BYTES_PER_HOLD = 4 << 20
_MAX_PASSES = 4


def commit(
    session: Session,
    coordinator: Coordinator,
    step: int | None,
    extra: bytes | None,
    keep: str | None,
) -> BackgroundError | None:
    """Call with `Locks.sole` held. All tables are held only to fix the moment and to publish it."""
    engine = session.engine()
    with interrupts.deferred:
        _write_ahead(session, engine)
        with session.tasks.after(upkeep.is_sweep, session.locks.whole):
            unheard = upkeep.settle(session, coordinator)
            request = CommitRequest(True, coordinator.now(session), step, extra, keep)
            moment = _fix_moment(engine, coordinator, request)
        _make_durable(session, engine, coordinator, moment)
    return overlap.unheard(engine.tables.values(), session.tasks.report(unheard))


def _write_ahead(session: Session, engine: Engine) -> None:
    """Write the changed rows a slice at a time, and again while other threads add to them."""
    before = math.inf
    for _ in range(_MAX_PASSES):
        written = 0
        for name, table in engine.tables.items():
            for arena in table.residency.arenas:
                size = max(1, _BYTES_PER_HOLD // arena.dtype.itemsize)
                for start in range(0, arena.size, size):
                    with session.locks.tables[name]:
                        engine.health.check()
                        written += table.residency.flush_part(arena, slice(start, start + size))
        engine.catch_up()
        if not _BYTES_PER_HOLD < written < before / 2:
            return
        before = written


def _fix_moment(engine: Engine, coordinator: Coordinator, request: CommitRequest) -> FixedCommit:
    coordinator.require_same(
        {"step": request.step, "keep": request.keep, "settings": all_shared_settings(engine)}
    )
    request = request._replace(extra=coordinator.shared_extra(request.extra))
    for table in engine.tables.values() if request.explicit else ():
        expiry.demote_idle(table.residency, request.time)
    return engine.fix_commit(request)


def _make_durable(
    session: Session, engine: Engine, coordinator: Coordinator, moment: FixedCommit
) -> None:
    with storage_errors("commit"):
        head, made = engine.prepare(moment, coordinator.new_id())
        coordinator.decide()
        engine.publish(head, made, session.locks.whole)


def release(engine: Engine, coordinator: Coordinator, name: str) -> None:
    coordinator.require_same({"name": name})
    with storage_errors(f"release {name!r}"):
        head = engine.prepare_release(name, coordinator.new_id())
        coordinator.decide()
        engine.publish(head)


def rollback(session: Session, coordinator: Coordinator, name: str | None) -> None:
    engine = session.engine(healthy=False)
    coordinator.require_same({"name": name})
    with storage_errors("roll back"):
        # This reads the head anew, since a commit that was cut short may have been published.
        chosen = coordinator.choose_commit(engine.folder, name)
        number = engine.folder.head.explicit if name is None else chosen
        if number is None:
            raise ValueError("there is nothing to roll back to: commit() was never called")
        target = engine.folder.read_commit(number)
        coordinator.decide()
        with interrupts.deferred:
            sweeps = session.tasks.running(upkeep.is_sweep)
            session.tasks.cancel(lambda _: True)
            if sweeps:  # this shows only if the engine stays as it is
                engine.health.fail("a rollback cancelled an evict, and then failed itself")
            engine.rollback(target)
    coordinator.conclude(engine.tables.values())


def close(session: Session, coordinator: Coordinator, *, committing: bool) -> None:
    def awaited(task: Task) -> bool:
        return committing or task.blocking

    unheard, tasks = None, session.tasks
    with interrupts.deferred, session.without_refreshes(), tasks.after(awaited, session.locked):
        try:
            saving = committing and not (session.read_only or session.scratch)
            if saving and session.lost_changes:
                session.stop_daemon_at_exit()
                raise ClosedError(
                    f"Python's exit has closed the store at {session.path} already, and the "
                    "changes since its last commit are lost. Register an exit handler that calls "
                    "close() only after opening the store"
                )
            if saving and not session.closed:
                with coordinator.call("close", session):
                    engine = session.engine()
                    unheard = upkeep.settle(session, coordinator)
                    if any(coordinator.gather(engine.has_unsaved_state)):
                        time = coordinator.gather(session.last_time)[0]
                        _write_ahead(session, engine)
                        moment = _fix_moment(engine, coordinator, CommitRequest(False, time))
                        _make_durable(session, engine, coordinator, moment)
            if unheard is None:
                unheard = [t for t in tasks.all if t.error and not t.future.collected]
            failure = overlap.unheard(session.newest.engine.tables.values(), tasks.report(unheard))
        finally:
            session.close()
    if failure and committing:
        raise failure
    if failure:  # an exception may be leaving a `with` block, and must not be replaced
        logging.getLogger("emberstore").error("%s", failure)
