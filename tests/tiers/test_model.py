"""Random calls on a real store and on plain dicts, which must agree to the bit."""

import copy
import itertools
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import emberstore as es
from tests.model import ModelTable
from tests.support import EDGE_IDS, Background, Clock, Gates, arrow_files, contents, in_small_slices

WORDS = {int(es.hash_ids(word)): word for word in ("", "a", "8 bytes!", "é" * 9, "b", "c", "d")}
POOL = [*EDGE_IDS, *range(1, 7), *WORDS]
names = st.sampled_from(["a", "A"])
# Large batches overflow the cache. Small ones of the first few ids find padding and cached rows.
batches = st.lists(st.sampled_from(POOL), min_size=6, max_size=24) | st.lists(
    st.sampled_from(POOL[:4]), max_size=4
)
modes = st.sampled_from(["sum", "mean", "sqrtn", "matmul"])
seeds = st.integers(0, 99)
capacities = st.sampled_from([1, 2, 3, 5, 9, 64, None])
# What a budget leaves to the caches: nothing, a few rows, or about one table's. None is no budget.
pools = st.sampled_from([None, None, 1, 400, 2500])
optimizers = st.sampled_from([es.optim.Adam(0.1), es.optim.Adagrad(0.5), es.optim.SGD(0.25)])
rules = {
    "admission": st.sampled_from(
        [None, es.admit.MinCount(2), es.admit.MinCount(4), es.admit.Probability(0.4)]
    ),
    "max_cold_secs": st.sampled_from([10, 0, 100, None]),
    "demote_after_secs": st.sampled_from([None, 0, 10]),
}
shapes = st.sampled_from(
    [
        (3, "float32", "float32"),
        (1, "float32", "float32"),
        (9, "float64", "float64"),
        (9, "float16", "float32"),
        (3, "bfloat16", "bfloat16"),
    ]
)
declarations = st.fixed_dictionaries(
    {"optimizer": optimizers, "padding_id": st.sampled_from([None, 0]), **rules}
)


def prune_and_flip(vector, count, rare):
    if count == rare:
        return es.DELETE
    if vector[0] > 0:
        vector[0] *= -1
    return None


class StoreAgainstDicts(RuleBasedStateMachine):
    def __init__(self, background, gates):
        super().__init__()
        self.background, self.gates = background, gates
        self.sweeps = []  # each one's future, and the number of rows that it must delete
        self.compactions = []
        self.writing = None  # a snapshot in the background
        self.folder = Path(tempfile.mkdtemp())
        self.clock = Clock()
        self.models, self.step = {}, None
        self.durable = ({}, None)  # what a reopen finds
        self.numbers = itertools.count()
        self.snapshots = []  # each one's folder, models, step and dropped tables
        self.commits = {}  # what a rollback finds: None is the last explicit commit

    def teardown(self):
        try:
            for name in self.models:
                self.scan(name)
            self.snapshot(delta=True, track=False)
            self.slim_snapshot(delta=True)
        finally:
            self.store.close(commit=False)
            self.background.settle()
            shutil.rmtree(self.folder)

    def open(self, pool, **options):
        if pool:
            options |= {"memory": 2**20 + pool, "disk_buffer": 2**20}
        self.store = es.Store(self.folder / "store", clock=self.clock, **options)
        self.pool = pool

    def declare(self, name, capacity, **settings):
        """Under a budget a table shares it, unless it has a capacity that fits."""
        if self.pool and capacity not in (1, 3):
            return self.store.table(name, **settings)
        try:
            return self.store.table(name, capacity=capacity, **settings)
        except ValueError as error:
            if not (self.pool and "raise memory" in str(error)):
                raise
        return self.store.table(name, **settings)

    def pair(self, name):
        """The table of that name, or else the other one."""
        name = name if name in self.models else next(iter(self.models))
        return self.store[name], self.models[name]

    def floats(self, seed, ids, model):
        return np.random.default_rng(seed).standard_normal((len(ids), model.dim))

    def state(self):
        return copy.deepcopy((self.models, self.step))

    @initialize(shape=shapes, capacity=capacities, declared=declarations, ids=batches, pool=pools)
    def begin(self, shape, capacity, declared, ids, pool):
        self.open(pool)
        self.create("a", shape, capacity, declared)
        self.ids_of("a", [*WORDS][::2], train=False)
        self.train("a", POOL + ids, 0)
        self.snapshot(delta=False, track=True)
        self.commit(0, None)

    @rule(name=names, shape=shapes, capacity=capacities, declared=declarations)
    def create(self, name, shape, capacity, declared):
        if name in self.models:
            self.store.drop(name)
        declared = declared | dict(zip(("dim", "dtype", "state_dtype"), shape, strict=True))
        self.declare(name, capacity, initializer=es.init.Uniform(-1, 1), **declared)
        self.models[name] = ModelTable(name, **copy.deepcopy(declared))

    @precondition(lambda self: len(self.models) > 1)
    @rule(name=names)
    def drop(self, name):
        self.store.drop(name)
        del self.models[name]

    @rule(name=names, capacity=capacities, changes=st.fixed_dictionaries({}, optional=rules))
    def reconfigure(self, name, capacity, changes):
        table, model = self.pair(name)
        self.declare(table.name, capacity, **changes)
        model.settings |= changes

    @rule(name=names, optimizer=optimizers)
    def reset_optimizer(self, name, optimizer):
        table, model = self.pair(name)
        try:
            self.store.table(table.name, optimizer=optimizer, reset_optimizer=True)
        except ValueError as error:  # its capacity no longer fits the budget in wider rows
            if not (self.pool and "raise memory" in str(error)):
                raise
            return
        model.reset_optimizer(copy.copy(optimizer))

    @rule(name=names, ids=batches, train=st.booleans())
    def lookup(self, name, ids, train):
        table, model = self.pair(name)
        expected = model.lookup(ids, self.clock.now if train else None)
        vectors, found = table.lookup(ids, train=train, return_found=True)
        np.testing.assert_array_equal(vectors, expected, strict=True)
        assert found.tolist() == [i in model.rows for i in ids]

    @rule(name=names, ids=st.lists(st.sampled_from([*WORDS]), max_size=9), train=st.booleans())
    def ids_of(self, name, ids, train):
        table, model = self.pair(name)
        assert table.ids_of([WORDS[i] for i in ids]).tolist() == ids
        for i in ids:
            model.learn(i, WORDS[i], self.clock.now)
        self.lookup(name, ids[::2], train)

    @rule(name=names, ids=batches)
    def words(self, name, ids):
        table, model = self.pair(name)
        assert table.words(ids) == model.words_of(ids)

    @rule(name=names, fallback=st.sampled_from([None, -1, 3, 3]))
    def set_fallback(self, name, fallback):
        table, model = self.pair(name)
        self.store.table(table.name, fallback_id=fallback)
        model.set_fallback(fallback, self.clock.now)

    @rule(name=names, ids=batches, seed=seeds)
    def train_negatives(self, name, ids, seed):
        table, model = self.pair(name)
        self.lookup(name, ids, train=False)
        table.update(ids, self.floats(seed, ids, model), observe=False)
        model.update(ids, self.floats(seed, ids, model), self.clock.now, observe=False)

    @rule(name=names, ids=batches, seed=seeds, lr=st.sampled_from([None, 0.125]))
    def update(self, name, ids, seed, lr=None):
        table, model = self.pair(name)
        if lr:
            table.optimizer.lr = model.settings["optimizer"].lr = lr
        table.update(ids, self.floats(seed, ids, model))
        model.update(ids, self.floats(seed, ids, model), self.clock.now)

    @rule(name=names, ids=batches, seed=seeds)
    def train(self, name, ids, seed):
        self.lookup(name, ids, train=True)
        self.update(name, ids, seed)

    @rule(
        name=names, bags=st.lists(batches, max_size=3), seed=seeds, train=st.booleans(), mode=modes
    )
    def train_on_bags(self, name, bags, seed, train, mode):
        (table, model), rng = self.pair(name), np.random.default_rng(seed)
        weighted = seed % 2 or mode == "matmul"
        weights = [
            rng.integers(-2, 6, len(bag)) / 4 if weighted else [1] * len(bag) for bag in bags
        ]
        ids, offsets = [i for bag in bags for i in bag], np.cumsum([0, *map(len, bags)])
        flat, grads = (
            np.concatenate([[], *weights]) if weighted else None,
            self.floats(seed, bags, model),
        )
        if mode == "matmul":
            mode, pooled = "sum", table.matmul((offsets, ids, flat), train=train)
            table.update_matmul((offsets, ids, flat), grads)
        else:
            pooled = table.pool(ids, offsets, mode=mode, weights=flat, train=train)
            table.update_pooled(ids, offsets, grads, mode=mode, weights=flat)
        expected = model.pool(bags, weights, mode, self.clock.now if train else None)
        np.testing.assert_array_equal(pooled, expected, strict=True)
        model.update_pooled(bags, weights, mode, grads, self.clock.now)

    @rule(name=names, ids=batches, stages=st.integers(0, 3))
    def prefetch(self, name, ids, stages):
        self.pair(name)[0].prefetch(ids)
        for stage in (self.background.turn, self.background.read, self.background.turn)[:stages]:
            stage()

    @rule(
        name=names,
        coming=st.lists(batches, min_size=3, max_size=8),
        repeats=st.sampled_from([1, 12]),
        used=st.slices(5),
        stages=st.integers(0, 3),
    )
    def train_with_lookahead(self, name, coming, repeats, used, stages):
        """Some announced batches come, in order or not, and the rest are left to later rules."""
        for ids in coming * repeats:
            self.pair(name)[0].prefetch(ids)
        for ids in coming[used]:
            self.prefetch(name, [], stages)
            self.train(name, ids, 0)

    @rule(reads=st.integers(0, 3), turn=st.booleans())
    def work_in_the_background(self, reads, turn):
        self.background.read(reads)
        if turn:
            self.background.turn()

    @rule(name=names, rare=st.integers(0, 3))
    def transform(self, name, rare):
        table, model = self.pair(name)
        deleted = model.delete([i for i, row in model.rows.items() if row["count"] == rare])
        changed = [r for r in model.rows.values() if r["vector"][0] > 0 and r["count"] != rare]
        for row in changed:
            row["vector"][0] *= -1
        assert table.transform(prune_and_flip, params={"rare": rare}) == (len(changed), deleted)

    @rule(name=names, ids=batches.filter(len), seed=seeds)
    def refused_update(self, name, ids, seed):
        table, model = self.pair(name)
        grads = self.floats(seed, ids, model)
        grads[seed % len(ids), -1] = np.nan
        with pytest.raises(ValueError, match="finite"):
            table.update(ids, grads)

    @rule(name=names, ids=batches, seed=seeds)
    def assign(self, name, ids, seed):
        table, model = self.pair(name)
        table.assign(ids, self.floats(seed, ids, model))
        model.assign(ids, self.floats(seed, ids, model), self.clock.now)

    @rule(name=names, ids=st.lists(st.sampled_from(POOL), max_size=6))
    def delete(self, name, ids):
        table, model = self.pair(name)
        assert table.delete(ids) == model.delete(ids)

    @rule(secs=st.sampled_from([0.5, 1, 10, 11, 101, -20]))
    def move_clock(self, secs):
        self.clock.now += secs

    @rule(name=names, secs=st.sampled_from([0, 5, 11]))
    def evict(self, name, secs):
        self.move_clock(secs)
        table, model = self.pair(name)
        assert table.evict() == model.evict(self.clock.now)

    @rule(name=names, secs=st.sampled_from([0, 5, 11]), ids=batches, slices=st.integers(0, 6))
    def evict_in_the_background(self, name, secs, ids, slices):
        self.move_clock(secs)
        table, model = self.pair(name)
        self.sweeps.append((table.evict(wait=False), model.evict(self.clock.now)))
        self.advance(slices)
        self.ids_of(name, [i for i in ids[::2] if i in WORDS], train=False)
        self.train(name, ids, 0)

    @rule()
    def compact_in_the_background(self):
        self.compactions.append(self.store.compact(wait=False))

    @rule(slices=st.integers(1, 8))
    def advance(self, slices):
        futures = [future for future, _ in self.sweeps] + self.compactions
        for future in futures + ([self.writing.future] if self.writing else []):
            self.gates.advance(future, slices)

    @rule(name=names)
    def scan(self, name):
        table, model = self.pair(name)
        assert contents(table) == model.contents()

    @rule(step=st.none() | seeds, keep=st.sampled_from([None, "best"]))
    def commit(self, step, keep):
        self.store.commit(step, keep=keep)
        self.step = self.step if step is None else step
        self.durable = self.commits[None] = self.commits[keep] = self.state()
        assert not self.store.changed_since_commit

    @rule(name=st.sampled_from([None, "best"]))
    def rollback(self, name):
        name = name if name in self.commits else None
        self.store.rollback(name)
        self.models, self.step = copy.deepcopy(self.commits[name])
        assert self.store.changed_since_commit == (self.commits[name] is not self.commits[None])

    @rule(commit=st.booleans(), threads=st.sampled_from([1, 3]), pool=pools)
    def reopen(self, commit, threads, pool):
        changed = self.store.changed_since_commit
        self.store.close(commit=commit)
        self.collect()
        self.durable = self.state() if commit else self.durable
        self.open(pool, threads=threads)
        self.models, self.step = copy.deepcopy(self.durable)
        assert not commit or self.store.changed_since_commit == changed

    @rule(delta=st.booleans(), track=st.sampled_from([True, True, False]))
    def snapshot(self, delta, track):
        folder, base, dropped = self.plan_snapshot(delta)
        self.store.snapshot(folder, base=base, track=track)
        if track and self.writing:
            self.writing.tracked = []
        tracked = self.models.values() if track else ()
        self.note_snapshot(folder, copy.deepcopy(self.models), self.step, dropped, tracked)

    @rule(delta=st.sampled_from([True, True, False]))
    def slim_snapshot(self, delta):
        """Its chain goes on beside that of the other snapshots, whatever they do."""
        bases = {model.slim_snapshot for model in self.models.values()}
        base = bases.pop() if delta and len(bases) == 1 else None
        folder = self.folder / f"slim{next(self.numbers)}"
        self.store.snapshot(folder, base=base, with_state=False)
        with es.Store() as other:
            other.restore(folder)
            assert other.tables.keys() == self.models.keys()
            for name, model in self.models.items():
                model.slim_snapshot = folder
                found = {i: row["vector"] for i, row in contents(other[name]).items()}
                assert found == {i: row["vector"] for i, row in model.contents().items()}
                assert other[name].words(POOL) == model.words_of(POOL)

    @precondition(lambda self: not self.writing)
    @rule(
        delta=st.booleans(),
        track=st.sampled_from([True, True, False]),
        fails=st.sampled_from([False, False, True]),
        name=names,
        ids=batches,
        slices=st.integers(0, 3),
    )
    def snapshot_in_the_background(self, delta, track, fails, name, ids, slices):
        folder, base, dropped = self.plan_snapshot(delta)
        self.store.snapshot(folder.with_suffix(".twin"), base=base, track=False)
        progress = (lambda done, total: 1 / (total - done)) if fails else None
        self.writing = SimpleNamespace(
            future=self.store.snapshot(
                folder, base=base, track=track, progress=progress, wait=False
            ),
            moment=(folder, copy.deepcopy(self.models), self.step, dropped),
            tracked=list(self.models.values()) if track else [],
            fails=fails,
        )
        self.writing.future.add_done_callback(lambda f: f.cancelled() or f.exception())
        self.advance(slices)
        self.train(name, ids, 0)

    def plan_snapshot(self, delta):
        if delta and self.writing:
            self.gates.finish(self.writing.future)
            self.collect()
        bases = {model.snapshot for model in self.models.values()}
        base = next(iter(bases)) if delta and len(bases) == 1 else None
        folder = self.folder / f"snapshot{next(self.numbers)}"
        if base is None:
            return folder, None, set()
        base_folder, saved, _, dropped = self.snapshots[base]
        return folder, base_folder, {*saved, *dropped} - self.models.keys()

    def collect(self):
        """Check the outcomes of the background work that has ended."""
        for future, expected in [*self.sweeps, *((future, None) for future in self.compactions)]:
            assert not future.done() or future.cancelled() or future.result() == expected
        if (writing := self.writing) and writing.future.done():
            self.writing, folder = None, writing.moment[0]
            if writing.future.cancelled() or writing.future.exception():
                assert writing.fails or writing.future.cancelled()
                assert not folder.exists()
            else:
                assert arrow_files(folder) == arrow_files(folder.with_suffix(".twin"))
                self.note_snapshot(*writing.moment, writing.tracked)

    def note_snapshot(self, folder, saved, step, dropped, tracked):
        for model in (*saved.values(), *tracked):
            model.snapshot = len(self.snapshots)
        self.snapshots.append((folder, saved, step, dropped))
        with es.Store() as other:
            other.restore(folder)
            assert other.tables.keys() == saved.keys()
            for name, model in saved.items():
                assert contents(other[name]) == model.contents()
                assert other[name].words(POOL) == model.words_of(POOL)
                assert other[name].stats().waiting == len(model.records) - len(model.rows)

    @rule(back=st.integers(0, 3))
    def restore(self, back):
        folder, saved, self.step, dropped = self.snapshots[max(0, len(self.snapshots) - 1 - back)]
        self.store.restore(folder)
        self.models = {name: model for name, model in self.models.items() if name not in dropped}
        self.models |= copy.deepcopy(saved)
        for name in saved:
            self.models[name].slim_snapshot = None

    @invariant()
    def agrees(self):
        """Through calls that move no row, so that checking does not hide a fault."""
        with self.store._session.whole() as engine:
            engine.check()
            swept = {name for name, table in engine.tables.items() if table.residency.sweep}
        self.collect()
        assert (self.store.tables.keys(), self.store.step) == (self.models.keys(), self.step)
        for name, model in self.models.items():
            if name in swept:  # counting would end the sweep, and reading would do its work
                continue
            table, stats = self.store[name], self.store[name].stats()
            assert {row.pop("id"): row for row in table.rows(POOL).to_pylist()} == model.contents()
            assert table.contains(POOL).tolist() == [i in model.rows for i in POOL]
            assert table.words(POOL) == model.words_of(POOL)
            assert (len(table), table.updates) == (len(model.rows), model.updates)
            assert stats.waiting == len(model.records) - len(model.rows)
            capacity = stats.capacity_rows or len(POOL)
            assert stats.cached_rows <= capacity
            if self.pool:
                assert stats.share_bytes <= self.pool
            else:
                assert stats.cached_counters <= capacity
                assert table.capacity in (stats.capacity_rows, "1GiB")  # made under a budget


@pytest.mark.parametrize("examples", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_the_store_is_a_dict(monkeypatch, caplog, examples):
    background, gates = Background(monkeypatch), Gates(monkeypatch)
    monkeypatch.setattr("emberstore.tiers.prefetch._PERIOD_CALLS", 2)
    monkeypatch.setattr("emberstore.tiers.budget._MIN_USES_PER_QUOTA", 4)
    monkeypatch.setattr("emberstore.tiers.budget._MIN_QUIET_USES_PER_QUOTA", 16)
    monkeypatch.setattr("emberstore.tiers.residency._SHED_BYTES", 200)
    monkeypatch.setattr("emberstore.tiers.announcements._MAX_IDS", 16)
    in_small_slices(monkeypatch)
    monkeypatch.setattr("emberstore.tiers.residency._MIN_NOTES", 40)  # some deltas scan, some not
    run_state_machine_as_test(
        lambda: StoreAgainstDicts(background, gates),
        settings=settings(max_examples=examples, stateful_step_count=50, phases=[Phase.generate]),
    )
    assert "prefetching" not in caplog.text
