"""One step over several tables: what every back end's `TableOptimizer` is built on."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from emberstore._base import checks, interrupts
from emberstore.nn import _sharded
from emberstore.nn._gradients import Gradient, as_update
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES, Limits, Link
from emberstore.store.locks import holding


class Stepper:
    """`layers` gives the link of each table layer in a model, and whether that layer trains."""

    def __init__(
        self,
        layers: Iterable[tuple[Link, bool]],
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
        overlap: bool = False,
    ) -> None:
        limits, layers = Limits.checked(max_micro_batches, max_gradient_memory), list(layers)
        if not layers:
            raise ValueError("the model has no emberstore layer, so there is no table to step")
        for link, trainable in layers:
            if trainable and not link.read_only and link.table.optimizer is None:
                raise ValueError(
                    f"table {link.table.name!r} has no optimizer; give it one with "
                    f"store.table({link.table.name!r}, optimizer=...), or freeze its layer"
                )
        self.links = list(dict.fromkeys(link for link, _ in layers))
        for link in self.links:
            link.limits = limits
        self._stores = [link.table.store for link in self.links if not link.read_only]
        # Several stores must all know that their gradients are finite before any of them steps.
        self._overlaps = checks.flag("overlap", overlap) and len({*self._stores}) == 1
        # A fixed order of locks avoids deadlock.
        self._locks = [link.lock for link in sorted(self.links, key=id)]

    def sharing_errors(self) -> contextlib.AbstractContextManager[object]:
        """Raise inside this what a back end refuses just before `step`, and all ranks raise."""
        return _sharded.sharing_errors(self._stores)

    def step(self) -> None:
        """Give each table that has gradients one summed update, which uses them up.

        If any is not finite, no table changes and all are kept until `zero_grad`.
        """
        for link in self.links:
            link.begin_step()
        # A signal's handler that commits must find all of the stores stepped, or none.
        with interrupts.whole_call():
            if len(self._locks) == 1:  # A stack of locks would slow a small step by a tenth.
                with self._locks[0]:
                    self._step()
            else:
                with holding() as take:
                    take(self._locks)
                    self._step()

    def _step(self) -> None:
        if self._overlaps:
            self._start_step()
            return
        # A store with no gradients is listed too, since all ranks must make the same calls.
        stores: dict[object, dict[Link, Gradient]] = {store: {} for store in self._stores}
        try:
            for link in self.links:
                if gradient := link.pending():
                    stores.setdefault(link.store, {})[link] = gradient
        except Exception:
            with self.sharing_errors():
                raise
        if len(stores) > 1:  # Each store checks only its own tables, but none may change.
            with _sharded.sharing_errors(stores):
                for pending in stores.values():
                    _require_finite(pending)
        for store, pending in stores.items():
            links: Iterable[Link] = pending
            # Observed ids were marked as used by their reads, so the step need not mark any.
            observe = all([link.all_observed for link in pending])  # noqa: C419 (it is faster)
            try:
                if _sharded.is_sharded(store):
                    links = self._links_of(store)
                    for link in links:
                        link.require_table()
                    _sharded.update(store, {k.name: pending.get(k) for k in links}, observe)
                elif pending:
                    _update(pending, observe)
            except ValueError:
                _require_finite(pending)  # Its message suits a layer's user better.
                raise
            for link in links:
                link.discard(stepped=True)

    def _start_step(self) -> None:
        """The store steps in a thread of its own, which also waits for the gradients."""
        # What one rank refuses here, all must raise now, or only some would step dense weights.
        with self.sharing_errors():
            pending = {link: later for link in self.links if (later := link.pending_later())}
            links = self._links_of(store := self._stores[0])
            links = links if _sharded.is_sharded(store) else [*pending]
            for link in links:
                link.require_table()
        if links:
            by_name = {link.name: pending.get(link) for link in links}
            fetch = functools.partial(_fetched, by_name)
            store._update_overlapped([*by_name], fetch, all(link.all_observed for link in links))
        for link in links:
            link.discard(stepped=True)

    def _links_of(self, store: object) -> list[Link]:
        return [link for link in self.links if link.store is store]

    def skip(self) -> None:
        """Discard the gradients but count a step, as after a scaled loss has overflowed."""
        for link in self.links:
            link.discard(stepped=True)

    def zero_grad(self) -> None:
        for link in self.links:
            link.discard()


def _update(pending: dict[Link, Gradient], observe: bool) -> None:
    """Step tables of one store, all or none."""
    link, (request, values) = next(iter(pending.items()))
    if len(pending) > 1:
        updates = {}
        for link, (request, values) in pending.items():
            link.require_table()
            updates[link.table.name] = request.for_store(), values
        link.table.store.update(updates, observe=observe)
    elif request.offsets is None:
        link.table.update(request.ids, values, observe=observe)
    else:
        link.table.update_pooled(
            request.ids,
            request.offsets,
            values,
            mode=request.mode,
            weights=request.weights,
            observe=observe,
        )


def _fetched(pending: dict[str, Callable[[], Gradient] | None]) -> dict[str, Any]:
    """The updates, by table. Only a sharded one may have no gradient."""
    return {name: as_update(later()) if later else None for name, later in pending.items()}


def _require_finite(pending: dict[Link, Gradient]) -> None:
    for link, gradient in pending.items():
        if not (finite := np.isfinite(gradient.values)).all():
            raise ValueError(
                f"the gradients of table {link.table.name!r} must be finite, but one holds "
                f"{gradient.values.flat[finite.argmin()]}. No table was changed; zero_grad() "
                "discards them"
            ) from None
