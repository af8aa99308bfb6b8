"""An iterator of batches that announces each one's ids before it is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from emberstore._base import checks

Item = TypeVar("Item")


def prefetched(
    batches: Iterable[Item], ids_of: Callable[[Item], Any], depth: int = 4
) -> Iterator[Item]:
    """The same batches in the same order, with the ids of the next `depth` already announced.

    `ids_of(batch)` gives `{table: ids}`, a pair `(table, ids)`, or several such pairs. If
    `batches` or `ids_of` raises, the batches before that one are still given first.
    """
    depth = checks.integer("depth", depth, 0)
    if not callable(ids_of):
        raise TypeError(f"ids_of must be a function of a batch, not {checks.show(ids_of)}")
    return _announcing(iter(batches), ids_of, depth)


def _announcing(
    batches: Iterator[Item], ids_of: Callable[[Item], Any], depth: int
) -> Iterator[Item]:
    waiting: deque[Item] = deque()
    try:
        for batch in batches:
            for table, ids in _pairs(ids_of(batch)):
                table.prefetch(ids)
            waiting.append(batch)
            if len(waiting) > depth:
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    while waiting:
        yield waiting.popleft()


def _pairs(given: Any) -> list[tuple[Any, Any]]:
    def is_pair(item: Any) -> bool:
        # A layer or a sharded table may stand for a Table, and each has this method.
        return isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "prefetch")

    if is_pair(given):
        return [given]
    items = given.items() if isinstance(given, Mapping) else given
    pairs = list(items) if isinstance(items, Iterable) else [items]
    if not all(map(is_pair, pairs)):
        raise TypeError(
            "ids_of must return {table: ids}, a pair (table, ids) or several such pairs, "
            f"not {checks.show(given)}"
        )
    return pairs
