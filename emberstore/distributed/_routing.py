"""One rank's batch, as its distinct ids in the order of their owners."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import HEADER, Bools, Bytes, Floats, Ints
from emberstore.cache import parallel
from emberstore.cache.batch import Batch
from emberstore.cache.simd import CELL_TYPES
from emberstore.format.shards import owners
from emberstore.store.multi_table import TableCall


class Answer(NamedTuple):
    vectors: Floats
    found: Bools


class Route(NamedTuple):
    batch: Batch
    ids: Ints  # distinct, rank after rank
    counts: Any  # how often the batch has each of them, as int32
    places: Ints  # where each of `batch.distinct` is in `ids`
    bounds: list[int]  # where each rank's ids start, and the last one's end

    @classmethod
    def of(cls, ids: Ints, world_size: int) -> Self:
        return cls.of_batch(Batch.of(ids), world_size)

    @classmethod
    def of_batch(cls, batch: Batch, world_size: int) -> Self:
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

    def spread(self, call: TableCall, replies: Sequence[list[Bytes]], vectors: Floats) -> Answer:
        """Fill in a vector for each id or bag of the batch.

        An owner replies with stored vectors, which of them it found, and the fallback row's or
        nothing.
        """
        settings, start = call.table.state.settings, HEADER.itemsize
        size = settings.layout.stored_vector.itemsize
        sent, flags, fallbacks = zip(*replies, strict=True)
        found, fallback = np.concatenate(flags).view(np.bool_), np.concatenate(fallbacks)
        # These are laid out as a cache's rows, so that its kernels give the bits of one store.
        rows = np.empty((len(self.ids), start + size), np.uint8)
        for (part,), reply in zip(self.parts(rows), sent, strict=True):
            part[:, start:] = reply.reshape(-1, size)
        if len(fallback):
            rows[~found & (self.ids != settings.padding_id), start:] = fallback
        cells, workers = rows.view(CELL_TYPES[settings.dtype]), call.table.runtime.workers
        parallel.gather(workers, cells, self.places, self.batch, call.bags, vectors)
        return Answer(vectors, found[self.places][self.batch.groups])

    def summed(self, call: TableCall) -> tuple[Floats, bool]:
        """The gradient of each of `ids`, and whether all of them are finite."""
        if call.grads is None:
            return np.empty((0, call.table.state.settings.dim), call.table.dtype), True
        grouped = self.batch.gradients(call.grads, call.bags)
        return parallel.sum_groups(call.table.runtime.workers, grouped, self.places)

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

    def once_each(self) -> Batch:
        """Each rank has sent its ids once already, and its update will have the same."""
        return self

    def members(self, offsets: Ints | None = None) -> tuple[Any, Any]:
        sizes = np.bincount(self.groups, minlength=len(self.distinct))
        return Batch(*self._replace(sightings=sizes)).members(offsets)


@kernel
def _arrange(
    distinct: Ints, sightings: Ints, ranks: Any, cursors: Ints, ids: Ints, counts: Any, places: Ints
) -> None:
    for i in range(len(distinct)):
        place = places[i] = cursors[ranks[i]]
        cursors[ranks[i]] += 1
        ids[place], counts[place] = distinct[i], sightings[i]
