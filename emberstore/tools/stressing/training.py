"""The calls that load the store, with a clock on them and on nothing else."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from emberstore._base.record import Ints
from emberstore.format.streams import Progress
from emberstore.store.prefetched import prefetched
from emberstore.store.store import Store, Table
from emberstore.tools.stressing.derived import Derived, fingerprints
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.report import Speed
from emberstore.tools.stressing.traffic import Traffic

_STRETCHES = 100


class StepClock:
    """The store's time is the number of the step, so that `last_seen` can be checked too."""

    step = 0

    def __call__(self) -> float:
        return self.step


class TimedCommit(NamedTuple):
    step: int
    secs: float
    rows_written: int


class _Batch(NamedTuple):
    step: int
    rows: Ints
    ids: Ints


class _Reads(NamedTuple):
    hits: int
    misses: int
    disk_reads: int


class Trainer:
    def __init__(self, store: Store, table: Table, clock: StepClock, options: StressOptions):
        self._store, self._table, self._clock, self._options = store, table, clock, options
        self._traffic = Traffic(options)
        self._derived = Derived(options.rows, options.dim, options.seed)
        self._drawing_secs = 0.0
        self._reads: dict[int, _Reads] = {}  # totals, after the steps that end a stretch
        self.build_secs = 0.0
        self.step_secs = np.zeros(options.steps)
        self.lookup_prints = np.zeros(options.steps, np.uint64)
        self.commits: list[TimedCommit] = []
        self.timeline: list[Speed] = []

    def build(self, progress: Progress) -> None:
        done = 0
        for rows in self._traffic.build_batches():
            ids, vectors = self._derived.ids(rows), self._derived.first_vectors(rows)
            start = time.perf_counter()
            self._table.assign(ids, vectors)
            self.build_secs += time.perf_counter() - start
            done += len(rows)
            progress(done, self._options.rows)
        self._commit(0)
        self.build_secs += self.commits[0].secs

    def train(self, progress: Progress, on_stretch: Callable[[Speed], object]) -> None:
        options, table = self._options, self._table
        batches = self._batches()
        if options.prefetch:
            batches = prefetched(batches, lambda batch: (table, batch.ids), options.prefetch)
        stretch, stretch_start = -(-options.steps // _STRETCHES), 0
        self._note_reads(0)
        for step in range(1, options.steps + 1):
            self._step(batches)
            if step == options.warmup:
                self._note_reads(step)
            if step % stretch == 0 or step == options.steps:
                self._note_reads(step)
                self.timeline.append(self.speed(stretch_start, step))
                on_stretch(self.timeline[-1])
                stretch_start = step
            if step % options._steps_per_commit == 0 or step == options.steps:
                self._commit(step)
            progress(step, options.steps)

    def speed(self, after_step: int, last_step: int) -> Speed:
        secs = self.step_secs[after_step:last_step]
        reads = _Reads(*np.subtract(self._reads[last_step], self._reads[after_step]).tolist())
        p50, p99 = np.percentile(secs, [50, 99]).tolist()
        return Speed(
            last_step=last_step,
            ids_per_sec=self._options.batch / float(secs.mean()),
            p50_step_secs=p50,
            p99_step_secs=p99,
            max_step_secs=float(secs.max()),
            hit_rate=reads.hits / (reads.hits + reads.misses),
            disk_read_rate=reads.disk_reads / (reads.hits + reads.misses),
        )

    def _batches(self) -> Iterator[_Batch]:
        for step in range(1, self._options.steps + 1):
            start = time.perf_counter()
            rows = self._traffic.batch(step)
            batch = _Batch(step, rows, self._derived.ids(rows))
            self._drawing_secs += time.perf_counter() - start
            yield batch

    def _step(self, batches: Iterator[_Batch]) -> None:
        self._drawing_secs, start = 0.0, time.perf_counter()
        step, rows, ids = next(batches)  # which announces later batches
        self._clock.step = step
        vectors = self._table.lookup(ids)
        secs = time.perf_counter() - start - self._drawing_secs

        self.lookup_prints[step - 1] = fingerprints(rows, vectors).sum()
        grads = self._derived.grads(rows, np.full_like(rows, step))

        start = time.perf_counter()
        self._table.update(ids, grads)
        self.step_secs[step - 1] = secs + time.perf_counter() - start

    def _commit(self, step: int) -> None:
        written, start = self._table.stats().disk_writes, time.perf_counter()
        self._store.commit(step)
        secs = time.perf_counter() - start
        self.commits.append(TimedCommit(step, secs, self._table.stats().disk_writes - written))

    def _note_reads(self, step: int) -> None:
        stats = self._table.stats()
        self._reads[step] = _Reads(stats.hits, stats.misses, stats.disk_reads)
