"""One rank's batch, as its distinct ids in the order of their owners."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from emberstore._base.intrinsics import address
from emberstore._base.jit import kernel
from emberstore._base.record import HEADER, Bytes, Floats, Ints
from emberstore._base.threads import Workers
from emberstore.cache import simd
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.cache.kernels import ROWS_AHEAD, Gradients
from emberstore.format.shards import owners
from emberstore.tiers import compute
from emberstore.tiers.table import TieredTable


class Route(NamedTuple):
    batch: Batch
    ids: Ints  # distinct, rank after rank
    counts: Any  # how often the batch has each of them, as int32
    places: Ints  # where each of `batch.distinct` is in `ids`
    bounds: list[int]  # where each rank's ids start, and the last one's end

    @classmethod
    def of(cls, ids: Ints, world_size: int) -> Self:
        batch = Batch.of(ids)
        ranks, size = owners(batch.distinct, world_size), len(batch.distinct)
        bounds = np.append(0, np.bincount(ranks, minlength=world_size).cumsum())
        ids, places = np.empty((2, size), np.int64)
        counts = np.empty(size, np.int32)
        _arrange(batch.distinct, batch.sightings, ranks, bounds.copy(), ids, counts, places)
        return cls(batch, ids, counts, places, bounds.tolist())

    def parts(self, *arrays: Any) -> list[list[Any]]:
        """For each rank, its part of each array that runs beside `ids`."""
        ranges = zip(self.bounds, self.bounds[1:], strict=False)
        return [[array[start:stop] for array in arrays] for start, stop in ranges]

    def spread(self, table: TieredTable, replies: Sequence[Bytes], bags: Bags | None) -> Floats:
        """A vector for each id or bag of the batch, from each owner's vectors."""
        dim, dtype = table.state.settings.dim, table.dtype
        # Laid out as a cache's rows, so that its kernels give the bits that one store would.
        cells = np.empty((len(self.ids), HEADER.itemsize // dtype.itemsize + dim), dtype)
        for (part,), reply in zip(self.parts(cells), replies, strict=True):
            part[:, -dim:] = reply.view(dtype).reshape(-1, dim)
        if bags is None:
            return compute.gather(_workers(table), cells, self.places, self.batch, dim)
        return compute.pool(_workers(table), cells, self.places, self.batch, bags, dim)

    def summed(self, table: TieredTable, grads: Floats, bags: Bags | None) -> tuple[Floats, bool]:
        """The gradient of each of `ids`, and whether all of them are finite."""
        if bags is None:
            grouped = Gradients(grads, *self.batch.members(), np.empty(0, grads.dtype))
        else:
            grouped = bags.gradients(self.batch, grads)
        sums = np.empty((len(self.ids), grads.shape[1]), grads.dtype)
        finite = _workers(table).split(
            lambda start, stop: _sum_groups(grouped, self.places, sums, start, stop),
            len(sums),
            compute.part_size(grads.shape[1] * grads.itemsize),
        )
        return sums, all(finite)

    def last_of_each(self, values: Floats) -> Floats:
        """For each of `ids`, the value at its last position in the batch."""
        members, ends = self.batch.members()
        last = np.empty((len(self.ids), values.shape[1]), values.dtype)
        last[self.places] = values[members[ends - 1]]
        return last


class Counted(Batch):
    """Ids from all ranks, each of which stands for several sightings."""

    __slots__ = ()

    @classmethod
    def of_counts(cls, ids: Ints, counts: Any) -> Self:
        batch = Batch.of(ids)
        sightings = np.bincount(batch.groups, counts, len(batch.distinct)).astype(np.int64)
        return cls(*batch._replace(sightings=sightings))

    def members(self, offsets: Ints | None = None) -> tuple[Any, Any]:
        sizes = np.bincount(self.groups, minlength=len(self.distinct))
        return Batch(*self._replace(sightings=sizes)).members(offsets)


def _workers(table: TieredTable) -> Workers:
    return table.tiers.cold.disk.workers


@kernel
def _arrange(
    distinct: Ints, sightings: Ints, ranks: Any, cursors: Ints, ids: Ints, counts: Any, places: Ints
) -> None:
    for i in range(len(distinct)):
        place = places[i] = cursors[ranks[i]]
        cursors[ranks[i]] += 1
        ids[place], counts[place] = distinct[i], sightings[i]


@kernel
def _sum_groups(grads: Gradients, places: Ints, sums: Floats, start: int, stop: int) -> bool:
    values, members, ends, scales = grads
    dim, finite = values.shape[1], True
    for group in range(start, stop):
        total, first = address(sums, places[group]), ends[group - 1] if group else 0
        if len(scales):
            simd.clear(total, dim, values)
        for member in range(first, ends[group]):
            if member + 2 * ROWS_AHEAD < len(members):
                coming = address(values, members[member + 2 * ROWS_AHEAD])
                simd.prefetch_span(coming, dim * values.itemsize)
            source = address(values, members[member])
            if len(scales):
                simd.add_scaled(total, source, scales[member], dim, values)
            elif member == first:
                simd.copy(total, source, dim, values)
            else:
                simd.add(total, source, dim, values)
        finite &= simd.all_finite(total, dim, values)
    return finite
