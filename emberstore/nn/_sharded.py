"""What layers do differently over a sharded store: the ranks' gradients are averaged.

A sharded store is recognized by its methods, since importing its package would import PyTorch.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeGuard, TypeVar, cast

from emberstore._base.record import Floats, Ints
from emberstore.nn._gradients import Gradient, as_update
from emberstore.nn._request import IdRequest

Result = TypeVar("Result")


class Sharded(Protocol):
    """All three methods are collective. None stands for a rank that has no gradient for a table."""

    def _update_with_mean(
        self, updates: Mapping[str, tuple[Any, Any] | None], observe: bool
    ) -> None: ...

    def _mean_gradient(
        self, name: str, update: tuple[Any, Any] | None
    ) -> tuple[Ints, Floats] | None: ...

    def _sharing_errors(self) -> contextlib.AbstractContextManager[object]: ...


def is_sharded(store: object) -> TypeGuard[Sharded]:
    return hasattr(store, "_update_with_mean")


def update(store: Sharded, gradients: Mapping[str, Gradient | None], observe: bool) -> None:
    """The step marks its rows as used only if all ranks say `observe`."""
    store._update_with_mean({name: as_update(each) for name, each in gradients.items()}, observe)


def mean(store: Sharded, name: str, gradient: Gradient | None) -> Gradient | None:
    found = store._mean_gradient(name, as_update(gradient))
    return found and Gradient(IdRequest(found[0], found[0].shape), found[1])


def sharing_errors(stores: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """A block whose error on one rank is raised on all, if any of the stores is sharded."""
    sharded = next(filter(is_sharded, stores), None)
    return sharded._sharing_errors() if sharded else contextlib.nullcontext()


@contextlib.contextmanager
def sharing_refusal(stores: Iterable[object]) -> Iterator[None]:
    """Like `sharing_errors`, but with no communication unless the block raises.

    The block must make no collective call, and be followed by one, where other ranks get its error.
    """
    try:
        yield
    except Exception:
        with sharing_errors(stores):
            raise


def is_first(store: object) -> bool:
    """Whether this is rank 0, or the only process."""
    return not getattr(store, "rank", 0)


def from_first(store: Any, work: Callable[[], Result]) -> Result:
    """Do `work` on rank 0 once all ranks have come, and give them all its result or its error."""
    if not is_sharded(store):
        return work()
    from emberstore.distributed._store import gather_notes

    ranks: Any = store
    gather_notes(ranks, "checkpoint", None)
    with sharing_refusal([store]):
        result = work() if is_first(store) else None
    return cast(Result, gather_notes(ranks, "checkpoint", result)[0])
