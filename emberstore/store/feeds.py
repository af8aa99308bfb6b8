"""`Store.publish`, `pull` and `forget`: snapshots and restores whose files are in a feed.

A table remembers a feed in the base of one of its chains, so that memory commits and rolls back
with the rows. The feed is reached with no table's lock held, except to load a whole table.
"""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

from emberstore._base import interrupts
from emberstore._base.files import remove_tree, storage_errors
from emberstore._base.places import Place
from emberstore.errors import BackgroundError, StorageError
from emberstore.format import extra as extra_format
from emberstore.format import feed as feed_format
from emberstore.format.feed import FeedChain, FeedHead, FeedLink, Tip, folder_of
from emberstore.format.manifest import FeedMark, TableState
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.fetching import fetched
from emberstore.format.snapshot.history import History
from emberstore.format.snapshot.manifest import Base, Form, Manifest, SavedTable
from emberstore.format.streams import Meter
from emberstore.store import commits, snapshots, upkeep
from emberstore.store.coordinator import Coordinator, all_shared_settings
from emberstore.store.session import Session
from emberstore.store.tasks import Task
from emberstore.tiers.engine import Engine


class PublishRequest(NamedTuple):
    place: Place
    tables: Iterable[str] | None
    form: Form


class _Offer(NamedTuple):
    """What a feed lets the next link be. The leading shard finds out, and tells the others."""

    number: int
    base_id: str | None  # None if it has to be full
    earlier: list[str]  # the tables of its earlier links, but for those that were dropped
    dropped: list[str]


def begin_publishing(
    session: Session, coordinator: Coordinator, task: Task, request: PublishRequest
) -> upkeep.Work:
    """All shards write into the next link's folder, and the leader then names it in the head."""
    place, wanted, form = request
    if wanted is not None and not isinstance(wanted, str):
        wanted = list(wanted)

    def awaited(other: Task) -> bool:
        shared = wanted is None or any(name in other.tables for name in map(str, wanted))
        return shared and upkeep.is_sweep(other)

    with _alone_at(session, place.name):
        with session.outline() as engine:
            names = upkeep.chosen_tables(wanted, engine.tables)
        chosen = None if wanted is None else tuple(sorted(names))
        coordinator.require_same({"uri": place.name, "wait": task.blocking, **form._asdict()})
        coordinator.gather(None)
        tip = Tip.find(place) if coordinator.leads else None
        if tip:
            tip.clear_next(place)
        offer = _Offer(*coordinator.gather(tip and _offer(tip, form, chosen))[0])
        with upkeep.settled(session, coordinator, awaited, writing=False) as engine:
            engine.health.require_whole()
            names, track = upkeep.chosen_tables(wanted, engine.tables), not session.read_only
            coordinator.require_same({"tables": names, "settings": all_shared_settings(engine)})
            tables = [engine.tables[name].residency for name in names]
            chains = {t.state.name: t.chain_for(place.name) for t in tables}
            based = [t.state.name for t in tables if track and _follows(t.state, place, offer)]
            plan = snapshots.agreed_plan(coordinator, engine, chains, based)
            manifest = _manifest(session, coordinator, offer, plan, request)
            plan = plan._replace(mark=FeedMark(place.name, offer.number, manifest.time))
            extra = engine.extra if coordinator.leads else None
            with interrupts.deferred:
                task.path = place.name
                session.tasks.add(task, names)
                frozen = snapshots.freeze(session, task, tables, plan, manifest, track=track)
    meter = Meter(task.reporter(None, lambda: upkeep.activity(tables)), [])
    folder = folder_of(offer.number)

    def put(name: str, data: bytes | memoryview) -> None:
        place.write(f"{folder}/{name}", data)

    def work(peers: Coordinator) -> None:
        with storage_errors(f"publish to {place.name}"):
            streams = (table.stream(meter) for table in frozen)
            own = writer.write_tables(put, streams, form, peers.shard)
        task.check()
        by_rank = peers.gather([table.to_data() for table in own])
        if tip:
            saved = [snapshots.joined(parts) for parts in zip(*by_rank, strict=True)]
            if len(by_rank) > 1:
                _require_shared(place, folder, saved)
            size_bytes = writer.finish(put, manifest, saved, extra)
            task.check()
            head = tip.advance(place, manifest, size_bytes, chosen)
            try:
                tip.prune(place, head)
            except StorageError as error:  # the link is out, and a later one tries again
                logging.getLogger("emberstore").warning("old links stay for now: %s", error)
        peers.gather(None)

    return work


def _alone_at(session: Session, feed: str) -> contextlib.AbstractContextManager[None]:
    """A block in which no link of this feed is being written, and nobody else begins one."""
    return session.tasks.after(lambda task: task.path == feed, session.without_refreshes)


def _offer(tip: Tip, form: Form, chosen: tuple[str, ...] | None) -> _Offer:
    if not (tip.head and (newest := tip.newest)):
        return _Offer(tip.number, None, [], [])
    alike = (newest.form, tip.head.chosen) == (form, chosen)
    base_id = newest.id if alike and tip.takes_delta else None
    return _Offer(tip.number, base_id, [*newest.tables, *newest.left_out], [*newest.dropped])


def _follows(state: TableState, place: Place, offer: _Offer) -> bool:
    base = state.feed_base(place.name)
    return bool(base and base.snapshot_id == offer.base_id and base.tracks_changes)


def _manifest(
    session: Session,
    coordinator: Coordinator,
    offer: _Offer,
    plan: snapshots.Plan,
    request: PublishRequest,
) -> Manifest:
    """A full link also names the dropped tables, for a follower that has missed their end."""
    engine, base_id = session.engine(), offer.base_id
    absent = {*offer.earlier, *offer.dropped} - plan.chains.keys()
    dropped = absent if request.tables is None else absent.intersection(offer.dropped)
    return Manifest(
        engine.folder.head.store_id,
        coordinator.now(session),
        engine.step,
        coordinator.new_id(),
        coordinator.shard.world_size,
        Base(base_id, folder_of(offer.number - 1)) if base_id and plan.deltas else None,
        tuple(sorted(dropped)),
        tuple(sorted(absent - dropped)),
        form=request.form,
    )


def _require_shared(place: Place, folder: str, tables: list[SavedTable]) -> None:
    sizes = place.sizes(folder)
    for file in (file for table in tables for file in table.files):
        if sizes.get(f"{folder}/{file.name}") != file.size:
            raise StorageError(
                f"a feed must be the same place for all ranks, and rank 0 does not find the files "
                f"of rank {file.rank} in {place.name}"
            )


def pull(
    session: Session, coordinator: Coordinator, place: Place, check: Callable[[], None]
) -> bool:
    """`check` is called between slices of the work, and may raise to stop it."""
    with interrupts.whole_call():
        with coordinator.call("pull", session):
            if not _catch_up(session, coordinator, place, check):
                return False
        with coordinator.call("pull's commit", session), session.alone():
            failure = commits.commit(session, coordinator, None, None, None)
    if failure:
        raise failure
    return True


@contextlib.contextmanager
def counting(session: Session, feed: str) -> Iterator[None]:
    """The block of one try to pull, whose outcome becomes the store's status."""
    try:
        yield
    except CancelledError:
        raise
    except BackgroundError:  # it is raised after the commit
        session.following.note_success()
        raise
    except Exception as error:
        session.following.note_failure(error, committed_mark(session, feed), session.now())
        raise
    session.following.note_success()


def _catch_up(
    session: Session, coordinator: Coordinator, place: Place, check: Callable[[], None]
) -> bool:
    """Bring the tables to the newest link. Returns whether the last commit lacks that state."""
    with _alone_at(session, place.name):
        session.engine(writing=True)
        coordinator.require_same({"uri": place.name})
        found = feed_format.read_head(place).to_data() if coordinator.leads else None
        head = session.following.head = FeedHead.from_data(coordinator.gather(found)[0])
        link = session.following.link(place, head)
        with session.outline() as engine:
            live = [table.state for table in engine.tables.values()]
            origin = engine.origin
            is_there = _holds(live, link.manifest, place) and _has_extra(engine, link)
            is_saved = origin.number == engine.folder.head.latest and engine.new_extra is None
            is_saved = is_saved and _holds(origin.tables, link.manifest, place)
        there, saved = map(all, zip(*coordinator.gather([is_there, is_saved]), strict=True))
        if not there:
            with storage_errors(f"pull {place.name}"), _spool(engine) as spool:
                _take(session, coordinator, _Fetcher(place, link, spool, check), check)
        return not (there and saved)


def _holds(states: Iterable[TableState], link: Manifest, place: Place) -> bool:
    """Whether the link's tables are as it has them, and those that it drops are gone."""
    fed = {state.name: state for state in states if state.feed_base(place.name)}
    return fed.keys().isdisjoint(link.dropped) and all(
        name in fed and _held(fed[name], place) == link.id for name in link.tables
    )


def _has_extra(engine: Engine, link: FeedLink) -> bool:
    """Tables remember their link. Where it has none, all that it holds has to be compared."""
    nothing = extra_format.pack(None)
    return bool(link.manifest.tables) or (
        (engine.step, engine.extra or nothing) == (link.manifest.step, link.extra() or nothing)
    )


def _held(state: TableState, place: Place) -> str | None:
    """The snapshot of which a table is a replica. It may have come from a copy of the feed."""
    chains = sorted(state.bases, key=lambda n: state.bases[n] is not state.feed_base(place.name))
    return next(filter(None, map(state.held_snapshot, chains)), None)


class _Fetcher:
    """Fetches what each table lacks, and fetches again only if the table has changed since."""

    def __init__(
        self, place: Place, link: FeedLink, spool: Path, check: Callable[[], None]
    ) -> None:
        self.place, self.link, self._spool, self._check = place, link, spool, check
        self._chain = FeedChain(place, link)
        self._fetched: dict[tuple[str, str | None], History] = {}

    def held(self, session: Session) -> dict[str, str | None]:
        engine, swept = session.engine(), upkeep.swept_tables(session)
        held: dict[str, str | None] = dict.fromkeys(self.link.manifest.tables)
        for name in held.keys() & engine.tables.keys() - swept:
            state, info = engine.tables[name].state, self.link.manifest.tables[name].info
            if state.settings.layout == info.settings.layout:
                held[name] = _held(state, self.place)
        return held

    def histories(self, held: dict[str, str | None], coordinator: Coordinator) -> list[History]:
        for key in held.items():
            if key not in self._fetched:
                history = self._chain.history(*key, coordinator.shard)
                self._fetched[key] = fetched(history, self._spool, self._check)
        return [self._fetched[key] for key in held.items()]


def _take(
    session: Session, coordinator: Coordinator, fetcher: _Fetcher, check: Callable[[], None]
) -> None:
    link, feed = fetcher.link, fetcher.place.name
    with session.outline():
        held = fetcher.held(session)
    fetcher.histories(held, coordinator)
    extra = link.extra() or extra_format.pack(None)
    coordinator.gather(None)  # no shard waits for another's download with its tables locked
    with upkeep.settled(session, coordinator, upkeep.is_blocking) as engine:
        # A table of such a name that came from elsewhere is not this feed's to drop.
        dropped = [name for name in link.manifest.dropped if name in engine.tables]
        incoming = snapshots.Incoming(
            link.manifest,
            fetcher.histories(fetcher.held(session), coordinator),
            [name for name in dropped if engine.tables[name].state.feed_base(feed)],
            extra,
            FeedMark(feed, link.number, link.manifest.time),
        )
        snapshots.install(session, coordinator, incoming, lambda *_: check())


@contextlib.contextmanager
def _spool(engine: Engine) -> Iterator[Path]:
    """After a kill, this goes with the rest of the working folder."""
    folder = Path(tempfile.mkdtemp(prefix="pull-", dir=engine.work_folder))
    try:
        yield folder
    finally:
        remove_tree(folder, ignore_errors=True)


def committed_mark(session: Session, feed: str) -> FeedMark | None:
    """The link at which the last commit stands. A table that the feed has left out may be older."""
    bases = (state.feed_base(feed) for state in session.newest.engine.origin.tables)
    marks = (base.mark for base in bases if base and base.mark)
    return max(marks, key=lambda mark: mark.link, default=None)


def known(session: Session) -> tuple[str, ...]:
    # A link that was written in the background enters the tables' states only at a later call.
    unsettled = [
        str(task.path)
        for task in session.tasks.all
        if task.kind == "publish" and task.succeeded and task.on_settling
    ]
    with session.outline(healthy=False) as engine:
        bases = [base for table in engine.tables.values() for base in table.state.bases.values()]
    return tuple(sorted({*unsettled, *(base.mark.feed for base in bases if base.mark)}))


def forget(session: Session, coordinator: Coordinator, feed: str) -> None:
    with upkeep.settled(session, coordinator, lambda task: task.path == feed) as engine:
        coordinator.require_same({"uri": feed})
        if feed not in (feeds := known(session)):
            raise ValueError(f"the store remembers no feed {feed}; it has {list(feeds)}")
        coordinator.decide()
        with storage_errors(f"forget {feed}"), engine.health.changing:
            for table in engine.tables.values():
                if table.state.feed_base(feed):
                    table.residency.stop_tracking([table.residency.chain_for(feed)])
