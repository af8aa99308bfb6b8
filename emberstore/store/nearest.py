"""`Table.top_k`: the exact best rows for some queries, in one scan.

BLAS scores a block of rows roughly. Each row that might be among a query's best, given the most
that BLAS can be off by, is scored again in one fixed order. So no result depends on the BLAS, on
its threads, or on where a block ends.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from emberstore._base import checks, machine
from emberstore._base.arrays import as_bags, as_ids, as_reals, is_list_array
from emberstore._base.jit import inline, kernel
from emberstore._base.record import Floats, Ints
from emberstore._base.threads import Background
from emberstore.format.layout import values_of
from emberstore.format.settings import TableSettings
from emberstore.store.coordinator import Coordinator

METRICS = ("dot", "cosine")

_SCORES_PER_BLOCK = 1 << 19  # they stay in the processor's cache
_QUERIES_PER_BLOCK = 1024
_STRIDE = 64  # so many rough scores are compared at once
_BYTES_PER_PLACE = 64  # of a result, while it is made and sorted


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


class _Search(NamedTuple):
    request: Request
    lengths: Floats  # of the queries, as float64
    rough_queries: Floats
    best: _Best

    @classmethod
    def of(cls, request: Request) -> Self:
        queries, shape = request.queries, (len(request.queries), request.k)
        lengths, scores = _lengths(queries), np.full(shape, -np.inf, queries.dtype)
        best = _Best(np.full(shape, -1), scores, np.zeros(len(queries), np.int64))
        return cls(request, lengths, _unit(queries, lengths) if request.cosine else queries, best)

    def add(self, block: "_Block") -> None:
        request, limits = self.request, np.finfo(block.vectors.dtype)
        rough_rows = block.units if request.cosine else block.vectors
        with np.errstate(all="ignore"):
            sizes = self.lengths * block.lengths.max()
            # Neither a rough score nor any sum on the way to it is larger than this.
            bounds = np.where(sizes < limits.max / 2, 1.0 if request.cosine else sizes, np.inf)
            # A framework may have had small values flushed to zero, before or after a product.
            flushed = limits.tiny * (
                1 + (0 if request.cosine else self.lengths + block.lengths.max())
            )
            margins = (block.vectors.shape[1] + 4) * (limits.eps * bounds + flushed)
            for first in range(0, len(margins), _QUERIES_PER_BLOCK):
                queries = self.rough_queries[first : first + _QUERIES_PER_BLOCK]
                size = _SCORES_PER_BLOCK // len(queries)
                for start in range(0, len(rough_rows), size):
                    rough = queries @ rough_rows[start : start + size].T
                    given = request[:4], request.cosine, self.lengths, margins
                    _select(*given, block[:3], rough, first, start, self.best)


class _Block(NamedTuple):
    ids: Ints
    vectors: Floats
    lengths: Floats
    units: Floats  # only for the cosine


def search(request: Request, scan: pa.RecordBatchReader, peers: Coordinator) -> tuple[Ints, Floats]:
    """Each shard searches its own rows for the queries of all, and each sorts its own results."""
    k, dtype = request.k, request.queries.dtype
    peers.require_same({"k": k, "cosine": request.cosine})
    searches = []
    for queries, *lists in peers.exchange([request[:4]] * peers.shard.world_size):
        values = queries.view(dtype).reshape(-1, request.queries.shape[1]).copy()
        arrays = (array.view(np.int64).copy() for array in lists)
        searches.append(_Search.of(Request(values, *arrays, *request[4:])))  # type: ignore[call-arg, arg-type]
    for block in _blocks(scan, cosine=request.cosine):
        for each in searches:
            each.add(block)
    replies = peers.exchange([each.best for each in searches])
    ids = np.hstack([reply[0].view(np.int64).reshape(-1, k) for reply in replies])
    scores = np.hstack([reply[1].view(dtype).reshape(-1, k) for reply in replies])
    empty = np.hstack([np.arange(k) >= reply[2].view(np.int64)[:, None] for reply in replies])
    order = np.lexsort((ids, -scores, empty))[:, :k]
    ids, scores = np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)
    return ids.reshape(*request.shape, k), scores.reshape(*request.shape, k)


def _blocks(scan: pa.RecordBatchReader, *, cosine: bool) -> Iterator[_Block]:
    """Each is read while the one before is searched."""

    def read() -> _Block | None:
        if (batch := next(batches, None)) is None:
            return None
        vectors = values_of(batch["vector"])
        lengths = _lengths(vectors)
        units = _unit(vectors, lengths) if cosine else vectors
        return _Block(values_of(batch["id"]), vectors, lengths, units)

    batches = iter(scan)
    coming = Background(read)
    try:
        while block := coming.result():
            coming = Background(read)
            yield block
    finally:
        coming.wait()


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
    block: Any,
    rough: Floats,
    first_query: int,
    first_row: int,
    best: _Best,
) -> None:
    queries, excluded, offsets, excluded_by_all = request
    row_ids, vectors, lengths = block
    for query in range(first_query, first_query + len(rough)):
        ids, scores, line = best.ids[query], best.scores[query], rough[query - first_query]
        for start in range(0, len(line), _STRIDE):
            full, part = best.counts[query] == len(ids), line[start : start + _STRIDE]
            bar = rough.dtype.type(scores[0] - margins[query] if full else -np.inf)
            below = 0
            for i in range(len(part)):
                below += part[i] < bar
            for i in range(len(part) if below < len(part) else 0):
                row = first_row + start + i
                if part[i] < bar or _has(excluded_by_all, row_ids[row]):
                    continue
                if _has(excluded[offsets[query] : offsets[query + 1]], row_ids[row]):
                    continue
                score = _dot(queries[query], vectors[row])
                if cosine and score:
                    score /= query_lengths[query] * lengths[row]
                score = -np.inf if np.isnan(score) else score  # float64 values may overflow
                count = _offer(
                    ids, scores, best.counts[query], row_ids[row], rough.dtype.type(score)
                )
                best.counts[query] = count
