"""A stress run from start to end: build, train, close, reopen, check.

`stress` finds a folder that is safe to write in. `_Run` opens the store, measures each phase and
makes the report. `_Trainer` makes the calls that load the store, and times those and nothing else.
"""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore import init
from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore._base.folders import Scratch
from emberstore._base.record import Ints
from emberstore.errors import StorageError
from emberstore.format.streams import Progress
from emberstore.store.prefetched import prefetched
from emberstore.store.store import Store, Table
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing import gauges
from emberstore.tools.stressing.checking import (
    EVENT,
    Expected,
    check_lookups,
    check_rows,
    check_upkeep,
)
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.reference import FIRST_VALUE, TABLE
from emberstore.tools.stressing.report import (
    CommitReport,
    Findings,
    Phase,
    Speed,
    StressReport,
    Upkeep,
    draw,
)
from emberstore.tools.stressing.workload import BatchSampler, SyntheticRows, checksums

_TIMELINE_INTERVALS = 100

_KEY_BYTES = 24  # with RocksDB's framing, index and filter
_COPIES = 3  # the table, a compaction's output, and the last commit's files
_SLACK_BYTES = 64 << 20


def _ignore(*_: object) -> None:
    pass


class _Callbacks(NamedTuple):
    progress: Progress = _ignore
    status: Callable[[str], object] = _ignore


def stress(
    path: str | os.PathLike[str] | None = None,
    *,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    status: Callable[[str], object] | None = None,
    **options: Any,
) -> StressReport:
    """Build a table, train it, reopen it and check every row. `ok` says whether all were right.

    `options` are the fields of `StressOptions`. `path` is a new or empty folder, in which the store
    stays; without one, a scratch folder is used. `status` is told in a few words what is going on,
    and `progress` starts afresh for each stage. `force` lets `plot` overwrite a file.
    """
    chosen = StressOptions(**options)
    kept = None if path is None else checks.path("path", path)
    plot_file = None if plot is None else PlotFile.checked(plot, force=force)
    callbacks = _Callbacks(progress or _ignore, status or _ignore)
    with _store_folder(kept, chosen) as folder, _without_clock_warnings():
        callbacks.status("Compiling")
        _compile_kernels(folder, chosen)
        run = _Run(folder, chosen, callbacks)
        report = dataclasses.replace(run.run_all(), path=None if kept is None else str(kept))
    if plot_file:
        draw(plot_file, report, run.monitor.samples)
    return report


@contextlib.contextmanager
def _without_clock_warnings() -> Iterator[None]:
    """An eviction here may well take most of the table, though the clock is right."""

    def wanted(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return not (message.startswith("evict deleted") and repr(TABLE) in message)

    logger = logging.getLogger("emberstore")
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


def _compile_kernels(folder: Path, options: StressOptions) -> None:
    """Train a tiny table of the same shape, so that no timed call waits for the compiler."""
    tiny = dataclasses.replace(options, rows=64, capacity=8, batch=16, steps=4, warmup=0)
    tiny = dataclasses.replace(tiny, expire_after=min(options.expire_after, 1), evict_every=2)
    with _scratch_folder(folder) as scratch:
        with contextlib.ExitStack() as stack:
            _Run(scratch, tiny, _Callbacks()).train(stack)
        # A capacity too small for one row is refused here, which leaves the folder empty.
        with Store(scratch, threads=options.threads) as store:
            store.table(TABLE, capacity=options.capacity)


def needed_bytes(options: StressOptions) -> int:
    """An estimate of a run's peak disk use. An updated row may be stored in two versions."""
    updates = options.steps * min(options.batch, options.rows)
    records = _COPIES * options.rows + min(options.rows, updates)
    if options.delta_every:  # The base, its deltas and the store that is restored from them.
        deltas = -(-options.steps // options.delta_every)
        records += 2 * options.rows + min(updates, deltas * options.rows)
    return records * (options._record_bytes + _KEY_BYTES) + updates * EVENT.itemsize + _SLACK_BYTES


@contextlib.contextmanager
def _store_folder(path: Path | None, options: StressOptions) -> Iterator[Path]:
    """`path`, which is kept, or else a scratch folder. Either must be empty, with room enough."""
    if path is None:
        # Free space is measured second, since making the folder removes what a killed run left.
        with _scratch_folder() as folder:
            _require_room(Path(tempfile.gettempdir()), needed_bytes(options))
            yield folder
        return
    if path.exists() and not (path.is_dir() and _is_empty(path)):
        raise ValueError(f"path must be a new or empty folder, and {path} is not; it is untouched")
    _require_room(next(p for p in (path, *path.parents) if p.exists()), needed_bytes(options))
    with storage_errors(f"make {path}"):
        path.mkdir(parents=True, exist_ok=True)
    yield path


@contextlib.contextmanager
def _scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    scratch = Scratch(parent)
    try:
        with storage_errors(f"make {scratch.folder}"):
            scratch.folder.mkdir()
        yield scratch.folder
    finally:
        scratch.remove()


def _is_empty(folder: Path) -> bool:
    return all(entry.name == "lost+found" for entry in folder.iterdir())


def _require_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StorageError(
            f"this run may need {needed / 2**30:,.2f} GiB of disk, and {folder} has "
            f"{free / 2**30:,.2f} GiB free; ask for fewer rows or steps, or choose another path"
        )


class _StepClock:
    """The store's time is the number of the step, so that `last_seen` can be checked too."""

    step = 0

    def __call__(self) -> float:
        return self.step


class _TimedCommit(NamedTuple):
    step: int
    secs: float
    rows_written: int


class _StepInput(NamedTuple):
    step: int
    rows: Ints
    ids: Ints


class _Counters(NamedTuple):
    hits: int
    misses: int
    disk_reads: int


class _Trainer:
    def __init__(self, table: Table, clock: _StepClock, options: StressOptions, snapshots: Path):
        self._store, self._table, self._clock, self._options = table.store, table, clock, options
        self._snapshots = snapshots
        self.last_snapshot: Path | None = None
        # Each call's step, seconds and what it returned, which in the background is a future.
        self._deltas: list[tuple[int, float, Future[None] | None]] = []
        self._evictions: list[tuple[int, float, Future[int] | int]] = []
        self.deltas: list[Upkeep] = []
        self.evictions: list[Upkeep] = []
        self._sampler = BatchSampler(options)
        self._synthetic = SyntheticRows(options.rows, options.dim, options.seed)
        self._sampling_secs = 0.0
        self._counters: dict[int, _Counters] = {}  # by the step after which they were read
        self.build_secs = 0.0
        self.step_secs = np.zeros(options.steps)
        self.lookup_checksums = np.zeros(options.steps, np.uint64)
        self.commits: list[_TimedCommit] = []
        self.timeline: list[Speed] = []

    def build(self, progress: Progress) -> None:
        done = 0
        for rows in self._sampler.build_batches():
            ids, vectors = self._synthetic.ids(rows), self._synthetic.initial_vectors(rows)
            start = time.perf_counter()
            self._table.assign(ids, vectors)
            self.build_secs += time.perf_counter() - start
            done += len(rows)
            progress(done, self._options.rows)
        if self._options.delta_every:
            self.last_snapshot = self._snapshots / "0"
            self._store.snapshot(self.last_snapshot)
        self._commit(0)
        self.build_secs += self.commits[0].secs

    def train(self, progress: Progress, on_interval: Callable[[Speed], object]) -> None:
        options, table = self._options, self._table
        batches = self._batches()
        if options.prefetch:
            batches = prefetched(batches, lambda batch: (table, batch.ids), options.prefetch)
        interval, interval_start = -(-options.steps // _TIMELINE_INTERVALS), 0
        self._save_counters(0)
        for step in range(1, options.steps + 1):
            self._step(batches)
            if step == options.warmup:
                self._save_counters(step)
            if step % interval == 0 or step == options.steps:
                self._save_counters(step)
                self.timeline.append(self.speed(interval_start, step))
                on_interval(self.timeline[-1])
                interval_start = step
            if options.expire_after and step % options.evict_every == 0:
                self._evict(step)
            if options.delta_every and (step % options.delta_every == 0 or step == options.steps):
                self._delta(step)
            if step % options._steps_per_commit == 0 or step == options.steps:
                self._commit(step)
            progress(step, options.steps)
        self._collect_upkeep()

    def speed(self, after_step: int, last_step: int) -> Speed:
        secs = self.step_secs[after_step:last_step]
        delta = _Counters(
            *np.subtract(self._counters[last_step], self._counters[after_step]).tolist()
        )
        p50, p99 = np.percentile(secs, [50, 99]).tolist()
        return Speed(
            last_step=last_step,
            ids_per_sec=self._options.batch / float(secs.mean()),
            p50_step_secs=p50,
            p99_step_secs=p99,
            max_step_secs=float(secs.max()),
            hit_rate=delta.hits / (delta.hits + delta.misses),
            disk_read_rate=delta.disk_reads / (delta.hits + delta.misses),
        )

    def _batches(self) -> Iterator[_StepInput]:
        for step in range(1, self._options.steps + 1):
            start = time.perf_counter()
            rows = self._sampler.batch(step)
            batch = _StepInput(step, rows, self._synthetic.ids(rows))
            self._sampling_secs += time.perf_counter() - start
            yield batch

    def _step(self, batches: Iterator[_StepInput]) -> None:
        self._sampling_secs, start = 0.0, time.perf_counter()
        step, rows, ids = next(batches)  # This is timed, since it prefetches later batches.
        self._clock.step = step
        vectors = self._table.lookup(ids)
        secs = time.perf_counter() - start - self._sampling_secs

        self.lookup_checksums[step - 1] = checksums(rows, vectors).sum()
        grads = self._synthetic.grads(rows, np.full_like(rows, step))

        start = time.perf_counter()
        self._table.update(ids, grads)
        self.step_secs[step - 1] = secs + time.perf_counter() - start

    def _evict(self, step: int) -> None:
        start = time.perf_counter()
        outcome = self._table.evict(wait=not self._options.background)
        self._evictions.append((step, time.perf_counter() - start, outcome))

    def _delta(self, step: int) -> None:
        path, start = self._snapshots / str(step), time.perf_counter()
        wait = not self._options.background
        outcome = self._store.snapshot(path, base=self.last_snapshot, wait=wait)
        self._deltas.append((step, time.perf_counter() - start, outcome))
        self.last_snapshot = path

    def _collect_upkeep(self) -> None:
        for step, secs, outcome in self._evictions:
            rows = outcome.result() if isinstance(outcome, Future) else outcome
            self.evictions.append(Upkeep(step=step, secs=secs, rows=rows))
        for step, secs, future in self._deltas:
            if future:
                future.result()
            rows = _rows_in(self._snapshots / str(step))
            self.deltas.append(Upkeep(step=step, secs=secs, rows=rows))

    def _commit(self, step: int) -> None:
        written, start = self._table.stats().disk_writes, time.perf_counter()
        self._store.commit(step)
        secs = time.perf_counter() - start
        self.commits.append(_TimedCommit(step, secs, self._table.stats().disk_writes - written))

    def _save_counters(self, step: int) -> None:
        stats = self._table.stats()
        self._counters[step] = _Counters(stats.hits, stats.misses, stats.disk_reads)


def _rows_in(snapshot: Path) -> int:
    rows = 0
    for path in snapshot.glob("*-rows-*.arrow"):
        with pa.memory_map(str(path)) as file:
            rows += pa.ipc.open_file(file).read_all().num_rows
    return rows


class _Run:
    def __init__(self, folder: Path, options: StressOptions, callbacks: _Callbacks) -> None:
        self._folder, self._options, self._callbacks = folder, options, callbacks
        self._clock = _StepClock()
        self._phases: dict[str, Phase] = {}
        self._findings = Findings()
        self._restored = Findings() if options.delta_every else None
        self._sleeper = gauges.Sleeper()
        self._base_memory_bytes = gauges.memory_bytes()
        self.monitor = gauges.Monitor(folder)

    def run_all(self) -> StressReport:
        with self.monitor, contextlib.ExitStack() as stack:
            trainer = self.train(stack)
            with self._phase("check", None):
                expected = Expected(self._options, self._scratch)
                self._check(trainer, expected)
        return self._report(trainer, expected)

    def train(self, stack: contextlib.ExitStack) -> _Trainer:
        """`stack` takes the scratch folder, which holds the snapshots until they are checked."""
        options, (progress, status) = self._options, self._callbacks

        def show(speed: Speed) -> None:
            status(f"Training: {speed.ids_per_sec:,.0f} ids/s, {speed.hit_rate:.1%} hits")

        with self._opened(self._folder, create=True) as store:
            self._scratch = stack.enter_context(_scratch_folder(self._folder))
            self.monitor.exclude(self._scratch)
            settings: dict[str, Any] = {"capacity": options.capacity, "optimizer": options._rule}
            settings |= {"dtype": options.dtype, "state_dtype": options.state_dtype}
            if options.expire_after:
                settings["max_cold_secs"] = options.expire_after
                settings["initializer"] = init.Constant(FIRST_VALUE)
            table = store.table(TABLE, options.dim, **settings)
            trainer = _Trainer(table, self._clock, options, self._scratch / "snapshots")
            with self._phase("build", table):
                status("Building")
                trainer.build(progress)
            with self._phase("train", table), self._sleeper:
                status("Training")
                trainer.train(progress, show)
            self._stats = table.stats()
        return trainer

    def _check(self, trainer: _Trainer, expected: Expected) -> None:
        options, findings, (progress, status) = self._options, self._findings, self._callbacks
        status("Drawing the traffic again")
        with storage_errors(f"write in {self._folder}"):
            expected.log_traffic(progress)
        status("Checking")
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(self._opened(self._folder, create=False))
            tables = [(store[TABLE], findings)]
            self._reopen_secs = time.perf_counter() - start
            if self._restored and trainer.last_snapshot:
                copy = stack.enter_context(self._opened(self._scratch / "restored", create=True))
                copy.table(TABLE, options.dim, capacity=1)
                copy.restore(trainer.last_snapshot)
                tables.append((copy[TABLE], self._restored))
            check_rows(tables, expected, progress, options)
            check_lookups(trainer.lookup_checksums, expected, findings)
            findings._require("the store's step", store.step, options.steps)
        check_upkeep("eviction", trainer.evictions, expected.tallies.evictions, findings)
        check_upkeep("delta", trainer.deltas, expected.tallies.deltas, findings)
        if self._restored:
            findings.problems += [f"restored from deltas, {p}" for p in self._restored.problems]

    @contextlib.contextmanager
    def _opened(self, folder: Path, *, create: bool) -> Iterator[Store]:
        store = Store(
            folder,
            create=create,
            clock=self._clock,
            threads=self._options.threads,
            direct_io=self._options.direct_io,
            disk_buffer=self._options.disk_buffer,
        )
        try:
            yield store
        finally:
            store.close(commit=False)  # The check must see only what the timed commits saved.

    @contextlib.contextmanager
    def _phase(self, name: str, writing: Table | None) -> Iterator[None]:
        def writes() -> tuple[int, int]:
            if writing is None:
                return 0, 0
            # Snapshots are not the store's own writes.
            size_bytes = (gauges.written_bytes() or 0) - gauges.disk_bytes(self._scratch)
            return writing.stats().disk_writes, size_bytes

        start, before = self.monitor.secs, writes()
        yield
        rows, size_bytes = (now - then for now, then in zip(writes(), before, strict=True))
        size_bytes = max(size_bytes, 0)  # A tmpfs holds snapshots without counting a write.
        self._phases[name] = Phase(
            wall_secs=self.monitor.secs - start,
            peak_disk_bytes=self.monitor.take_peak_disk_bytes(),
            peak_memory_bytes=gauges.peak_memory_bytes(),
            rows_written=rows,
            written_bytes=size_bytes or None,
            write_amplification=self._amplification(size_bytes, rows),
        )

    def _amplification(self, size_bytes: int, rows: int) -> float | None:
        return size_bytes / (rows * self._options._row_bytes) if size_bytes and rows else None

    def _report(self, trainer: _Trainer, expected: Expected) -> StressReport:
        options, phases, warmup = self._options, self._phases.values(), self._options.warmup or 0
        changed = [options.rows, *expected.tallies.commits.tolist()]
        commits = tuple(
            CommitReport(**commit._asdict(), changed_rows=rows)
            for commit, rows in zip(trainer.commits, changed, strict=True)
        )

        def secs_after(step: int) -> float:
            committing = sum(commit.secs for commit in commits if commit.step > step)
            upkeep = sum(c.secs for c in trainer.deltas + trainer.evictions if c.step > step)
            return float(trainer.step_secs[step:].sum()) + committing + upkeep

        table_bytes, disk_bytes = options.rows * options._row_bytes, gauges.disk_bytes(self._folder)
        speed = trainer.speed(warmup, options.steps)
        peak_disk_bytes = max(phase.peak_disk_bytes for phase in phases)
        return StressReport(
            options=options,
            path=str(self._folder),
            threads=self._stats.threads,
            capacity_rows=self._stats.capacity_rows,
            table_bytes=table_bytes,
            build_secs=trainer.build_secs,
            speed=speed,
            ids_per_sec_with_commits=(options.steps - warmup) * options.batch / secs_after(warmup),
            train_secs=secs_after(0),
            reopen_secs=self._reopen_secs,
            commits=commits,
            base_memory_bytes=self._base_memory_bytes,
            peak_memory_bytes=self._phases["check"].peak_memory_bytes,
            disk_bytes=disk_bytes,
            disk_ratio=disk_bytes / table_bytes,
            peak_disk_bytes=peak_disk_bytes,
            peak_disk_ratio=peak_disk_bytes / table_bytes,
            write_amplification=self._amplification(
                sum(phase.written_bytes or 0 for phase in phases),
                sum(phase.rows_written for phase in phases),
            ),
            phases=self._phases,
            timeline=tuple(trainer.timeline),
            check=self._findings,
            restored=self._restored,
            deltas=tuple(trainer.deltas),
            evictions=tuple(trainer.evictions),
            longest_stall_secs=self._sleeper.longest_stall_secs,
            p99_step_ratio=speed.p99_step_secs / speed.p50_step_secs,
        )
