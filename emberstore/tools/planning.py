"""`emberstore plan`: the hit rate and memory that each capacity would give on a trace of ids.

The trace is read twice. The first pass finds its distinct ids, or a sample of them if there are too
many. The second replays its batches through a simulated cache of each capacity.
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from emberstore import optim
from emberstore._base import checks
from emberstore._base.hashing import hash_ids
from emberstore._base.record import HEADER, Ints
from emberstore.cache import policy
from emberstore.cache.arena import MAX_RECORDS, Arena, slot_bytes
from emberstore.cache.batch import Batch
from emberstore.format.exchange import TraceOptions, TraceReader, VectorFileError
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Progress
from emberstore.tiers.residency import capacity_rows
from emberstore.tools.counts import format_bytes
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing.reference import OPTIMIZERS

BATCH, DIM, MAX_IDS = 1024, 64, 2_000_000
_PERCENTS = (1, 2, 5, 10, 20, 30, 50, 70, 100)
_MIN_SAMPLED_ROWS = 1000
_SALT = 0x706C616E  # Ids may be hashes already, so the sample needs a different hash function.


@dataclass(frozen=True)
class CapacityReport:
    rows: int
    cache_bytes: int  # when full; as a table's `capacity`, this size gives these rows
    hit_rate: float  # of all lookups, as in `Table.stats`
    repeat_hit_rate: float  # of the lookups that are not first sightings
    rereads: int  # misses of ids seen before, each a read from disk


@dataclass(frozen=True)
class Plan:
    path: str
    columns: tuple[str, ...]
    batch: int  # examples in each batch
    batches: int
    lookups: int  # the distinct ids of each batch, summed
    distinct_ids: int  # also the number of first sightings, which miss at any capacity
    largest_batch: int  # in distinct ids
    sampled_one_in: int  # above 1, `distinct_ids`, rates and re-reads are estimates
    dim: int
    dtype: str
    optimizer: str | None
    row_bytes: int  # all that a cached row costs
    capacities: tuple[CapacityReport, ...]
    notes: tuple[str, ...]

    @property
    def best_hit_rate(self) -> float:
        """The hit rate with every row cached."""
        return 1 - self.distinct_ids / self.lookups


def plan(
    trace: str | os.PathLike[str],
    *,
    columns: str | int | Sequence[str | int] = (),
    batch: int = BATCH,
    capacities: str | int | Sequence[str | int] = (),
    dim: int = DIM,
    optimizer: optim.Optimizer | str | None = "adagrad",
    dtype: str = "float32",
    shared_ids: bool = False,
    keys: str = "auto",
    delimiter: str | None = None,
    header: bool | None = None,
    quoted: bool = True,
    skip_lines: int = 0,
    max_ids: int = MAX_IDS,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Plan:
    """The hit rate and memory of one table at each capacity, if it were trained on `trace`.

    Args:
        trace: a text, Parquet, Arrow or .npy file with an example in each row, in training order.
        columns: those with the table's ids: names, numbers from 1, or ranges such as "15-40".
        batch: how many rows of the file make one lookup.
        capacities: rows, or sizes such as "4GiB". By default from 1% to all of the distinct ids.
        dim, optimizer, dtype: the table's, which decide the memory of a row.
        shared_ids: whether equal values in different columns are one id.
        keys: how text is read. "auto" takes integers as they are and hashes the rest; "integer"
            refuses the rest; "word" hashes everything.
        delimiter, header, quoted, skip_lines: of a text file, as for `import_table`.
        max_ids: a trace with more distinct ids is sampled, which bounds the memory used.
        plot, force: a .png, .svg or .pdf file to _draw in, and whether to overwrite it.
    """
    path = checks.path("trace", trace)
    settings = _settings(dim, optimizer, dtype)
    wanted = {_rows_in(capacity, settings) for capacity in _as_iterable(capacities)}
    max_ids = checks.integer("max_ids", max_ids, _MIN_SAMPLED_ROWS)
    plot_file = None if plot is None else PlotFile.checked(plot, force=force)
    names = tuple(map(str, _as_iterable(columns)))
    options = TraceOptions(names, batch, shared_ids, keys, delimiter, header, quoted, skip_lines)
    reader = TraceReader(path, options)

    sample = _IdSample((ids for ids, _ in reader.ids(_pass_progress(progress, 0))), max_ids)
    if not len(sample):
        where = describe_columns(reader.columns, chosen=bool(names))
        raise VectorFileError(f"{path}: there is no id in {where}")
    shares = {math.ceil(len(sample) * sample.one_in * percent / 100) for percent in _PERCENTS}
    rereads = dict.fromkeys(sorted(wanted or shares), 0)
    sampled = {rows: max(1, round(rows / sample.one_in)) for rows in rereads}
    caches = {rows: _ReplayCache(n, len(sample)) for rows, n in sampled.items() if n < len(sample)}
    batches = lookups = largest = 0
    for ids in reader.batches(_pass_progress(progress, 1)):
        distinct = Batch.of(ids).distinct
        batches, lookups = batches + 1, lookups + len(distinct)
        largest = max(largest, len(distinct))
        indexed = sample.indexed(distinct)
        for cache in caches.values():
            cache.lookup(*indexed)

    # Estimates from a sample may overshoot the exact count of lookups.
    distinct_ids = min(len(sample) * sample.one_in, lookups)
    repeats = lookups - distinct_ids
    for rows, cache in caches.items():
        rereads[rows] = min((cache.misses - len(sample)) * sample.one_in, repeats)
    row_bytes = slot_bytes(settings.layout.record.itemsize)
    report = Plan(
        path=str(path),
        columns=reader.columns,
        batch=int(batch),
        batches=batches,
        lookups=lookups,
        distinct_ids=distinct_ids,
        largest_batch=largest,
        sampled_one_in=sample.one_in,
        dim=settings.dim,
        dtype=settings.dtype,
        optimizer=type(settings.optimizer).__name__ if settings.optimizer else None,
        row_bytes=row_bytes,
        capacities=tuple(
            CapacityReport(
                rows, rows * row_bytes, (repeats - n) / lookups, 1 - n / max(repeats, 1), n
            )
            for rows, n in rereads.items()
        ),
        notes=reader.notes,
    )
    report = dataclasses.replace(report, notes=(*report.notes, *_warnings(report)))
    if plot_file:
        _draw(report, plot_file)
    return report


def describe_columns(columns: Sequence[str], *, chosen: bool) -> str:
    """The reader calls an array's columns "all" if none were chosen, which is not a name."""
    if not chosen and list(columns) == ["all"]:
        return "the whole file"
    return f"column{'s' * (len(columns) > 1)} {', '.join(columns)}"


def _as_iterable(value: str | int | Iterable[str | int]) -> Iterable[str | int]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _settings(dim: int, optimizer: optim.Optimizer | str | None, dtype: str) -> TableSettings:
    if isinstance(optimizer, str):
        name = optimizer.lower()
        if name not in (*OPTIMIZERS, "none"):
            raise ValueError(
                f"optimizer must be one of {', '.join(OPTIMIZERS)} or none, "
                f"not {checks.show(optimizer)}"
            )
        optimizer = OPTIMIZERS.get(name)
    settings = TableSettings(dim, dtype=dtype, optimizer=optimizer)
    return dataclasses.replace(settings, state=settings.optimizer_state)


def _rows_in(capacity: int | str, settings: TableSettings) -> int:
    rows = capacity_rows(dataclasses.replace(settings, capacity=capacity))
    return min(rows or MAX_RECORDS, MAX_RECORDS)


def _pass_progress(progress: Progress | None, passes_done: int) -> Progress:
    return lambda done, total: progress and progress(passes_done * total + done, 2 * total)


def _warnings(report: Plan) -> Iterator[str]:
    smallest, one_in = report.capacities[0].rows, report.sampled_one_in
    if report.lookups == report.distinct_ids:
        yield "no id is in two batches; check the columns and the batch size"
    elif 4 * report.distinct_ids > report.lookups:
        yield "over a quarter of the lookups are first sightings, so a longer trace may differ"
    if smallest < report.largest_batch:
        yield (
            f"below {report.largest_batch:,} rows the largest batch does not fit, so an update "
            "reads rows once more; those reads are not counted"
        )
    if one_in > 1:
        yield f"estimated from 1 id in {one_in:,}"
        if smallest < _MIN_SAMPLED_ROWS * one_in:
            yield f"below {_MIN_SAMPLED_ROWS * one_in:,} rows the estimates are rough"


class _IdSample:
    """A trace's distinct ids, or one in `one_in` of them, chosen by hash (spatial sampling).

    A cache that is `one_in` times smaller, given every use of those ids, has a similar hit rate.
    """

    def __init__(self, pieces: Iterable[Ints], max_ids: int) -> None:
        self.one_in = 1  # a power of two
        self._ascending = np.empty(0, np.int64)
        unmerged: list[Ints] = []
        count = 0
        for ids in pieces:
            unmerged.append(self._sampled(ids))
            count += len(unmerged[-1])
            if count >= len(self):  # By waiting this long, each id is sorted only a few times.
                self._merge(unmerged, max_ids)
                unmerged, count = [], 0
        self._merge(unmerged, max_ids)

    def __len__(self) -> int:
        return len(self._ascending)

    def indexed(self, ids: Ints) -> tuple[Ints, Ints]:
        """Those of `ids` that are in the sample, and the index of each in it."""
        ids = self._sampled(ids)
        indexes = self._ascending.searchsorted(ids)
        if len(ids) and (indexes.max() == len(self) or (self._ascending[indexes] != ids).any()):
            raise ValueError("the trace changed while it was being read; plan from a copy")
        return ids, indexes

    def _sampled(self, ids: Ints) -> Ints:
        return ids if self.one_in == 1 else ids[hash_ids(ids, _SALT) & (self.one_in - 1) == 0]

    def _merge(self, pieces: list[Ints], max_ids: int) -> None:
        ids = np.sort(np.concatenate([self._ascending, *pieces]))
        self._ascending = np.append(ids[:1], ids[1:][ids[1:] != ids[:-1]])
        while len(self) > max_ids:
            self.one_in *= 2
            self._ascending = self._sampled(self._ascending)


class _ReplayCache:
    """A table's arena and replacement policy, without vectors or a disk. It counts misses."""

    def __init__(self, capacity: int, distinct_ids: int) -> None:
        self.misses = 0
        self._arena, self._clock = Arena(HEADER, capacity, huge_pages=False), 0.0
        self._demoted_heat = np.zeros(distinct_ids, HEADER["heat"])  # what the disk would keep

    def lookup(self, ids: Ints, indexes: Ints) -> None:
        """A training lookup of distinct ids. `indexes` are their indexes in the `_IdSample`."""
        arena = self._arena
        slots, misses = arena.find(ids)
        if misses:
            missing = np.flatnonzero(slots < 0)
            headers = np.zeros(misses, HEADER)
            # The policy does not read counts, so that field can hold the id's index.
            headers["id"], headers["count"] = ids[missing], indexes[missing]
            headers["heat"] = self._demoted_heat[headers["count"]]
            slots[missing] = arena.append(headers, dirty=False)
            self.misses += misses
        policy.warm(arena, slots, self._clock)
        policy.learn(arena, slots, self._clock)
        self._clock = policy.advance(self._clock, len(slots), arena.size)
        if (excess := arena.size - arena.capacity) > 0:
            victims = policy.coldest(arena, excess, slots, self._clock)
            demoted = arena.take(victims)
            self._demoted_heat[demoted["count"]] = demoted["heat"]
            arena.remove(victims)


def _draw(plan: Plan, file: PlotFile) -> None:
    points = plan.capacities
    rows = [point.rows for point in points]
    with file.figure(8, 4.5) as figure:
        axes = figure.subplots()
        axes.plot(rows, [100 * p.repeat_hit_rate for p in points], "o-", label="ids seen before")
        axes.plot(rows, [100 * p.hit_rate for p in points], "s-", label="all lookups")
        axes.axhline(
            100 * plan.best_hit_rate, color="gray", linestyle=":", label="all but first sightings"
        )
        axes.set(xscale="log", xlabel="capacity, in rows", ylabel="hit rate, %")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        memory = axes.secondary_xaxis("top")
        memory.minorticks_off()
        memory.set_xticks(rows, [format_bytes(point.cache_bytes) for point in points])
        memory.tick_params(labelsize="small", labelrotation=45)
        memory.set_xlabel(f"memory, at {plan.row_bytes:,} bytes a row")
        axes.grid(alpha=0.3)
        axes.legend()
