"""`emberstore plan`: the hit rate and memory that each capacity would give on a trace of ids.

The trace is read twice. The first pass finds its distinct ids, or a sample of them if there are too
many. The second replays its batches through a simulated cache of each capacity. For memory
budgets a third replays them through scratch stores, with a table of narrow rows for each column.
"""

import contextlib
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
from emberstore.format.exchange import TraceReader, VectorFileError
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Progress
from emberstore.store.store import Store
from emberstore.tiers.residency import capacity_rows
from emberstore.tiers.runtime import DEFAULT_DISK_BUFFER, Resources
from emberstore.tools.counts import format_bytes
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing.reference import OPTIMIZERS

BATCH, DIM, MAX_IDS = 1024, 64, 2_000_000
_PERCENTS = (1, 2, 5, 10, 20, 30, 50, 70, 100)
_MIN_SAMPLED_ROWS = 1000
_REPLAY_BUFFER_BYTES = 16 << 20
_SALT = 0x706C616E  # Ids may be hashes already, so the sample needs a different hash function.


@dataclass(frozen=True)
class CapacityReport:
    rows: int
    cache_bytes: int  # when full; as a table's `capacity`, this size gives these rows
    hit_rate: float  # of all lookups, as in `Table.stats`
    repeat_hit_rate: float  # of the lookups that are not first sightings
    rereads: int  # misses of ids seen before, each a read from disk


@dataclass(frozen=True)
class ShareReport:
    column: str
    distinct_ids: int
    rows: int  # cached at the end of the trace
    share_bytes: int
    hit_rate: float
    rereads: int


@dataclass(frozen=True)
class BudgetReport:
    memory_bytes: int  # as given to `Store`
    disk_buffer_bytes: int
    rows: int  # what the rest holds
    hit_rate: float
    repeat_hit_rate: float
    rereads: int
    tables: tuple[ShareReport, ...]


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
    state_dtype: str | None = None  # None if the optimizer has no state
    budgets: tuple[BudgetReport, ...] = ()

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
    state_dtype: str | None = None,
    memory: str | int | Sequence[str | int] = (),
    disk_buffer: str | int | None = None,
) -> Plan:
    """The hit rate and memory of one table at each capacity, if it were trained on `trace`.

    Args:
        trace: a text, Parquet, Arrow or .npy file with an example in each row, in training order.
        columns: those with the table's ids: names, numbers from 1, or ranges such as "15-40".
        batch: how many rows of the file make one lookup.
        capacities: rows, or sizes such as "4GiB". By default from 1% to all of the distinct ids.
        dim, optimizer, dtype, state_dtype: the table's, which decide the memory of a row. An
            "int8" or "int4" table has no optimizer.
        shared_ids: whether equal values in different columns are one id.
        keys: how text is read. "auto" takes integers as they are and hashes the rest; "integer"
            refuses the rest; "word" hashes everything.
        delimiter, header, quoted, skip_lines: of a text file, as for `import_table`.
        max_ids: a trace with more distinct ids is sampled, which bounds the memory used.
        plot, force: a .png, .svg or .pdf file to draw in, and whether to overwrite it.
        progress: is called with (done, total).
        memory, disk_buffer: as for `Store`. For each budget the plan also replays a table for each
            column, or with `shared_ids` one for all. The capacities are then by default the same.
    """
    path = checks.path("trace", trace)
    settings = _settings(dim, optimizer, dtype, state_dtype)
    row_bytes = slot_bytes(settings.layout.record.itemsize)
    budgets = _budgets(memory, disk_buffer, row_bytes)
    wanted = {_rows_in(capacity, settings) for capacity in _as_iterable(capacities)}
    wanted, passes = wanted or {*budgets.values()}, 3 if budgets else 2
    max_ids = checks.integer("max_ids", max_ids, _MIN_SAMPLED_ROWS)
    plot_file = None if plot is None else PlotFile.checked(plot, force=force)
    names = tuple(map(str, _as_iterable(columns)))
    text = {"delimiter": delimiter, "header": header, "quoted": quoted, "skip_lines": skip_lines}
    reader = TraceReader(path, names, batch, shared_ids, keys=keys, **text)

    pieces = reader.pieces(_pass_progress(progress, 0, passes))
    sample = _IdSample((ids for _, columns in pieces for ids, _ in columns), max_ids)
    if not len(sample):
        where = describe_columns(reader.columns, chosen=bool(names))
        raise VectorFileError(f"{path}: there is no id in {where}")
    shares = {math.ceil(len(sample) * sample.one_in * percent / 100) for percent in _PERCENTS}
    rereads = dict.fromkeys(sorted(wanted or shares), 0)
    sampled = {rows: max(1, round(rows / sample.one_in)) for rows in rereads}
    caches = {rows: _ReplayCache(n, len(sample)) for rows, n in sampled.items() if n < len(sample)}
    batches = lookups = largest = 0
    for ids in reader.batches(_pass_progress(progress, 1, passes)):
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
    shares_by_budget = _replay_budgets(
        reader.batches_by_column(_pass_progress(progress, 2, passes)),
        ["+".join(reader.columns)] if shared_ids else reader.columns,
        sample,
        [*budgets.values()],
        row_bytes,
    )
    budget_reports = []
    for (sizes, rows), tables in zip(budgets.items(), shares_by_budget, strict=True):
        n = min(sum(table.rereads for table in tables), repeats)
        budget_reports.append(BudgetReport(*sizes, rows, *_rates(n, repeats, lookups), n, tables))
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
            CapacityReport(rows, rows * row_bytes, *_rates(n, repeats, lookups), n)
            for rows, n in rereads.items()
        ),
        notes=reader.notes,
        state_dtype=settings.layout.state_dtype if settings.state else None,
        budgets=tuple(budget_reports),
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


def _settings(
    dim: int, optimizer: optim.Optimizer | str | None, dtype: str, state_dtype: str | None
) -> TableSettings:
    if isinstance(optimizer, str):
        name = optimizer.lower()
        if name not in (*OPTIMIZERS, "none"):
            raise ValueError(
                f"optimizer must be one of {', '.join(OPTIMIZERS)} or none, "
                f"not {checks.show(optimizer)}"
            )
        optimizer = OPTIMIZERS.get(name)
    settings = TableSettings(dim, dtype=dtype, state_dtype=state_dtype)
    if settings.trainable:
        settings = dataclasses.replace(settings, optimizer=optimizer)
    return dataclasses.replace(settings, state=settings.optimizer_state)


def _budgets(
    memory: str | int | Sequence[str | int], disk_buffer: str | int | None, row_bytes: int
) -> dict[tuple[int, int], int]:
    """The rows that each budget holds, by its bytes and those of its `disk_buffer`."""
    budgets, buffer = {}, DEFAULT_DISK_BUFFER if disk_buffer is None else disk_buffer
    for size in _as_iterable(memory):
        resources = Resources.checked(disk_buffer=buffer, memory=size)
        total, buffer_bytes = resources.memory_bytes or 0, resources.disk_buffer_bytes
        if total - buffer_bytes < row_bytes:
            raise ValueError(f"memory of {size!r} leaves no room for a row of {row_bytes} bytes")
        budgets[total, buffer_bytes] = min((total - buffer_bytes) // row_bytes, MAX_RECORDS)
    if disk_buffer is not None and not budgets:
        raise ValueError("disk_buffer is a part of memory, so give that too")
    return dict(sorted(budgets.items()))


def _rates(rereads: int, repeats: int, lookups: int) -> tuple[float, float]:
    """The hit rates of all lookups, and of those that are not first sightings."""
    return (repeats - rereads) / lookups, 1 - rereads / max(repeats, 1)


def _replay_budgets(
    batches: Iterable[list[Ints]],
    names: Sequence[str],
    sample: "_IdSample",
    capacities: Sequence[int],
    row_bytes: int,
) -> list[tuple[ShareReport, ...]]:
    """Each table's outcome in stores whose budgets hold so many rows."""
    if not capacities:
        return []
    narrow_bytes, one_in = slot_bytes(TableSettings(1).layout.record.itemsize), sample.one_in
    with contextlib.ExitStack() as stack:
        stores = []
        for rows in capacities:
            # Room for more than twice the ids changes nothing, and the machine may not have it.
            pool_bytes = narrow_bytes * max(
                1, min(round(rows / one_in), 2 * len(sample) + 64 * len(names))
            )
            store = Store(
                disk_buffer=_REPLAY_BUFFER_BYTES, memory=_REPLAY_BUFFER_BYTES + pool_bytes
            )
            stores.append(stack.enter_context(store))
        tables = [[store.table(f"t{n}", 1) for n in range(len(names))] for store in stores]
        lookups = np.zeros(len(names), np.int64)
        for columns in batches:
            for n, ids in enumerate(columns if len(names) > 1 else [np.concatenate(columns)]):
                distinct = Batch.of(ids).distinct
                lookups[n] += len(distinct)
                if len(sampled := sample.sampled(distinct)):
                    for each in tables:
                        each[n].lookup(sampled)
        return [
            tuple(
                ShareReport(
                    column=name,
                    distinct_ids=(stats := table.stats()).rows * one_in,
                    rows=stats.cached_rows * one_in,
                    share_bytes=stats.cached_rows * one_in * row_bytes,
                    hit_rate=max(0, 1 - stats.misses * one_in / count) if count else 0,
                    rereads=stats.disk_reads * one_in,
                )
                for name, table, count in zip(names, each, lookups.tolist(), strict=True)
            )
            for each in tables
        ]


def _rows_in(capacity: int | str, settings: TableSettings) -> int:
    rows = capacity_rows(dataclasses.replace(settings, capacity=capacity))
    return min(rows or MAX_RECORDS, MAX_RECORDS)


def _pass_progress(progress: Progress | None, passes_done: int, passes: int) -> Progress:
    return lambda done, total: progress and progress(passes_done * total + done, passes * total)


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
            unmerged.append(self.sampled(ids))
            count += len(unmerged[-1])
            if count >= len(self):  # By waiting this long, each id is sorted only a few times.
                self._merge(unmerged, max_ids)
                unmerged, count = [], 0
        self._merge(unmerged, max_ids)

    def __len__(self) -> int:
        return len(self._ascending)

    def indexed(self, ids: Ints) -> tuple[Ints, Ints]:
        """Those of `ids` that are in the sample, and the index of each in it."""
        ids = self.sampled(ids)
        indexes = self._ascending.searchsorted(ids)
        if len(ids) and (indexes.max() == len(self) or (self._ascending[indexes] != ids).any()):
            raise ValueError("the trace changed while it was being read; plan from a copy")
        return ids, indexes

    def sampled(self, ids: Ints) -> Ints:
        return ids if self.one_in == 1 else ids[hash_ids(ids, _SALT) & (self.one_in - 1) == 0]

    def _merge(self, pieces: list[Ints], max_ids: int) -> None:
        ids = np.sort(np.concatenate([self._ascending, *pieces]))
        self._ascending = np.append(ids[:1], ids[1:][ids[1:] != ids[:-1]])
        while len(self) > max_ids:
            self.one_in *= 2
            self._ascending = self.sampled(self._ascending)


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
        if plan.budgets:
            rates = [100 * budget.repeat_hit_rate for budget in plan.budgets]
            label = "ids seen before, with a table for each column under one budget"
            axes.plot([budget.rows for budget in plan.budgets], rates, "kx", label=label)
        axes.set(xscale="log", xlabel="capacity, in rows", ylabel="hit rate, %")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        memory = axes.secondary_xaxis("top")
        memory.minorticks_off()
        memory.set_xticks(rows, [format_bytes(point.cache_bytes) for point in points])
        memory.tick_params(labelsize="small", labelrotation=45)
        memory.set_xlabel(f"memory, at {plan.row_bytes:,} bytes a row")
        axes.grid(alpha=0.3)
        axes.legend()
