"""A table's rules, applied to batches: admission, first values and the optimizer's step."""

import hashlib
from typing import Any, NamedTuple, NoReturn

import numpy as np

from emberstore._base.arrays import require_finite
from emberstore._base.record import Bools, Floats, Ints, Records, as_matrix
from emberstore._base.threads import Workers
from emberstore._rules.abi import Compiled, RuleCall, Shape
from emberstore._rules.base import Rule
from emberstore._rules.custom import CustomRule
from emberstore.cache import kernels
from emberstore.cache.batch import Batch
from emberstore.cache.parallel import part_size
from emberstore.format.settings import RULE_TYPES, TableSettings


class Prepared(NamedTuple):
    """A rule that is ready for one batch, and can say why it stopped."""

    compiled: Compiled
    call: RuleCall
    name: str

    def refusal(self, call: RuleCall | None = None) -> ValueError:
        """The error for the row at which a kernel stopped. That row's memory must be alive."""
        call = call or self.call
        frame, cause = call.frame[0], None
        if frame["failed"]:
            try:
                self.compiled.raise_again(call)
            except Exception as error:
                cause = error
            what = f"raised {cause!r}" if cause else f"failed with status {frame['failed']}"
        else:
            what = f"gave a value that is not finite as {self.compiled.shape.dtype}"
        refusal = ValueError(f"{self.name} {what} for id {frame['id']}; nothing was changed")
        refusal.__cause__ = cause
        return refusal


class TableRules:
    def __init__(self, name: str, settings: TableSettings) -> None:
        self._name, self._settings = name, settings
        self._shape = Shape(settings.dtype, settings.dim, settings.state)
        # Each kind has its own key, or the ids that chance admits would start out alike.
        kinds = ("init", "admit", "optim", "transform")
        self._keys = {kind: _key(f"{kind}/{settings.seed}/{name}") for kind in kinds}
        # These are the custom rules that were read from disk, and so have only a function's name.
        self.codeless = {
            argument: rule
            for argument in RULE_TYPES
            if isinstance(rule := getattr(settings, argument), CustomRule) and rule.function is None
        }

    def require_functions(self, *arguments: str) -> None:
        for argument in arguments:
            if rule := self.codeless.get(argument):
                raise ValueError(
                    f"training table {self._name!r} needs the function {rule.name!r}, and code is "
                    f"never stored; pass it again: store.table({self._name!r}, "
                    f"{argument}=es.{rule._kind}.Custom({rule.name}, ...))"
                )

    def fresh_state(self) -> Floats:
        optimizer, state = self._settings.optimizer, self._settings.state
        initial = optimizer._initial_values() if optimizer else {}
        values = np.array([initial.get(name, 0.0) for name, _ in state], self._settings.dtype)
        return values.repeat(np.array([length for _, length in state], np.int64))

    def blank_rows(self, headers: Records) -> Records:
        """Rows with these headers, vectors of zeros and fresh state."""
        rows = self._settings.layout.rows_from(headers)
        if self._settings.optimizer:
            for name, value in self._settings.optimizer._initial_values().items():
                rows[name] = value
        return rows

    def admitted(self, headers: Records, sightings: Ints, now: int) -> Bools:
        admitted = np.ones(len(headers), np.bool_)
        if self._settings.admission:
            rule = self.prepare(self._settings.admission, now)
            if kernels.admit(as_matrix(headers, "int64"), sightings, rule.call, admitted) >= 0:
                raise rule.refusal()
        return admitted

    def new_rows(self, headers: Records, sightings: Ints, now: int) -> Records:
        rows, settings = self.blank_rows(headers), self._settings
        if len(rows):
            rule, answers = self.prepare(settings.initializer, now), np.empty(len(rows), np.int32)
            rows["count"] += sightings  # the rule sees these now, but the lookup adds them later
            if kernels.apply_each(as_matrix(rows, settings.dtype), rule.call, answers) >= 0:
                raise rule.refusal()
            rows["count"] -= sightings
        return rows

    def prepare(self, rule: Rule, now: int, step: int = 0) -> Prepared:
        if isinstance(rule, CustomRule):
            function, name = rule.function, rule.name
        else:
            function, name = type(rule)._apply, type(rule).__name__
        return self.prepare_function(function, name, rule._kind, rule._parameters(step), now, step)

    def prepare_function(
        self, function: Any, name: str, kind: str, values: dict[str, float], now: int, step: int = 0
    ) -> Prepared:
        # An optimizer's arithmetic stays in the table's dtype, as PyTorch's does.
        value_type = self._shape.dtype if kind == "optim" else "float64"
        built_in = (getattr(function, "__module__", None) or "").startswith("emberstore.")
        compiled = Compiled(function, self._shape, tuple(values), value_type, built_in)
        return Prepared(compiled, compiled.call(values.values(), self._keys[kind], now, step), name)


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


class _Part(NamedTuple):
    start: int
    stop: int
    reached: int
    call: RuleCall
    total: Floats  # which the call's frame points to


class Step:
    """One update of one table's rows, which can be undone until it is accepted.

    Each row is stepped by one thread from start to finish, so the thread count changes no bit.
    """

    def __init__(self, workers: Workers, batch: Batch, update: kernels.Update, rule: Prepared):
        self._workers, self._batch, self._rule = workers, batch, rule
        self._update: kernels.Update | None = update
        self._grads = update.grads
        self._parts: list[_Part] = []
        self._refusal: ValueError | None = None

    def run(self) -> bool:
        """Returns whether every row took its step. If not, `end` must undo those that did."""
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
        # The gradients of bags pass this, since they were checked beforehand.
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
