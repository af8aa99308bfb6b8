"""Compares a trained table, bit for bit, with contents that are computed without the store.

The table may not fit in memory, so the check takes one partition of consecutive rows at a time:

1. `Expected.log_traffic` draws the batches again, and splits them into a file for each partition.
2. `Expected.partitions` replays each file with the reference optimizer.
3. `check_rows` compares each partition with a scan, `check_lookups` each step's checksum, and
   `check_upkeep` the number of rows in each delta and each eviction.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base.jit import inline, kernel
from emberstore._base.record import Bools, Ints, Records
from emberstore.format.layout import values_of
from emberstore.format.streams import Progress
from emberstore.store.store import Table
from emberstore.tools.stressing import reference
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.report import MAX_EXAMPLES, Findings, Upkeep
from emberstore.tools.stressing.workload import BatchSampler, SyntheticRows, checksums

# An event is one row in one step. Its position counts from the first row of its partition.
EVENT = np.dtype([("position", "<u4"), ("step", "<u4"), ("sightings", "<u4")])

_BUFFER_EVENTS = 1 << 20
_PARTITION_BYTES = 16 << 20
_REPLAY_BYTES = 4 << 20
_LOOKUP_EVERY = 251
_NEVER = 1 << 40  # a number of steps that no run reaches


class _EventLog:
    """The events of all steps, in a file for each partition."""

    def __init__(self, folder: Path, partition_rows: int) -> None:
        self._folder, self._partition_rows = folder, partition_rows
        self._events = np.empty(_BUFFER_EVENTS, EVENT)
        self._partitions = np.empty(_BUFFER_EVENTS, np.int64)
        self._buffered = 0

    def add(self, step: int, batch: Ints) -> None:
        """Add the steps in order, and call `flush` after the last."""
        rows, sightings = np.unique(batch, return_counts=True)
        if self._buffered + len(rows) > len(self._events):
            self.flush()
        room = slice(self._buffered, self._buffered + len(rows))
        self._partitions[room], self._events["position"][room] = np.divmod(
            rows, self._partition_rows
        )
        self._events["step"][room], self._events["sightings"][room] = step, sightings
        self._buffered = room.stop

    def flush(self) -> None:
        order = self._partitions[: self._buffered].argsort(kind="stable")
        partitions, starts = np.unique(self._partitions[order], return_index=True)
        groups = np.split(self._events[order], starts)[1:]
        for partition, events in zip(partitions, groups, strict=True):
            with open(self._file(partition), "ab") as file:
                file.write(events.tobytes())
        self._buffered = 0

    def read(self, partition: int, limit: int) -> Iterator[Records]:
        """A partition's events in the order of their steps, at most `limit` at a time."""
        if os.path.exists(self._file(partition)):
            with open(self._file(partition), "rb") as file:
                while data := file.read(limit * EVENT.itemsize):
                    yield np.frombuffer(data, EVENT)

    def _file(self, partition: int) -> str:
        # A `Path` would intern each name, which makes Python rebuild its table of such strings.
        return f"{self._folder}/{partition}.events"


class _Partition(NamedTuple):
    ids: Ints  # ascending
    columns: dict[str, Any]  # under the names that a scan gives them
    live: Bools  # false for a row that was evicted


class _Schedule(NamedTuple):
    """In steps. Within a step the order is training, eviction, delta, commit."""

    steps: int
    commit_every: int
    delta_every: int
    evict_every: int
    expire_after: int


class _Tallies(NamedTuple):
    """The number of rows in each commit, delta and eviction."""

    commits: Ints
    deltas: Ints
    evictions: Ints


class Expected:
    """`lookup_checksums`, `tallies` and `rows` are complete only once `partitions` is exhausted."""

    def __init__(self, options: StressOptions, folder: Path) -> None:
        self._options = options
        self._synthetic = SyntheticRows(options.rows, options.dim, options.seed)
        self._partition_rows = max(1, _PARTITION_BYTES // options._record_bytes)
        self._log = _EventLog(folder, self._partition_rows)
        self.lookup_checksums = np.zeros(options.steps, np.uint64)
        self._schedule = schedule = _Schedule(
            options.steps,
            options._steps_per_commit,
            options.delta_every or options.steps,
            options.evict_every,
            options.expire_after or _NEVER,
        )
        periods = schedule.commit_every, schedule.delta_every, schedule.evict_every
        self.tallies = _Tallies(*(np.zeros(-(-options.steps // n), np.int64) for n in periods))
        self.rows = 0

    def log_traffic(self, progress: Progress) -> None:
        sampler, steps = BatchSampler(self._options), self._options.steps
        for step in range(1, steps + 1):
            self._log.add(step, sampler.batch(step))
            progress(step, steps)
        self._log.flush()

    def partitions(self) -> Iterator[_Partition]:
        total, size = self._options.rows, self._partition_rows
        for number, start in enumerate(range(0, total, size)):
            yield self._partition(number, np.arange(start, min(start + size, total)))

    def _partition(self, number: int, rows: Ints) -> _Partition:
        options, lengths = self._options, self._options._lengths
        values = np.zeros((len(rows), sum(lengths.values())), np.float32)
        values[:, : options.dim] = reference.nearest(
            self._synthetic.initial_vectors(rows), options.dtype
        )
        ids, dtypes = self._synthetic.ids(rows), (options.dtype, options.state_dtype)
        counts, last_steps = np.zeros((2, len(rows)), np.int64)
        for events in self._log.read(number, _REPLAY_BYTES // options._record_bytes):
            positions, steps, sightings = (
                events[name].astype(np.int64) for name in ("position", "step", "sightings")
            )
            grads = self._synthetic.grads(rows[positions], steps)
            grads *= sightings.astype(np.float32)[:, None]
            updates = reference.Updates(
                positions, ids[positions], steps, grads, np.empty(len(steps), np.bool_)
            )
            _follow(updates, sightings, self._schedule, self.tallies, last_steps, counts)
            looked_up = reference.replay(options.optimizer, dtypes, values, updates)
            sums = checksums(rows[positions], looked_up) * sightings.view(np.uint64)
            np.add.at(self.lookup_checksums, steps - 1, sums)
        live = np.empty(len(rows), np.bool_)
        _finish(self._schedule, self.tallies, last_steps, live)
        values[~live] = 0  # An id without a row looks up zeros.
        self.rows += int(live.sum())
        arrays = np.split(values, np.cumsum([*lengths.values()])[:-1], axis=1)
        columns = dict(zip(lengths, arrays, strict=True), count=counts, last_seen=last_steps)
        return _Partition(ids, columns, live)


@kernel
def _follow(
    updates: reference.Updates,
    sightings: Ints,
    schedule: _Schedule,
    tallies: _Tallies,
    last_steps: Ints,
    counts: Ints,
) -> None:
    """Advance `last_steps` and `counts` through the updates, and fill in `updates.new`."""
    for i in range(len(updates.steps)):
        position, step = updates.positions[i], updates.steps[i]
        commit = (step - 1) // schedule.commit_every
        tallies.commits[commit] += last_steps[position] <= commit * schedule.commit_every
        updates.new[i] = _idle(schedule, tallies, last_steps[position], step)
        counts[position] = sightings[i] + (0 if updates.new[i] else counts[position])
        last_steps[position] = step


@kernel
def _finish(schedule: _Schedule, tallies: _Tallies, last_steps: Ints, live: Bools) -> None:
    for i in range(len(live)):
        live[i] = not _idle(schedule, tallies, last_steps[i], schedule.steps + 1)


@inline
def _idle(schedule: _Schedule, tallies: _Tallies, seen: int, next_seen: int) -> bool:
    """Tally what becomes of a row between two of its steps. Returns whether it is evicted."""
    eviction = (seen + schedule.expire_after) // schedule.evict_every
    evicted_at = (eviction + 1) * schedule.evict_every
    if evicted_at < next_seen:
        tallies.evictions[eviction] += 1
    delta = (seen - 1) // schedule.delta_every
    saved_at = min((delta + 1) * schedule.delta_every, schedule.steps)
    if seen > 0 and saved_at < min(next_seen, evicted_at):
        tallies.deltas[delta] += 1
    return evicted_at < next_seen


def check_rows(
    tables: Sequence[tuple[Table, Findings]],
    expected: Expected,
    progress: Progress,
    options: StressOptions,
) -> None:
    """Merge-join each table's scan with the expected partitions: all are in the order of ids."""
    scans, done = [_ScanCursor(iter(table.scan())) for table, _ in tables], 0
    for partition in expected.partitions():
        for scan, (table, findings) in zip(scans, tables, strict=True):
            awaited = partition.live.copy()
            for batch in scan.through(partition.ids[-1]):
                _compare(batch, partition, awaited, findings)
            findings._record("missing_rows", partition.ids[awaited], "the row of id {} is missing")
            _look_up_sample(table, partition, findings)
        done += len(partition.ids)
        progress(done, options.rows)
    for scan, (table, findings) in zip(scans, tables, strict=True):
        for batch in scan.through(np.iinfo(np.int64).max):
            _record_extra(values_of(batch["id"]), findings)
        findings._require("the table's length", len(table), expected.rows)
        findings._require("the table's number of updates", table.updates, options.steps)


def check_upkeep(kind: str, calls: Sequence[Upkeep], wanted: Ints, findings: Findings) -> None:
    wrong = [call.step for call, rows in zip(calls, wanted, strict=False) if call.rows != rows]
    message = f"the {kind} of step {{}} had a wrong number of rows"
    findings._record("wrong_upkeep", np.array(wrong, np.int64), message)


def check_lookups(lookup_checksums: Any, expected: Expected, findings: Findings) -> None:
    findings.steps = len(lookup_checksums)
    wrong = np.flatnonzero(lookup_checksums != expected.lookup_checksums) + 1
    findings._record("wrong_steps", wrong, "the lookup of step {} returned a wrong vector")


class _ScanCursor:
    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._next = next(batches, None)

    def through(self, last_id: int) -> Iterator[pa.RecordBatch]:
        """Consume the scan up to the first row whose id is above `last_id`."""
        while (batch := self._next) is not None:
            beyond = np.flatnonzero(values_of(batch["id"]) > last_id)
            if len(beyond):
                self._next = batch[beyond[0] :]
                yield batch[: beyond[0]]
                return
            yield batch
            self._next = next(self._batches, None)


def _compare(
    batch: pa.RecordBatch, partition: _Partition, awaited: Bools, findings: Findings
) -> None:
    ids = values_of(batch["id"])
    positions = partition.ids.searchsorted(ids)
    genuine = (partition.ids[positions] == ids) & awaited[positions]
    genuine[1:] &= ids[1:] > np.maximum.accumulate(ids)[:-1]
    if not genuine.all():
        _record_extra(ids[~genuine], findings)
        batch, ids, positions = batch.filter(genuine), ids[genuine], positions[genuine]
    awaited[positions] = False
    findings.rows += len(ids)
    differing = {
        name: _differ(values_of(batch[name]), values[positions])
        for name, values in partition.columns.items()
    }
    wrong = np.flatnonzero(np.logical_or.reduce([*differing.values()]))
    for at in wrong[:MAX_EXAMPLES]:
        names = ", ".join(name for name, rows in differing.items() if rows[at])
        findings._record("wrong_rows", ids[at : at + 1], f"the row of id {{}} has a wrong {names}")
    findings.wrong_rows += len(wrong[MAX_EXAMPLES:])


def _record_extra(ids: Ints, findings: Findings) -> None:
    findings._record("extra_rows", ids, "the row of id {} is extra, repeated or out of order")


def _look_up_sample(table: Table, partition: _Partition, findings: Findings) -> None:
    """Look some rows up too, since a scan bypasses the filters and indexes that lookups use."""
    ids, vectors = (
        partition.ids[::_LOOKUP_EVERY].copy(),
        partition.columns["vector"][::_LOOKUP_EVERY],
    )
    wrong = _differ(table.lookup(ids, train=False), vectors)
    findings.sampled_rows += len(ids)
    findings._record("wrong_samples", ids[wrong], "after the reopen, id {} looks up a wrong vector")


def _differ(found: Any, wanted: Any) -> Bools:
    """Whether each row differs in any bit."""
    as_bits = f"u{found.itemsize}"
    differing = found.view(as_bits) != wanted.view(as_bits)
    if not differing.any():  # This test is far quicker than the one for each row.
        return np.zeros(len(found), np.bool_)
    rows: Bools = differing.reshape(len(found), -1).any(axis=1)
    return rows
