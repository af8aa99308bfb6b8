"""Lookups and updates of several tables as one call: if one is refused, no table changes.

The caller has sole use of all the tables, which are distinct and of one store.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from emberstore._base.record import Floats, Ints
from emberstore.cache.bags import Bags
from emberstore.cache.batch import Batch
from emberstore.tiers.table import TieredTable

Result = TypeVar("Result")

# With fewer ids for each table, threads spend longer passing the GIL round than they save.
_MIN_IDS_FOR_THREADS = 512


class Request(NamedTuple):
    table: TieredTable
    ids: Ints
    bags: Bags | None
    grads: Any = None
    batch: Batch | None = None  # the ids of a lookup, if they are grouped already


def lookup(
    requests: Sequence[Request], now: int | None, ready: Callable[[], object] = lambda: None
) -> list[Floats]:
    """`ready` is called before the first change, and may still refuse it by raising."""
    with _trimming(requests):
        begun = _each(requests, lambda _, r: r.table.begin_lookup(r.ids, now, r.batch))
        ready()
        with requests[0].table.tiers.health.changing:
            return _each(requests, lambda i, r: r.table.finish_lookup(begun[i], r.bags))


def update(
    requests: Sequence[Request], now: int, confirm: Callable[[], bool] = lambda: True
) -> None:
    """`confirm` is asked once every step has succeeded. If it says no, they are undone."""
    with _trimming(requests):
        steps = _each(requests, lambda _, r: r.table.begin_update(r.ids, r.grads, now, r.bags))
        with requests[0].table.tiers.health.changing:
            finite = _each(requests, lambda i, _: steps[i].run())
            accepted = all(finite) and confirm()
            for request, step in zip(requests, steps, strict=True):
                request.table.finish_update(step, accepted=accepted)
    if not all(finite):
        with naming(requests[finite.index(False)].table.state.name):
            steps[finite.index(False)].refuse()


@contextlib.contextmanager
def naming(table: str) -> Iterator[None]:
    """Say which table a refusal is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        _name(error, table)
        raise


def _name(error: Exception, table: str) -> None:
    if type(error) in (TypeError, ValueError) and not str(error).startswith(f"table {table!r}"):
        error.args = (f"table {table!r}: {error}",)


@contextlib.contextmanager
def _trimming(requests: Sequence[Request]) -> Iterator[None]:
    try:
        yield
    finally:
        for request in requests:
            request.table.trim()


def _each(requests: Sequence[Request], work: Callable[[int, Request], Result]) -> list[Result]:
    """Call `work` for each request. Every call has ended before the first error is raised."""
    outcomes: list[Any] = [None] * len(requests)

    def attempt(start: int, stop: int) -> None:
        for i in range(start, stop):
            try:
                outcomes[i] = work(i, requests[i])
            except Exception as error:
                _name(error, requests[i].table.state.name)
                outcomes[i] = error

    disk = requests[0].table.tiers.cold.disk
    ids = sum(len(request.ids) for request in requests)
    # A paced call's threads are counted by each table for itself, so tables then go one by one.
    if ids < _MIN_IDS_FOR_THREADS * len(requests) or disk.resources.paced:
        attempt(0, len(requests))
    else:
        with disk.health.changing:  # Ctrl-C here would leave helpers at work without the locks
            disk.workers.split(attempt, len(requests), 1)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
