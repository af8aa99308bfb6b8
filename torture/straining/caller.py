"""One thread's calls on a shared store, each with a check of what it returns."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

import emberstore as es
from emberstore._base.record import Ints
from emberstore.cache.batch import Batch
from emberstore.store.multi_table import DistinctRows
from emberstore.tiers.table import Grouped
from torture.straining.owned_rows import OwnedRows
from torture.straining.shared_store import (
    DIM,
    PAIR,
    STEPPED,
    SharedStore,
    rises,
    steps_in,
    steps_in_rows,
)
from torture.trials import require


def _keep_all(vector):
    pass


class Caller:
    def __init__(self, shared: SharedStore, number: int, rng: np.random.Generator) -> None:
        self.outcomes = Counter[str]()
        self.updates = Counter[str]()  # those that were accepted, by table
        self.owned = OwnedRows(shared, number, rng)
        self._shared, self._store, self._rng, self._number = shared, shared.store, rng, number
        self._tables = {name: shared.store[name] for name in STEPPED}
        self._on_writer: dict[Callable[[], str | None], float] = {
            self.owned.call: 30,
            self.read: 12,
            self.update: 8,
            self.update_pair: 5,
            self.prefetched: 3,
            self.scan: 3,
            self.describe: 3,
            self.evict: 2,
            self.passing_table: 4,
            self.drop: 1,
            self.table: 1,
            self.transform: 0.5,
            self.commit: 2,
            self.keep_and_release: 0.5,
            self.snapshot: 0.7,
            self.publish: 0.5,
            self.compact: 0.5,
            self.rewind: 3,
        }
        self._on_reader: dict[Callable[[es.Store], None], float] = {
            self.read: 8,
            self.prefetched: 2,
            self.scan: 2,
            self.refresh: 3,
            self.pinned: 2,
            self.replace_reader: 0.3,
        }

    def call(self) -> None:
        weights = np.array([*self._on_writer.values(), *self._on_reader.values()])
        chosen = self._rng.choice(len(weights), p=weights / weights.sum())
        call = [*self._on_writer, *self._on_reader][chosen]
        store = self._store if chosen < len(self._on_writer) else self._shared.reader
        try:
            name = (call(store) if store.read_only else call()) or call.__name__
        except es.ClosedError:
            if store not in self._shared.closing:
                raise
            name = "refused, as the store was closed"
        self.outcomes[f"{'reader' if store.read_only else 'writer'}: {name}"] += 1

    def read(self, store: es.Store | None = None) -> None:
        store, ids = store or self._store, self._some_ids()
        table, train = self._some_table(store), not store.read_only and self._chance(2)
        bags = np.arange(len(ids) + 1)
        mark, before = self._shared.mark(), table.updates
        match self._rng.integers(6):
            case 0:
                steps = steps_in(table.lookup(ids, train=train), rises(ids))
            case 1:
                steps = steps_in(table.pool(ids, bags, mode="mean", train=train), rises(ids))
            case 2:
                doubled = table.matmul((bags, ids, np.full(len(ids), 2)), train=train)
                steps = steps_in(doubled, 2 * rises(ids))
            case 3:
                steps = steps_in_rows(table.rows(ids))
            case 4:  # as a layer does for a device
                batch = Batch.of(ids)
                room = np.empty((len(batch.distinct), 4 * DIM), np.uint8)
                store.lookup(
                    {table.name: DistinctRows(Grouped(batch, room), "float32")}, train=train
                )
                steps = steps_in(room.view(np.float32), rises(batch.distinct))
            case _:
                asked = {"right": ids, "single": es.Bags(ids, bags), "left": ids}
                found = store.lookup(asked, train=train)
                require(np.array_equal(found["left"], found["right"]), "tables of two moments")
                steps = steps_in(found[table.name], rises(ids))
        in_order = before <= steps <= table.updates
        # A reader meets a rewind later, when it refreshes.
        excused = self._shared.rewound_since(0 if store.read_only else mark)
        require(in_order or excused, "a read gave rows of another time")

    def update(self) -> None:
        table, ids = self._tables["single"], self._rng.permutation(self._shared.ids)
        bags = np.arange(len(ids) + 1)
        if self._chance(2):
            table.lookup(ids)  # whose slots the update reuses, unless another call comes between
        match self._rng.integers(4):
            case 0:
                table.update(ids, -rises(ids))
            case 1:
                table.update_pooled(ids, bags, -rises(ids), mode="sum")
            case 2:
                updates = {"single": (ids, -rises(ids))}
                self._store._update_overlapped(["single"], lambda: updates, True)
            case _:
                table.update_matmul((bags, ids, np.full(len(ids), -1)), rises(ids))
        self.updates["single"] += 1

    def update_pair(self) -> None:
        ids, spoilt = self._shared.ids, self._chance(4)
        first, second = self._rng.permutation(PAIR).tolist()
        grads = -rises(ids)
        grads[-1] *= np.nan if spoilt else 1
        with _allowing(ValueError, "finite", spoilt):
            self._store.update({first: (ids, -rises(ids)), second: (ids, grads)})
            self.updates.update(PAIR)

    def prefetched(self, store: es.Store | None = None) -> None:
        table, batches = self._some_table(store), [self._some_ids() for _ in range(5)]
        for ids in es.prefetched(batches, lambda ids: {table: ids}, depth=2):
            steps_in(table.lookup(ids), rises(ids))
            if self._chance(4):
                break

    def scan(self, store: es.Store | None = None) -> None:
        """With other calls in the middle of it."""
        mark, table = self._shared.mark(), self._some_table(store)
        scan = table.scan()
        try:
            self.read(store)
            first = scan.read_next_batch()
            self.prefetched(store)
            if self._chance(2):
                self._shared.check_scan(pa.Table.from_batches([first, *scan]))
        except es.ClosedError:
            if table.read_only or not self._shared.rewound_since(mark):
                raise

    def describe(self) -> None:
        store, table = self._store, self._some_table()
        stats, rows = table.stats(), len(self._shared.ids)
        require(stats.rows == len(table) == rows, "a table has the wrong length")
        require(stats.cached_rows <= stats.capacity_rows, "a cache is over its capacity")
        require(self._shared.ids[0] in table and table.state_token, "a row is missing")
        require(table.name in store and store.step is not None, "a table or the step is missing")
        _ = store.extra, store.kept, store.changed_since_commit, table.dim

    def evict(self) -> None:
        require(self._store["owned"].evict() == 0, "rows expired that have no limit")

    def passing_table(self) -> None:
        """Any thread may make, drop or empty it at any time."""
        rules = {"initializer": es.init.Constant(7), "admission": es.admit.MinCount(2)}
        table = self._store.table("passing", DIM, capacity=20, max_cold_secs=3, **rules)
        ids = self._rng.integers(0, 500, 200)
        with _allowing(es.ClosedError, "dropped|rolled back"):
            table.prefetch(ids)
            require(np.isin(table.lookup(ids), (0, 7)).all(), "a new row is wrong")
            table.prefetch(ids + 1)
            scan = table.scan(["count"])
            table.evict()
            require(min(scan.read_all()["count"].to_pylist(), default=2) >= 2, "admitted early")

    def drop(self) -> None:
        with _allowing(KeyError, "no table"):
            self._store.drop("passing")

    def table(self) -> None:
        capacity = int(self._rng.integers(1, 2 * len(self._shared.ids)))
        self._store.table(self._some_table().name, capacity=capacity).optimizer = es.optim.SGD(1)

    def transform(self) -> None:
        require(self._some_table().transform(_keep_all) == (0, 0), "a transform changed rows")

    def commit(self) -> None:
        self._store.commit(self._number, extra={"by": self._number})

    def keep_and_release(self) -> None:
        name = f"by{self._number}"
        self._store.commit(keep=name)
        with es.Store(self._shared.path, read_only=True, at=name) as kept:
            self._shared.check_moment(kept)
        if self._shared.may_rewind and self._chance(2):
            with self._shared.rewinding():
                self._store.rollback(name)
        self._store.release(name)

    def snapshot(self) -> None:
        path = self._shared.folder / f"snapshot-{self._number}-{self.outcomes.total()}"
        base = self._shared.snapshots[-1] if self._shared.snapshots and self._chance(2) else None
        with _allowing(ValueError, "base must be the last"):
            self._store.snapshot(path, base=base)
            self._shared.snapshots.append(path)
            with es.Store() as copy:
                copy.restore(path)
                self._shared.check_moment(copy)

    def publish(self) -> None:
        """Each thread has a feed of its own."""
        feed = self._shared.folder / f"feed-{self._number}"
        self._store.publish(feed, tables=[*STEPPED, "owned"])
        with es.Store(self._shared.folder / f"follower-{self._number}") as follower:
            require(follower.pull(feed), "a new link was not pulled")
            self._shared.check_moment(follower)

    def compact(self) -> None:
        self._store.compact([self._some_table().name])

    def rewind(self) -> str:
        if not self._shared.may_rewind:
            return self.owned.call()
        with self._shared.rewinding():
            if (snapshots := self._shared.snapshots[-2:]) and self._chance(2):
                self._store.restore(self._rng.choice(snapshots))
                return "restore"
            self._store.rollback()
            return "rollback"

    def refresh(self, reader: es.Store) -> None:
        reader.refresh(warm=self._chance(2))

    def pinned(self, reader: es.Store) -> None:
        with reader.pinned():
            table = self._some_table(reader)
            before = table.updates, table.state_token
            reader.refresh()
            self._shared.check_moment(reader)
            require((table.updates, table.state_token) == before, "a pin let go of its commit")

    def replace_reader(self, reader: es.Store) -> None:
        self._shared.replace_reader()

    def _some_table(self, store: es.Store | None = None) -> es.Table:
        name = STEPPED[self._rng.integers(len(STEPPED))]
        return store[name] if store else self._tables[name]

    def _some_ids(self) -> Ints:
        return self._rng.choice(self._shared.ids, self._rng.integers(1, 2 * len(self._shared.ids)))

    def _chance(self, one_in: int) -> bool:
        return bool(self._rng.integers(one_in) == 0)


@contextlib.contextmanager
def _allowing(kind: type[Exception], pattern: str, allowed: bool = True) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if not (allowed and re.search(pattern, str(error))):
            raise
