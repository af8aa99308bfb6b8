"""One update of one table's rows, which can be undone until it is accepted."""

from typing import NamedTuple, NoReturn

import numpy as np

from emberstore._base.arrays import require_finite
from emberstore._base.record import Floats
from emberstore._base.threads import Workers
from emberstore._rules.abi import RuleCall
from emberstore.cache import kernels
from emberstore.cache.batch import Batch
from emberstore.tiers.compute import part_size
from emberstore.tiers.rules import Prepared


class _Part(NamedTuple):
    start: int
    stop: int
    reached: int
    call: RuleCall
    total: Floats  # which the call's frame points to


class Step:
    """Each row is stepped by one thread from start to finish, so their number changes no bit."""

    def __init__(self, workers: Workers, batch: Batch, update: kernels.Step, rule: Prepared):
        self._workers, self._batch, self._rule = workers, batch, rule
        self._update: kernels.Step | None = update
        self._grads = update.grads
        self._parts: list[_Part] = []
        self._refusal: ValueError | None = None

    def run(self) -> bool:
        """Returns whether every row took its step. If not, some may have: `undo` must follow."""
        update, rule = self._update, self._rule
        assert update is not None

        def part(start: int, stop: int) -> _Part:
            call = rule.call.copy() if start else rule.call
            total = np.empty(update.grads.values.shape[1], update.cells.dtype)
            return _Part(start, stop, kernels.step(update, call, total, start, stop), call, total)

        size = part_size(update.cells.strides[0])
        self._parts = self._workers.split(part, len(update.slots), size)
        if failed := [part for part in self._parts if part.reached < part.stop]:
            self._refusal = self._explain(min(failed, key=lambda part: part.start))
        return not failed

    def end(self, *, undo: bool) -> None:
        update, self._update = self._update, None  # it views the arena, which may be resized next
        assert update is not None
        for start, stop, reached, *_ in self._parts if undo else ():
            done = slice(start, min(reached + 1, stop))
            kernels.restore(update.cells, update.slots[done], update.undo[done])

    def refuse(self) -> NoReturn:
        """Raise the reason why `run` failed."""
        # Those of bags pass, since they were checked beforehand.
        require_finite(self._grads.values, "grads", self._batch.ids)
        assert self._refusal is not None
        raise self._refusal

    def _explain(self, failed: _Part) -> ValueError:
        if failed.call.frame["failed"][0]:
            return self._rule.refusal(failed.call)
        return ValueError(
            f"{self._rule.name}'s step for id {self._batch.distinct[failed.reached]} overflows "
            f"{failed.total.dtype} or is not a number; nothing was changed. Lower the learning "
            "rate or clip the gradients"
        )
