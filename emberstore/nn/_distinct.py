"""Reads for a device: the distinct rows as they are stored, and what expands them, as one parcel.

Tables whose rows are alike form a block, which the device handles with one operation. The parcel
also says in which order to sum each id's gradients: in input order, but in pieces of `PIECE`
entries whose sums are then added in turn. One thread would take too long over a hot id's thousands.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.arrays import MAX_BATCH, Ragged
from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Floats, Ints
from emberstore.cache.batch import Batch, Pooling
from emberstore.cache.simd import LINE_BYTES
from emberstore.nn import _reads, _sharded
from emberstore.nn._gradients import Gradient
from emberstore.nn._link import FROZEN, TRAIN, Link
from emberstore.nn._request import IdRequest
from emberstore.store import multi_table, peek
from emberstore.tiers.table import Grouped

PIECE = 64

_INDEX, _BYTE = np.dtype(np.int32), np.dtype(np.uint8)
_NO_OFFSETS = np.empty(0, np.int64)


class Section(NamedTuple):
    """Where an array lies in a parcel."""

    start: int
    stop: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def within(self, parcel: Bytes) -> Any:
        return np.ndarray(self.shape, self.dtype, parcel, self.start)


class Part:
    """The reads of one table that share a lookup."""

    def __init__(self, link: Link, positions: list[int], reads: Sequence[_reads.Wanted]) -> None:
        self.link, self.positions = link, positions
        self.requests = [reads[position][1] for position in positions]
        self.use, self.observe = reads[positions[0]][2], self.requests[0].observe
        self.settings = peek.settings_of(link.table)
        whole = self.requests[0] if len(positions) == 1 else IdRequest.joined(self.requests)
        self.batch, self.results, self.bags = Batch.of(whole.ids), whole.size, None
        if whole.offsets is not None:
            ragged, padding = (
                Ragged(whole.ids, whole.offsets, whole.weights),
                self.settings.padding_id,
            )
            with multi_table.naming(link.name) if len(reads) > 1 else contextlib.nullcontext():
                self.bags = multi_table.checked_pooling(ragged, whole.mode, link.dtype, padding)
        self.divides = whole.mode != "sum"
        self.rows = self.entries = self.vectors = slice(0)  # its places in its block

    def gradient(self, sums: Floats, of_reads: Sequence[int]) -> Gradient:
        """The gradient of the reads at some of the positions, given the block's sums."""
        ids, values = self.batch.distinct, sums[self.rows]
        if len(of_reads) < len(self.positions):  # An unused result must not step its rows.
            chosen = [self.requests[self.positions.index(position)].ids for position in of_reads]
            is_used = np.isin(ids, np.concatenate(chosen))
            ids, values = ids[is_used], values[is_used]
        return Gradient(IdRequest(ids, ids.shape, observe=self.observe), values)


class Block:
    """Parts with the same dim and precision, which all have bags or all have none."""

    def __init__(self, parts: list[Part]) -> None:
        first = parts[0]
        self.parts, self.pools, self.learns = parts, first.bags is not None, first.use.learns
        self.layout, self.dtype = first.settings.layout, first.link.dtype
        self.rows = self.entries = self.vectors = 0
        for part in parts:
            part.rows = slice(self.rows, rows := self.rows + len(part.batch.distinct))
            part.entries = slice(self.entries, entries := self.entries + len(part.batch.ids))
            part.vectors = slice(self.vectors, vectors := self.vectors + part.results)
            self.rows, self.entries, self.vectors = rows, entries, vectors
        if (most := max(self.entries, self.vectors)) > MAX_BATCH:
            raise ValueError(
                f"the features have {most} entries; one call takes {MAX_BATCH} at most"
            )
        self.pieces = 0  # how many sums the first level has, once they are planned
        self.sections: dict[str, Section] = {}

    def arrays(self, *, reading: bool, summing: bool) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """The type and shape of each array that this block needs in the parcel."""
        weighs = any(part.bags and len(part.bags.weights) for part in self.parts)
        divides = any(part.divides for part in self.parts)
        wanted: dict[str, tuple[Any, tuple[int, ...]]] = {}
        if reading:
            wanted["stored"] = _BYTE, (self.rows, self.layout.stored_vector.itemsize)
            wanted["index"] = _INDEX, (self.entries,)
            if self.pools:
                wanted["offsets"] = _INDEX, (self.vectors + 1,)
            if weighs:
                wanted["weights"] = self.dtype, (self.entries,)
            if divides:
                wanted["divisors"] = self.dtype, (self.vectors, 1)
        if summing and self.learns:
            wanted["members"] = _INDEX, (self.entries,)
            wanted["pieces"] = _INDEX, (self.rows + self.entries // PIECE + 1,)
            wanted["first_pieces"] = _INDEX, (self.rows + 1,)
            if weighs or divides:
                wanted["factors"] = self.dtype, (self.entries,)
        return wanted

    def write_index(self, arrays: dict[str, Any]) -> None:
        for part in self.parts:
            np.add(part.batch.groups, part.rows.start, out=arrays["index"][part.entries])
            if (bags := part.bags) is None:
                continue
            ends = arrays["offsets"][part.vectors.start : part.vectors.stop + 1]
            np.add(bags.offsets, part.entries.start, out=ends, casting="unsafe")
            if "weights" in arrays:
                arrays["weights"][part.entries] = bags.weights if len(bags.weights) else 1
            if "divisors" in arrays:  # A bag whose divisor is 0 is zeros.
                arrays["divisors"][part.vectors, 0] = np.where(bags.divisors, bags.divisors, np.inf)

    def write_order(self, arrays: dict[str, Any]) -> None:
        none = np.empty(0, self.dtype)
        members, factors = arrays["members"], arrays.get("factors", none)
        pieces, firsts, count = arrays["pieces"], arrays["first_pieces"], 0
        for part in self.parts:
            batch, cursors = part.batch, np.empty(len(part.batch.distinct), _INDEX)
            count = _cut(
                batch.sightings, part.entries.start, cursors, firsts[part.rows], pieces, count
            )
            bags = part.bags or Pooling(_NO_OFFSETS, none, none)
            _list_members(batch.groups, *bags, part.vectors.start, cursors, members, factors)
        self.pieces, firsts[-1], pieces[count:] = count, count, self.entries


class Plan:
    """The parcel of some reads. Making it changes nothing, and waits for no table.

    Without `reading` it has only what sums gradients, and without `summing` all else.
    """

    def __init__(self, reads: Sequence[_reads.Wanted], *, reading: bool, summing: bool) -> None:
        self.size_bytes, self._attached = 0, list[tuple[Section, Any]]()
        alike: dict[object, list[Part]] = {}
        self._lookups: list[list[Part]] = []
        with _sharded.sharing_refusal(link.store for link, _, _ in reads if reading):
            for _, call in _reads.lookups_for(reads):
                self._lookups.append([Part(link, each, reads) for link, each in call.items()])
                for part in self._lookups[-1]:
                    kind = part.link.dim, part.settings.dtype, part.bags is None, part.use.learns
                    alike.setdefault(kind, []).append(part)
            self.blocks = [*map(Block, alike.values())]
        for block in self.blocks:
            wanted = block.arrays(reading=reading, summing=summing)
            block.sections = {name: self._section(*form) for name, form in wanted.items()}

    def attach(self, array: Any) -> Section:
        """Have one more array travel in the parcel."""
        self._attached.append((section := self._section(array.dtype, array.shape), array))
        return section

    def fill(self, parcel: Bytes) -> None:
        """Write the parcel. The tables come last, since a step may still be at work on them."""
        rooms: dict[Part, Bytes] = {}
        for section, array in self._attached:
            section.within(parcel)[...] = array
        for block in self.blocks:
            arrays = {name: section.within(parcel) for name, section in block.sections.items()}
            if "members" in arrays:
                block.write_order(arrays)
            if "stored" in arrays:
                block.write_index(arrays)
                rooms |= {part: arrays["stored"][part.rows] for part in block.parts}
        for parts in self._lookups if rooms else ():
            _look_up(parts, rooms)

    def _section(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Section:
        start = -(-self.size_bytes // LINE_BYTES) * LINE_BYTES
        self.size_bytes = start + math.prod(shape) * dtype.itemsize
        return Section(start, self.size_bytes, dtype, shape)


def _look_up(parts: list[Part], rooms: dict[Part, Bytes]) -> None:
    first, wanted = parts[0], {}
    for part in parts:
        if part.use is TRAIN:
            part.link.begin_pass()
        grouped = Grouped(part.batch, rooms[part])
        wanted[part.link.name] = multi_table.DistinctRows(grouped, part.settings.dtype)
    store: Any = first.link.store
    found, train = first.requests[0].found, first.use is TRAIN and first.observe
    answers = store.lookup(wanted, train=train, return_found=found is not None)
    if found is not None:
        found[:] = answers[first.link.name][1]
    for part in parts if first.use is FROZEN and first.observe else ():
        part.link.table.touch(part.batch.distinct)


@kernel
def _cut(sightings: Ints, start: int, cursors: Any, firsts: Any, pieces: Any, count: int) -> int:
    """Note where each id's entries and pieces start. Returns the number of pieces so far."""
    for group in range(len(sightings)):
        cursors[group], firsts[group], pieces[count] = start, count, start
        count, stop = count + 1, start + sightings[group]
        while start + PIECE < stop:
            start += PIECE
            pieces[count] = start
            count += 1
        start = stop
    return count


@kernel
def _list_members(
    groups: Any,
    offsets: Ints,
    weights: Floats,
    divisors: Floats,
    first: int,
    cursors: Any,
    members: Any,
    factors: Floats,
) -> None:
    """For each id in turn, list the vectors that it went into, and with which factors."""
    bag = 0
    for i in range(len(groups)):
        while len(offsets) and offsets[bag + 1] <= i:
            bag += 1
        group = np.uint32(groups[i])
        place = np.uint32(cursors[group])
        members[place], cursors[group] = first + (bag if len(offsets) else i), place + 1
        if len(factors):
            divisor = divisors[bag]
            factors[place] = (weights[i] if len(weights) else 1) / divisor if divisor else 0
