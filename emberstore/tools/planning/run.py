"""Replay a trace at several capacities."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from emberstore import optim
from emberstore._base import checks
from emberstore.cache.arena import MAX_RECORDS, slot_bytes
from emberstore.cache.batch import Batch
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Progress
from emberstore.format.traces import TraceOptions, TraceReader
from emberstore.format.vectors import VectorFileError
from emberstore.tiers.residency import capacity_rows
from emberstore.tools.planning.picture import draw
from emberstore.tools.planning.replay import Replay
from emberstore.tools.planning.report import CapacityReport, Plan
from emberstore.tools.planning.sample import IdSample
from emberstore.tools.plots import PlotFile
from emberstore.tools.stressing.reference import OPTIMIZERS

BATCH, DIM, MAX_IDS = 1024, 64, 2_000_000
_PERCENTS = (1, 2, 5, 10, 20, 30, 50, 70, 100)
_MIN_SAMPLED_ROWS = 1000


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
        plot, force: a .png, .svg or .pdf file to draw in, and whether to overwrite it.
    """
    path = checks.path("trace", trace)
    settings = _settings(dim, optimizer, dtype)
    wanted = {_rows_in(capacity, settings) for capacity in _several(capacities)}
    max_ids = checks.integer("max_ids", max_ids, _MIN_SAMPLED_ROWS)
    picture = None if plot is None else PlotFile.checked(plot, force=force)
    names = tuple(map(str, _several(columns)))
    options = TraceOptions(names, batch, shared_ids, keys, delimiter, header, quoted, skip_lines)
    reader = TraceReader(path, options)

    sample = IdSample((ids for ids, _ in reader.ids(_half(progress, 0))), max_ids)
    if not len(sample):
        raise VectorFileError(f"{path}: there is no id in column {', '.join(reader.columns)}")
    shares = {math.ceil(len(sample) * sample.one_in * percent / 100) for percent in _PERCENTS}
    rereads = dict.fromkeys(sorted(wanted or shares), 0)
    sampled = {rows: max(1, round(rows / sample.one_in)) for rows in rereads}
    replays = {rows: Replay(n, len(sample)) for rows, n in sampled.items() if n < len(sample)}
    batches = lookups = largest = 0
    for ids in reader.batches(_half(progress, 1)):
        distinct = Batch.of(ids).distinct
        batches, lookups = batches + 1, lookups + len(distinct)
        largest = max(largest, len(distinct))
        numbered = sample.numbered(distinct)
        for replay in replays.values():
            replay.lookup(*numbered)

    # Estimates from a sample may overshoot the exact count of lookups.
    distinct_ids = min(len(sample) * sample.one_in, lookups)
    repeats = lookups - distinct_ids
    for rows, replay in replays.items():
        rereads[rows] = min((replay.misses - len(sample)) * sample.one_in, repeats)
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
    report = dataclasses.replace(report, notes=(*report.notes, *_cautions(report)))
    if picture:
        draw(report, picture)
    return report


def _several(value: str | int | Iterable[str | int]) -> Iterable[str | int]:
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


def _half(progress: Progress | None, passes_done: int) -> Progress:
    return lambda done, total: progress and progress(passes_done * total + done, 2 * total)


def _cautions(report: Plan) -> Iterator[str]:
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
