"""Batches the reads of many layers into as few multi-table lookups as possible."""

from collections.abc import Sequence
from typing import Any

from emberstore._base.record import Floats
from emberstore.nn._link import FROZEN, TRAIN, Link, Use
from emberstore.nn._request import IdRequest
from emberstore.store.multi_table import Bags


def read_all(reads: Sequence[tuple[Link, IdRequest, Use]]) -> list[Floats]:
    """Return `Link.read` of each. Reads that share a lookup are all counted before admission."""
    if len(reads) == 1:
        link, request, use = reads[0]
        return [link.read(request, use)]
    calls: list[tuple[tuple[object, Use, str], dict[Link, list[int]]]] = []
    last: object = None
    for position, (link, request, use) in enumerate(reads):
        if (kind := (link.store, use, request.mode)) != last:  # An enum is slow to hash.
            last, call = kind, next((each for key, each in calls if key == kind), {})
            if not call:
                calls.append((kind, call))
        call.setdefault(link, []).append(position)
    results: list[Any] = [None] * len(reads)
    for (store, use, _), call in calls:
        found = _look_up(store, use, call, reads)
        for link, positions in call.items():
            vectors, start = found[link.name], 0
            for position in positions:
                request, part = reads[position][1], vectors
                if len(positions) > 1:
                    part = vectors[start : (start := start + request.size)]
                flat = len(request.shape) == 1
                results[position] = part if flat else part.reshape(*request.shape, link.dim)
    return results


def _look_up(
    store: Any, use: Use, call: dict[Link, list[int]], reads: Sequence[tuple[Link, IdRequest, Use]]
) -> dict[str, Floats]:
    """Make one lookup. `call` has the positions of each table's reads."""
    wanted = {}
    for link, positions in call.items():
        link.require_table()
        if use is TRAIN:
            link.begin_pass()
        if len(positions) == 1:
            wanted[link.name] = reads[positions[0]][1].for_store()
        else:
            wanted[link.name] = IdRequest.joined([reads[p][1] for p in positions]).for_store()
    found: dict[str, Floats] = store.lookup(wanted, train=use is TRAIN)
    for link in call if use is FROZEN else ():
        ids = wanted[link.name]
        link.table.touch(ids.ids if isinstance(ids, Bags) else ids)
    return found
