"""`Table.top_k`: the exact best rows for some queries, in one scan.

BLAS scores a block of rows roughly. Each row that might be among a query's best, given the most
that BLAS can be off by, is scored again in one fixed order. So no result depends on the BLAS, on
its threads, or on where a block ends.
"""

import math
import threading
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from emberstore._base import checks, machine
from emberstore._base.arrays import as_bags, as_ids, as_reals, is_list_array
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Floats, Ints
from emberstore._base.threads import Background
from emberstore.cache.parallel import on_a_line
from emberstore.format.layout import values_of
from emberstore.format.settings import TableSettings
from emberstore.store.coordinator import Coordinator

METRICS = ("dot", "cosine")

_SCORES_PER_BLOCK = 1 << 19  # they stay in the processor's cache
# OpenBLAS keeps a product of this many multiplications on the calling thread. Its own threads spin
# between products, and would take the cores from the scan.
_SMALL_PRODUCT = 1 << 18
_LEAST_TILE = 16  # rows; a product of fewer is slow
_MAX_THREADS = 4  # one reads at a time, which is a third of the work
_BYTES_PER_PLACE = 32 * _MAX_THREADS  # of a result, while it is made and sorted


class Request(NamedTuple):
    queries: Floats
    excluded: Ints  # those of each query in turn, each ascending
    offsets: Ints  # where each query's are in `excluded`
    excluded_by_all: Ints  # ascending
    k: int
    cosine: bool
    shape: tuple[int, ...]  # of the queries, without their last axis

    @classmethod
    def checked(cls, queries: Any, k: Any, metric: Any, exclude: Any, table: TableSettings) -> Self:
        values = as_reals(queries, "queries", np.dtype(table.layout.wide.dtype))
        if values.shape[-1:] != (table.dim,):
            raise ValueError(
                f"queries has shape {values.shape}, but its last axis must be the table's dim, "
                f"{table.dim}"
            )
        shape, values = values.shape[:-1], values.reshape(-1, table.dim).copy()
        if not (finite := np.isfinite(values).all(axis=1)).all():
            raise ValueError(f"query {finite.argmin()} has a value that is not finite")
        if metric not in METRICS:
            raise ValueError(f'metric must be "dot" or "cosine", not {checks.show(metric)}')
        k = checks.integer("k", k, 1)
        if max(1, len(values)) * k * _BYTES_PER_PLACE > machine.memory_bytes():
            raise MemoryError(
                f"the best {k:,} rows of {len(values):,} queries do not fit in memory"
            )
        own, offsets, common = _exclusions(exclude, len(values))
        if table.fallback_id is not None:
            common = np.append(common, table.fallback_id)
        return cls(values, own, offsets, np.sort(common), k, metric == "cosine", shape)


def _exclusions(exclude: Any, queries: int) -> tuple[Ints, Ints, Ints]:
    nothing = np.empty(0, np.int64)
    if is_list_array(exclude):
        bags = as_bags(exclude, None, None)
        lists = np.split(bags.ids, bags.offsets[1:])[:-1]
    elif _is_nested(exclude):
        lists = [*map(_flat, exclude)]
    else:
        common = nothing if exclude is None else _flat(exclude)
        return nothing, np.zeros(queries + 1, np.int64), common
    if len(lists) != queries:
        raise ValueError(f"exclude has {len(lists)} lists of ids, for {queries} queries")
    return (
        np.concatenate([nothing, *map(np.sort, lists)]),
        np.cumsum([0, *map(len, lists)]),
        nothing,
    )


def _is_nested(ids: Any) -> bool:
    if isinstance(ids, list | tuple):
        return any(isinstance(item, set) or np.ndim(item) for item in ids[:1])
    return bool(getattr(ids, "ndim", 1) > 1)


def _flat(ids: Any) -> Ints:
    return as_ids(list(ids) if isinstance(ids, set) else ids, "exclude")[0]


class _Best(NamedTuple):
    """For each query, a heap with the worst of its best rows on top."""

    ids: Ints
    scores: Floats
    counts: Ints


class _Block(NamedTuple):
    ids: Ints
    vectors: Floats
    lengths: Floats  # as float64


class _Search:
    """One thread's part in answering one shard's queries."""

    def __init__(self, request: Request) -> None:
        queries, shape = request.queries, (len(request.queries), request.k)
        scores, counts = np.full(shape, -np.inf, queries.dtype), np.zeros(len(queries), np.int64)
        self.best = _Best(np.full(shape, -1), scores, counts)
        self._request, self._lengths = request, _lengths(queries)
        rough = _unit(queries, self._lengths) if request.cosine else queries
        size = max(64, _SMALL_PRODUCT // _LEAST_TILE // queries.shape[1])
        self._columns = {
            at: _transposed(rough[at : at + size]) for at in range(0, len(rough), size)
        }
        self._room = on_a_line((_SCORES_PER_BLOCK,), queries.dtype)

    def add(self, block: _Block) -> None:
        request = self._request
        with np.errstate(all="ignore"):
            given = request[:4], request.cosine, self._lengths, self._margins(block), block
            rows = _unit(block.vectors, block.lengths) if request.cosine else block.vectors
            for first, columns in self._columns.items():
                size, bars = _SCORES_PER_BLOCK // columns.shape[1], np.empty_like(columns[0])
                for start in range(0, len(rows), size):
                    rough = _product(rows[start : start + size], columns, self._room)
                    _select(*given, rough, bars, first, start, self.best)

    def _margins(self, block: _Block) -> Floats:
        """For each query, the most that a rough score can be below the exact one."""
        limits, longest = np.finfo(block.vectors.dtype), block.lengths.max()
        sizes = self._lengths * longest  # no sum on the way to a score is larger
        # A framework may have had small values flushed to zero, before or after a product.
        errors = limits.eps * sizes + limits.tiny * (1 + self._lengths + longest)
        errors = np.where(sizes < limits.max / 2, errors, np.inf)
        if self._request.cosine:
            errors = np.where(np.isfinite(sizes), limits.eps, errors)
        margins: Floats = (block.vectors.shape[1] + 4) * errors
        return margins


def search(
    request: Request, scan: pa.RecordBatchReader, peers: Coordinator, threads: int
) -> tuple[Ints, Floats]:
    """Each shard searches its own rows for the queries of all, and each sorts its own results."""
    k, dtype, requests = request.k, request.queries.dtype, []
    peers.require_same({"k": k, "cosine": request.cosine})
    for queries, *lists in peers.exchange([request[:4]] * peers.shard.world_size):
        excluded, offsets, by_all = (array.view(np.int64).copy() for array in lists)
        values = queries.view(dtype).reshape(-1, request.queries.shape[1]).copy()
        requests.append(Request(values, excluded, offsets, by_all, k, request.cosine, ()))
    by_thread = _scanned(requests, scan, min(threads, _MAX_THREADS))
    parts = [[a for search in each for a in search.best] for each in zip(*by_thread, strict=True)]
    arrays = [array for reply in peers.exchange(parts) for array in reply]
    ids = np.hstack([part.view(np.int64).reshape(-1, k) for part in arrays[::3]])
    scores = np.hstack([part.view(dtype).reshape(-1, k) for part in arrays[1::3]])
    empty = np.hstack([np.arange(k) >= part.view(np.int64)[:, None] for part in arrays[2::3]])
    order = np.lexsort((ids, -scores, empty))[:, :k]
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    return ids.reshape(*request.shape, k), scores.reshape(*request.shape, k)


def _scanned(
    requests: list[Request], scan: pa.RecordBatchReader, threads: int
) -> list[list[_Search]]:
    """The threads take turns at reading a block, and each searches those that it has read."""
    batches, reading, stopped = iter(scan), threading.Lock(), False

    def work() -> list[_Search]:
        nonlocal stopped
        searches = [*map(_Search, requests)]
        try:
            while True:
                with reading:
                    if stopped or (batch := next(batches, None)) is None:
                        return searches
                vectors = values_of(batch["vector"])
                block = _Block(values_of(batch["id"]), vectors, _lengths(vectors))
                for each in searches:
                    each.add(block)
        finally:
            stopped = True

    helpers = [Background(work) for _ in range(threads - 1)]
    try:
        return [work(), *(helper.result() for helper in helpers)]
    finally:
        for helper in helpers:
            helper.wait()


def _product(rows: Floats, columns: Floats, room: Floats) -> Floats:
    (dim, queries), tile = columns.shape, max(_LEAST_TILE, _SMALL_PRODUCT // columns.size)
    product, whole = room[: len(rows) * queries].reshape(-1, queries), len(rows) // tile * tile
    tiles = product[:whole].reshape(-1, tile, queries)
    np.matmul(rows[:whole].reshape(-1, tile, dim), columns, out=tiles)
    if whole < len(rows):
        np.matmul(rows[whole:], columns, out=product[whole:])
    return product


def _transposed(queries: Floats) -> Floats:
    columns = on_a_line(queries.T.shape, queries.dtype)
    columns[:] = queries.T
    return columns


def _lengths(vectors: Floats) -> Floats:
    _measure(vectors, lengths := np.empty(len(vectors)))
    return lengths


def _unit(vectors: Floats, lengths: Floats) -> Floats:
    units: Floats = (vectors / np.where(lengths, lengths, 1)[:, None]).astype(vectors.dtype)
    return units


@inline
def _dot(a: Floats, b: Floats) -> Any:
    """In float64, with four interleaved sums and then the values that are left."""
    first = second = third = fourth = 0.0
    whole = len(a) // 4 * 4
    for j in range(0, whole, 4):
        first += np.float64(a[j]) * b[j]
        second += np.float64(a[j + 1]) * b[j + 1]
        third += np.float64(a[j + 2]) * b[j + 2]
        fourth += np.float64(a[j + 3]) * b[j + 3]
    total = (first + second) + (third + fourth)
    for j in range(whole, len(a)):
        total += np.float64(a[j]) * b[j]
    return total


@kernel
def _measure(vectors: Floats, lengths: Floats) -> None:
    for i in range(len(vectors)):
        lengths[i] = math.sqrt(_dot(vectors[i], vectors[i]))


@inline
def _has(ascending: Ints, row_id: Any) -> Any:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < row_id else (low, middle)
    return low < len(ascending) and ascending[low] == row_id


@inline
def _is_worse(score: Any, row_id: Any, other_score: Any, other_id: Any) -> Any:
    return score < other_score or (score == other_score and row_id > other_id)


@inline
def _offer(ids: Ints, scores: Floats, count: int, row_id: Any, score: Any) -> int:
    """Add a row to a heap, or put it in place of the worst if it is better. Returns the count."""
    if count < len(ids):
        at, count = count, count + 1
        while at and _is_worse(score, row_id, scores[(at - 1) // 2], ids[(at - 1) // 2]):
            ids[at], scores[at], at = ids[(at - 1) // 2], scores[(at - 1) // 2], (at - 1) // 2
    elif _is_worse(scores[0], ids[0], score, row_id):
        at = 0
        while 2 * at + 1 < count:
            child = 2 * at + 1
            if child + 1 < count:
                child += _is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child])
            if not _is_worse(scores[child], ids[child], score, row_id):
                break
            ids[at], scores[at], at = ids[child], scores[child], child
    else:
        return count
    ids[at], scores[at] = row_id, score
    return count


@kernel
def _select(
    request: Any,
    cosine: bool,
    query_lengths: Floats,
    margins: Floats,
    block: _Block,
    rough: Floats,
    bars: Floats,
    first_query: int,
    first_row: int,
    best: _Best,
) -> None:
    """`rough` has a line for each of some rows. A score below its query's bar cannot matter."""
    queries, excluded, offsets, excluded_by_all = request
    for i in range(len(bars)):
        bars[i] = _bar(best, margins, first_query + i)
    for row in range(first_row, first_row + len(rough)):
        line, row_id, all_below = rough[row - first_row], block.ids[row], True
        for i in range(len(bars)):
            all_below &= line[i] < bars[i]
        if all_below or _has(excluded_by_all, row_id):
            continue
        for i in range(len(bars)):
            query = first_query + i
            if line[i] < bars[i] or _has(excluded[offsets[query] : offsets[query + 1]], row_id):
                continue
            score = _dot(queries[query], block.vectors[row])
            if cosine and score:
                score /= query_lengths[query] * block.lengths[row]
            # The products of float64 values may overflow both ways.
            score = rough.dtype.type(-np.inf if np.isnan(score) else score)
            count = best.counts[query]
            best.counts[query] = _offer(best.ids[query], best.scores[query], count, row_id, score)
            bars[i] = _bar(best, margins, query)


@inline
def _bar(best: _Best, margins: Floats, query: int) -> Any:
    is_full = best.counts[query] == best.ids.shape[1]
    return best.scores[query, 0] - margins[query] if is_full else -np.inf
