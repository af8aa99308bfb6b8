"""The device's half of `nn/_distinct.py`: it expands and pools rows, and sums gradients by id.

All is done in plain operations whose order of summation is fixed, and none waits for the device.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emberstore.format.layout import RowLayout
from emberstore.format.precision import CODE_BITS
from emberstore.nn import _gradients
from emberstore.nn._distinct import Block, Part, Plan, Section
from emberstore.nn._gradients import Gradient
from emberstore.nn._link import Link, Use
from emberstore.nn._request import IdRequest
from emberstore.nn.torch._inputs import Input, to_numpy
from emberstore.nn.torch._transfers import channel_to
from emberstore.store import peek

_SUM, _MAX = 0, 2  # as `torch.embedding_bag` numbers its modes
_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int32", "int64", "float32", "float64")
}

Wanted = tuple[Link, Input, Use]


class Summed(NamedTuple):
    """A table's gradient, on its way to the host."""

    positions: list[int]  # of the reads that it is from
    gradient: Gradient
    wait: Callable[[], None]  # Call this before its values are read.


class Trip:
    """Some reads on their way to a device, and their gradients on the way back."""

    def __init__(self, reads: Sequence[Wanted], device: torch.device) -> None:
        self._reads, self._channel = reads, channel_to(device)
        self._plan: Plan | None = None
        self._parcel: Any = None
        self.offsets: dict[int, Tensor] = {}  # of the jagged results, by position

    def forward(
        self, dtypes: Sequence[torch.dtype], weighted: Sequence[int], *, summing: bool
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """As `_autograd.forward`. With `summing`, `backward` will need no upload of its own."""
        with contextlib.ExitStack() as stack:
            for store in {link.store for link, _, _ in self._reads if link.read_only}:
                stack.enter_context(peek.on_one_commit(store))
            plan = self._planned(reading=True, summing=summing)
            offsets, maxima = self._attach_to(plan)
            parcel = self._channel.upload(plan.size_bytes, plan.fill)
        if summing:
            self._plan, self._parcel = plan, parcel
        self.offsets = {i: _within(parcel, section).clone() for i, section in offsets.items()}
        results: list[Any] = [None] * len(self._reads)
        kept: dict[int, Tensor] = {}
        for block in plan.blocks:
            rows = _decoded(_within(parcel, block.sections["stored"]), block.layout)
            index = _within(parcel, block.sections["index"])
            vectors = _expanded(block, parcel, rows, index)
            positions = [i for part in block.parts for i in part.positions]
            if len(wanted := {dtypes[i] for i in positions}) == 1 and not maxima:
                vectors = vectors.to(wanted.pop())
            requests = [request for part in block.parts for request in part.requests]
            # These are no views to autograd, so the model may change each in place.
            pieces = vectors.unsafe_split_with_sizes([request.size for request in requests])
            start = 0
            for i, request, piece in zip(positions, requests, pieces, strict=True):
                entries, shape = slice(start, start := start + len(request.ids)), request.shape
                if i in weighted:
                    kept[i] = rows.index_select(0, index[entries])
                if bags := self._reads[i][1].maxima:
                    piece, kept[i] = _maxima(piece, *(_within(parcel, s) for s in maxima[i]))
                    shape = bags.shape
                if len(shape) != 1:
                    piece = torch.ops.aten._unsafe_view(piece, (*shape, block.layout.dim))
                results[i] = piece if piece.dtype is dtypes[i] else piece.to(dtypes[i])
        return results, kept

    def backward(
        self,
        of_rows: Mapping[int, Tensor],
        of_weights: Mapping[int, Tensor],
        kept: Mapping[int, Tensor],
    ) -> tuple[list[Summed], dict[int, Tensor]]:
        """The tables' and the weights' gradients, given by position those of the results."""
        blocks = self._blocks_of(of_rows) if of_rows else []
        sums = [self._summed(block, of_rows, kept) for block in blocks]
        products = [self._products(i, grad, kept[i]) for i, grad in of_weights.items()]
        if not (sums or products):
            return [], {}
        landed, wait = self._channel.download([*sums, *products])
        summed = []
        for block, values in zip(blocks, map(to_numpy, landed), strict=False):
            for part in block.parts:
                if used := [i for i in part.positions if i in of_rows]:
                    if len(used) < len(part.positions):
                        wait()
                    summed.append(Summed(used, part.gradient(values, used), wait))
        if products:
            wait()
        pairs = zip(of_weights, landed[len(sums) :], strict=True)
        return summed, {i: self._weight_gradient(i, each) for i, each in pairs}

    def _planned(self, *, reading: bool, summing: bool) -> Plan:
        wanted = [(link, given.request, use) for link, given, use in self._reads]
        return Plan(wanted, reading=reading, summing=summing)

    def _attach_to(self, plan: Plan) -> tuple[dict[int, Section], dict[int, list[Section]]]:
        """The offsets of jagged results, and the bags that are pooled by their maxima."""
        offsets, maxima = {}, {}
        for i, (link, given, _) in enumerate(self._reads):
            if given.offsets is not None and given.offsets.device != self._channel.device:
                offsets[i] = plan.attach(to_numpy(given.offsets))
            if given.maxima is not None:
                counted = _without(given.maxima, peek.settings_of(link.table).padding_id)
                maxima[i] = [*map(plan.attach, counted)]
        return offsets, maxima

    def _blocks_of(self, grads: Mapping[int, Tensor]) -> list[Block]:
        if self._plan is None:
            self._plan = plan = self._planned(reading=False, summing=True)
            self._parcel = self._channel.upload(plan.size_bytes, plan.fill)

        def has_gradient(part: Part) -> bool:
            return any(i in grads for i in part.positions)

        return [block for block in self._plan.blocks if any(map(has_gradient, block.parts))]

    def _summed(
        self, block: Block, grads: Mapping[int, Tensor], kept: Mapping[int, Tensor]
    ) -> Tensor:
        """The gradient of each of a block's rows."""
        dim, dtype, parcel, pieces = block.layout.dim, _TYPES[block.dtype], self._parcel, []
        for part in block.parts:
            for i, request in zip(part.positions, part.requests, strict=True):
                if (grad := grads.get(i)) is None:
                    pieces.append(parcel.new_zeros((request.size, dim), dtype=dtype))
                    continue
                grad = grad if grad.dim() == 2 else grad.reshape(-1, dim)
                is_max = self._reads[i][1].maxima is not None
                pieces.append(_spread(grad, kept[i], request.size) if is_max else grad)
        joined = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(dtype).contiguous()
        members, starts, factors = _arrays(parcel, block, "members", "pieces", "factors")
        sums = _bag_sums(joined, members, starts[: block.pieces + 1], factors)
        if block.pieces == block.rows:
            return sums
        in_turn = torch.arange(block.pieces, dtype=torch.int32, device=sums.device)
        return _bag_sums(sums, in_turn, _within(parcel, block.sections["first_pieces"]))

    def _products(self, position: int, grad: Tensor, entries: Tensor) -> Tensor:
        """Of each entry's vector with the gradient of its bag."""
        bags = torch.from_numpy(self._reads[position][1].request.bag_numbers).to(grad.device)
        of_bags = grad.reshape(-1, entries.shape[1]).index_select(0, bags)
        return (entries * of_bags).sum(1, dtype=torch.float64)

    def _weight_gradient(self, position: int, products: Tensor) -> Tensor:
        link, (request, _, weights, _, _), _ = self._reads[position]
        assert weights is not None
        padding = peek.settings_of(link.table).padding_id
        flat = _gradients.from_products(request, to_numpy(products), padding, link.dtype)
        return torch.from_numpy(flat).to(weights).view(weights.shape)


def _within(parcel: Tensor, section: Section) -> Tensor:
    array = parcel[section.start : section.stop].view(_TYPES[section.dtype])
    return array if len(section.shape) == 1 else array.view(section.shape)


def _arrays(parcel: Tensor, block: Block, *names: str) -> list[Any]:
    """None stands for one that the block does without."""
    return [_within(parcel, s) if (s := block.sections.get(name)) else None for name in names]


def _decoded(stored: Tensor, layout: RowLayout) -> Tensor:
    """Stored vectors as floats, with the bits that `precision.decode` gives."""
    if layout.dtype not in CODE_BITS:
        values = stored.view(getattr(torch, layout.dtype))
        return values if values.itemsize > 2 else values.float()
    codes = stored[:, : layout.stored_vector["codes"].itemsize]
    if layout.dtype == "int4":
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)[:, : layout.dim]
    ends = stored.view(torch.float16)[:, -2:].float()  # the scale and the bias
    return torch.addcmul(ends[:, 1:], codes.float(), ends[:, :1])


def _expanded(block: Block, parcel: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    if not block.pools:
        return rows.index_select(0, index)
    offsets, weights, divisors = _arrays(parcel, block, "offsets", "weights", "divisors")
    sums = _bag_sums(rows, index, offsets, weights)
    return sums if divisors is None else sums.div_(divisors)


def _bag_sums(rows: Tensor, index: Any, offsets: Any, factors: Any = None) -> Tensor:
    """One thread adds up each value of a bag, in the order of `index`."""
    if not len(index):
        return rows.new_zeros((len(offsets) - 1, rows.shape[1]))
    return torch.embedding_bag(rows, index, offsets, False, _SUM, False, factors, True)[0]


def _without(bags: IdRequest, padding_id: int | None) -> tuple[Any, Any]:
    """The entries that are not padding, and the offsets of the bags among those."""
    assert bags.offsets is not None
    entries = np.flatnonzero(bags.ids != padding_id)
    return entries.astype(np.int32), entries.searchsorted(bags.offsets).astype(np.int32)


def _maxima(entries: Tensor, counted: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """As `_maxima.pool`, but an empty bag's maxima come from the entry after the last."""
    if not len(counted):
        zeros = entries.new_zeros((len(offsets) - 1, entries.shape[1]))
        return zeros, torch.full_like(zeros, len(entries), dtype=torch.int64)
    pooled, *_, winners = torch.embedding_bag(
        entries, counted, offsets, False, _MAX, False, None, True
    )
    return pooled, winners.long().masked_fill_(offsets.diff()[:, None] == 0, len(entries))


def _spread(grads: Tensor, winners: Tensor, entries: int) -> Tensor:
    return grads.new_zeros((entries + 1, grads.shape[1])).scatter_(0, winners, grads)[:-1]
