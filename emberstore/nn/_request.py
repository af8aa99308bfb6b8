"""What a layer asks of a table: each form of ids and bags, checked and brought to one form."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from emberstore._base import checks
from emberstore._base.arrays import as_bags, as_ids, as_reals
from emberstore._base.record import Bools, Floats, Ints
from emberstore.store.multi_table import Bags

MODES = ("sum", "mean", "sqrtn")


def checked_mode(mode: object) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {checks.show(mode)}")
    return mode


class IdRequest(NamedTuple):
    """Ids, alone or in bags. It owns its arrays, so the caller may reuse those it was made from.

    The result has the shape `shape + (dim,)`.
    """

    ids: Ints  # flat
    shape: tuple[int, ...]
    offsets: Ints | None = None  # one more than there are bags; None if each id stands alone
    weights: Floats | None = None  # flat, in float64
    mode: str = "sum"
    order: Ints | None = None  # where each entry was in the caller's input, if they were sorted
    observe: bool = True  # whether a training read counts, admits and marks the ids as used
    found: Bools | None = None  # if it is asked for, the read notes here which ids had a row

    @classmethod
    def of_ids(cls, ids: Any) -> Self:
        return cls(*as_ids(ids))

    @classmethod
    def of_offsets(cls, ids: Any, offsets: Any, weights: Any, mode: str) -> Self:
        """Flat ids, and offsets that run from 0 to their number."""
        bags = as_bags(ids, offsets, weights)
        owned = None if weights is None else bags.weights_in(np.dtype(np.float64)).copy()
        return cls(bags.ids, (len(bags.offsets) - 1,), bags.offsets, owned, checked_mode(mode))

    @classmethod
    def of_starts(cls, ids: Any, starts: Any, weights: Any, mode: str) -> Self:
        """Flat ids, and where each bag starts. The last bag runs to the end."""
        starts, count = _flat(starts, "offsets"), np.size(ids)
        if len(starts) and starts[-1] > count:
            raise ValueError(f"offsets[{len(starts) - 1}] is {starts[-1]}, beyond the {count} ids")
        return cls.of_offsets(ids, np.append(starts, count), weights, mode)

    @classmethod
    def of_lengths(cls, ids: Any, lengths: Any, weights: Any, mode: str) -> Self:
        lengths, count = _flat(lengths, "lengths"), np.size(ids)
        if lengths.min(initial=0) < 0:
            raise ValueError(f"lengths[{lengths.argmin()}] is {lengths.min()}, below 0")
        if lengths.sum() != count:
            raise ValueError(f"lengths add up to {lengths.sum()}, but there are {count} ids")
        return cls.of_offsets(ids, np.append(0, lengths.cumsum()), weights, mode)

    @classmethod
    def of_padded(cls, ids: Any, weights: Any, mode: str) -> Self:
        """Bags along the last axis. The table's `padding_id` fills the short ones."""
        flat, shape = as_ids(ids)
        if len(shape) < 2:
            raise ValueError(
                f"ids of shape {shape} need offsets, or a second dimension for a bag in each row"
            )
        if weights is not None:
            weights = as_reals(weights, "weights", np.dtype(np.float64))
            if weights.shape != shape:
                raise ValueError(f"weights has shape {weights.shape}, but the ids have {shape}")
            weights = weights.reshape(-1)
        offsets = np.arange(np.prod(shape[:-1]) + 1) * shape[-1]
        return cls.of_offsets(flat, offsets, weights, mode)._replace(shape=shape[:-1])

    @classmethod
    def of_coordinates(cls, rows: Any, ids: Any, weights: Any, mode: str, bags: int) -> Self:
        """The entries of a COO matrix in any order: `rows` says which bag each id is in."""
        rows = _flat(rows, "rows")
        whole = cls.of_offsets(ids, [0, np.size(ids)], weights, mode)
        if len(rows) != len(whole.ids):
            raise ValueError(f"there are {len(rows)} row numbers for {len(whole.ids)} ids")
        if len(outside := rows[(rows < 0) | (rows >= bags)]):
            raise ValueError(f"the matrix has {bags} rows, but an entry in row {outside[0]}")
        order = rows.argsort(kind="stable")
        offsets = rows[order].searchsorted(np.arange(bags + 1))
        weights = None if whole.weights is None else whole.weights[order]
        return cls(whole.ids[order], (int(bags),), offsets, weights, mode, order)

    @classmethod
    def joined(cls, requests: Sequence[Self]) -> Self:
        """Concatenate requests of one mode. Among bags, a lone id becomes a bag of one."""
        if len(requests) == 1:
            return requests[0]._replace(shape=(requests[0].size,))
        ids, size = np.concatenate([r.ids for r in requests]), sum(r.size for r in requests)
        if all(r.offsets is None for r in requests):
            return cls(ids, (size,))
        offsets = np.append(0, np.concatenate([r.lengths for r in requests]).cumsum())
        weights = None
        if any(r.weights is not None for r in requests):
            weights = np.concatenate([r.weights_or_ones for r in requests])
        return cls(ids, (size,), offsets, weights, requests[0].mode)

    def with_options(self, observe: object, return_found: object) -> Self:
        """The request with the two options that every layer's call has."""
        if observe is True and return_found is False:
            return self
        found = np.zeros(len(self.ids), bool) if checks.flag("return_found", return_found) else None
        return self._replace(observe=checks.flag("observe", observe), found=found)

    def found_as_given(self) -> Bools:
        """After the read: `found` in the shape of lone ids, or flat in the caller's order."""
        assert self.found is not None
        if self.offsets is None:
            return self.found.reshape(self.shape)
        return self.found if self.order is None else self.found[self.order.argsort()]

    def for_store(self) -> Ints | Bags:
        """The request in the form that `Store.lookup` and `Store.update` take."""
        if self.offsets is None:
            return self.ids
        return Bags(self.ids, self.offsets, self.mode, self.weights)

    @property
    def size(self) -> int:
        """The number of vectors in the result."""
        return len(self.ids) if self.offsets is None else len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.ones(len(self.ids), np.int64) if self.offsets is None else np.diff(self.offsets)

    @property
    def bag_numbers(self) -> Ints:
        """Which vector of the result each entry goes into."""
        return np.arange(self.size).repeat(self.lengths)

    @property
    def weights_or_ones(self) -> Floats:
        return np.ones(len(self.ids)) if self.weights is None else self.weights


def _flat(values: Any, argument: str) -> Ints:
    flat, shape = as_ids(values, argument)
    if len(shape) != 1:
        raise ValueError(f"{argument} must be flat, not of shape {shape}")
    return flat
