"""Several reads at once, with one call for all those that ask the same of one table."""

from collections.abc import Sequence

from emberstore._record import Floats
from emberstore.nn._link import Link, Use
from emberstore.nn._request import Request


def read_all(reads: Sequence[tuple[Link, Request, Use]]) -> list[Floats]:
    """What `Link.read` gives for each. Joined reads are counted together before any admission."""
    alike: dict[tuple[Link, Use, str], list[int]] = {}
    for position, (link, request, use) in enumerate(reads):
        alike.setdefault((link, use, request.mode), []).append(position)
    results: dict[int, Floats] = {}
    for (link, use, _), positions in alike.items():
        requests = [reads[position][1] for position in positions]
        whole = requests[0] if len(requests) == 1 else Request.joined(requests)
        vectors, start = link.read(whole, use).reshape(-1, link.dim), 0
        for position, request in zip(positions, requests, strict=True):
            part = vectors[start : start + request.size]
            results[position] = part.reshape(*request.shape, link.dim)
            start += request.size
    return [results[position] for position in range(len(reads))]
