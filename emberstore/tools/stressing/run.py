"""A stress run from start to end: build, train, close, reopen, check."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.format.streams import Progress
from emberstore.store.store import Store, Table
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing import gauges, picture
from emberstore.tools.stressing.checking import Findings, check_lookups, check_rows
from emberstore.tools.stressing.expected import Expected
from emberstore.tools.stressing.folder import scratch_folder, store_folder
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.report import Commit, Phase, Speed, StressReport
from emberstore.tools.stressing.training import StepClock, Trainer

TABLE = "stress"


def _ignore(*_: object) -> None:
    pass


class _Listeners(NamedTuple):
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
    listeners = _Listeners(progress or _ignore, status or _ignore)
    with store_folder(kept, chosen) as folder:
        listeners.status("Compiling")
        _rehearse(folder, chosen)
        run = _Run(folder, chosen, listeners)
        report = dataclasses.replace(run.go(), path=None if kept is None else str(kept))
    if plot_file:
        picture.draw(plot_file, report, run.watcher.samples)
    return report


def _rehearse(folder: Path, options: StressOptions) -> None:
    """Train a tiny table of the same shape, so that no timed call waits for the compiler."""
    tiny = dataclasses.replace(options, rows=64, capacity=8, batch=16, steps=4, warmup=0)
    with scratch_folder(folder) as scratch:
        _Run(scratch, tiny, _Listeners()).train()
        # A capacity too small for one row is refused here, which leaves the folder empty.
        with Store(scratch, threads=options.threads) as store:
            store.table(TABLE, capacity=options.capacity)


class _Run:
    def __init__(self, folder: Path, options: StressOptions, listeners: _Listeners) -> None:
        self._folder, self._options, self._listeners = folder, options, listeners
        self._clock = StepClock()
        self._phases: dict[str, Phase] = {}
        self._findings = Findings()
        self._base_memory_bytes = gauges.memory_bytes()
        self.watcher = gauges.Watcher(folder)

    def go(self) -> StressReport:
        with self.watcher:
            trainer = self.train()
            with self._phase("check", None), scratch_folder(self._folder) as scratch:
                self.watcher.leave_out(scratch)
                expected = Expected(self._options, scratch)
                self._check(trainer, expected)
        return self._report(trainer, expected)

    def train(self) -> Trainer:
        options, (progress, status) = self._options, self._listeners

        def show(speed: Speed) -> None:
            status(f"Training: {speed.ids_per_sec:,.0f} ids/s, {speed.hit_rate:.1%} hits")

        with self._opened(create=True) as store:
            table = store.table(
                TABLE, options.dim, capacity=options.capacity, optimizer=options._rule
            )
            trainer = Trainer(store, table, self._clock, options)
            with self._phase("build", table):
                status("Building")
                trainer.build(progress)
            with self._phase("train", table):
                status("Training")
                trainer.train(progress, show)
            self._stats = table.stats()
        return trainer

    def _check(self, trainer: Trainer, expected: Expected) -> None:
        options, findings, (progress, status) = self._options, self._findings, self._listeners
        status("Drawing the traffic again")
        with storage_errors(f"write in {self._folder}"):
            expected.redraw_traffic(progress)
        status("Checking")
        start = time.perf_counter()
        with self._opened(create=False) as store:
            table = store[TABLE]
            self._reopen_secs = time.perf_counter() - start
            check_rows(table, expected, findings, progress)
            check_lookups(trainer.lookup_prints, expected, findings)
            findings._require("the table's length", len(table), options.rows)
            findings._require("the table's number of updates", table.updates, options.steps)
            findings._require("the store's step", store.step, options.steps)

    @contextlib.contextmanager
    def _opened(self, *, create: bool) -> Iterator[Store]:
        store = Store(
            self._folder,
            create=create,
            clock=self._clock,
            threads=self._options.threads,
            direct_io=self._options.direct_io,
            disk_buffer=self._options.disk_buffer,
        )
        try:
            yield store
        finally:
            store.close(commit=False)  # so the check sees what the timed commits made durable

    @contextlib.contextmanager
    def _phase(self, name: str, writing: Table | None) -> Iterator[None]:
        def writes() -> tuple[int, int]:
            return (writing.stats().disk_writes, gauges.written_bytes() or 0) if writing else (0, 0)

        start, before = self.watcher.secs, writes()
        yield
        rows, size_bytes = (now - then for now, then in zip(writes(), before, strict=True))
        self._phases[name] = Phase(
            wall_secs=self.watcher.secs - start,
            peak_disk_bytes=self.watcher.take_peak_disk_bytes(),
            peak_memory_bytes=gauges.peak_memory_bytes(),
            rows_written=rows,
            written_bytes=size_bytes or None,
            write_amplification=self._amplification(size_bytes, rows),
        )

    def _amplification(self, size_bytes: int, rows: int) -> float | None:
        return size_bytes / (rows * self._options._row_bytes) if size_bytes and rows else None

    def _report(self, trainer: Trainer, expected: Expected) -> StressReport:
        options, phases, warmup = self._options, self._phases.values(), self._options.warmup or 0
        changed = [options.rows, *expected.changed_rows.tolist()]
        commits = tuple(
            Commit(**commit._asdict(), changed_rows=rows)
            for commit, rows in zip(trainer.commits, changed, strict=True)
        )

        def secs_after(step: int) -> float:
            committing = sum(commit.secs for commit in commits if commit.step > step)
            return float(trainer.step_secs[step:].sum()) + committing

        table_bytes, disk_bytes = options.rows * options._row_bytes, gauges.disk_bytes(self._folder)
        peak_disk_bytes = max(phase.peak_disk_bytes for phase in phases)
        return StressReport(
            options=options,
            path=str(self._folder),
            threads=self._stats.threads,
            capacity_rows=self._stats.capacity_rows,
            table_bytes=table_bytes,
            build_secs=trainer.build_secs,
            speed=trainer.speed(warmup, options.steps),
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
        )
