"""Batches the reads of many layers into as few multi-table lookups as possible."""

from collections.abc import Sequence

from emberstore._base.record import Floats
from emberstore.nn._link import Link, Use
from emberstore.nn._request import IdRequest


def read_all(reads: Sequence[tuple[Link, IdRequest, Use]]) -> list[Floats]:
    """Return `Link.read` of each. Reads that share a lookup are all counted before admission."""
    if len(reads) == 1:
        link, request, use = reads[0]
        return [link.read(request, use)]
    calls: dict[tuple[object, Use, str], dict[Link, list[int]]] = {}
    for position, (link, request, use) in enumerate(reads):
        call = calls.setdefault((link.table.store, use, request.mode), {})
        call.setdefault(link, []).append(position)
    results: dict[int, Floats] = {}
    for (_, use, _), call in calls.items():
        joined = {link: IdRequest.joined([reads[p][1] for p in call[link]]) for link in call}
        for link, vectors in _read_multi_table(joined, use).items():
            start = 0
            for position in call[link]:
                request = reads[position][1]
                part = vectors[start : start + request.size]
                results[position] = part.reshape(*request.shape, link.dim)
                start += request.size
    return [results[position] for position in range(len(reads))]


def _read_multi_table(requests: dict[Link, IdRequest], use: Use) -> dict[Link, Floats]:
    """Make one lookup. The tables must be in the same store."""
    for link in requests:
        link.require_table()
        if use is Use.TRAIN:
            link.begin_pass()
    store = next(iter(requests)).table.store
    wanted = {link.table.name: request.for_store() for link, request in requests.items()}
    found = store.lookup(wanted, train=use is Use.TRAIN)
    if use is Use.FROZEN:
        for link, request in requests.items():
            link.table.touch(request.ids)
    return {link: found[link.table.name] for link in requests}
