"""Batches the reads of many layers into as few multi-table lookups as possible."""

from collections.abc import Sequence
from typing import Any

from emberstore._base.record import Floats
from emberstore.nn._link import FROZEN, TRAIN, Link, Use
from emberstore.nn._request import IdRequest
from emberstore.store import peek
from emberstore.store.multi_table import Bags

Wanted = tuple[Link, IdRequest, Use]
_Call = tuple[tuple[object, Use, str, bool], dict[Link, list[int]]]


def read_all(reads: Sequence[Wanted], entries: dict[int, Any]) -> list[Floats]:
    """Return `Link.read` of each. Reads that share a lookup are all counted before admission.

    Only a lone read may ask for `found`. The positions in `entries` get their `Link.entries`,
    before a later lookup can admit an id that they read as zeros.
    """
    if len(reads) == 1:
        link, request, use = reads[0]
        vectors = link.read(request, use)
        if entries:
            entries[0] = link.entries(request)
        return [vectors]
    results: list[Any] = [None] * len(reads)
    for (store, use, _, observe), call in lookups_for(reads):
        found = _look_up(store, use, observe, call, reads)
        for link, positions in call.items():
            for position in sorted(entries.keys() & positions) if entries else ():
                entries[position] = link.entries(reads[position][1])
            vectors, start = found[link.name], 0
            if len(positions) == 1 and len(reads[positions[0]][1].shape) == 1:
                results[positions[0]] = vectors
                continue
            for position in positions:
                request = reads[position][1]
                part = vectors[start : (start := start + request.size)]
                results[position] = part.reshape(*request.shape, link.dim)
    return results


def lookups_for(reads: Sequence[Wanted]) -> list[_Call]:
    """Each lookup's store, use, mode and `observe`, and the positions of its tables' reads."""
    calls: list[_Call] = []
    last: object = None
    for position, (link, request, use) in enumerate(reads):
        # This is no key of a dict, since an enum is slow to hash.
        if (kind := (link.store, use, request.mode, request.observe)) != last:
            last, call = kind, next((each for key, each in calls if key == kind), {})
            if not call:
                calls.append((kind, call))
        call.setdefault(link, []).append(position)
    return calls


def _look_up(
    store: Any,
    use: Use,
    observe: bool,
    call: dict[Link, list[int]],
    reads: Sequence[Wanted],
) -> dict[str, Floats]:
    """Make one lookup. `call` has the positions of each table's reads."""
    peek.require_live(store, [link.table for link in call])
    wanted = {}
    for link, positions in call.items():
        if use is TRAIN:
            link.begin_pass()
        if len(positions) == 1:
            wanted[link.name] = reads[positions[0]][1].for_store()
        else:
            wanted[link.name] = IdRequest.joined([reads[p][1] for p in positions]).for_store()
    found: dict[str, Floats] = store.lookup(wanted, train=use is TRAIN and observe)
    for link in call if use is FROZEN and observe else ():
        ids = wanted[link.name]
        link.table.touch(ids.ids if isinstance(ids, Bags) else ids)
    return found
