"""A table's rules, applied to batches: admission, first values and the optimizer's step."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from emberstore._base.arrays import require_finite
from emberstore._base.record import HEADER, Bools, Bytes, Floats, Ints, Records, as_matrix
from emberstore._base.threads import Workers
from emberstore._rules.abi import Compiled, RuleCall, Shape
from emberstore._rules.base import Rule
from emberstore._rules.custom import CustomRule
from emberstore.cache import kernels
from emberstore.cache.batch import Batch
from emberstore.cache.parallel import on_a_line, part_size
from emberstore.cache.simd import CELL_TYPES
from emberstore.format.layout import RowLayout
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
        self._layout = settings.layout
        self._shape = Shape(self._layout.wide.dtype, settings.dim, settings.state)
        # Each kind has its own key, or the ids that chance admits would start out alike.
        kinds = ("init", "admit", "optim", "transform", "round")
        self._keys = {kind: _key(f"{kind}/{settings.seed}/{name}") for kind in kinds}
        self._state_like = np.empty(0, CELL_TYPES[self._layout.state_dtype])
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

    def blank_rows(self, headers: Records) -> Records:
        """Rows with these headers, vectors of zeros and fresh state."""
        if not self._initial_values:
            return self._layout.rows_from(headers)
        return self._layout.converted(self._blank_wide_rows(headers), self._layout.wide)

    def blank_row(self) -> Bytes:
        return self.blank_rows(np.zeros(1, HEADER)).view(np.uint8)

    def rows_of(self, headers: Records, columns: Mapping[str, Any]) -> Records:
        """As `blank_rows`, with some fields given in the types that users see."""
        rows = self._blank_wide_rows(headers)
        for name, values in columns.items():
            rows[name] = values
        return self._layout.converted(rows, self._layout.wide)

    def admitted(self, headers: Records, sightings: Ints, now: int) -> Bools:
        admitted = np.ones(len(headers), np.bool_)
        if self._settings.admission:
            rule = self.prepare(self._settings.admission, now)
            if kernels.admit(as_matrix(headers, "int64"), sightings, rule.call, admitted) >= 0:
                raise rule.refusal()
        return admitted

    def new_rows(self, headers: Records, sightings: Ints, now: int) -> Records:
        rows, settings, wide = self._blank_wide_rows(headers), self._settings, self._layout.wide
        if len(rows):
            rule, answers = self.prepare(settings.initializer, now), np.empty(len(rows), np.int32)
            rows["count"] += sightings  # the rule sees these now, but the lookup adds them later
            if kernels.apply_each(as_matrix(rows, wide.dtype), rule.call, answers) >= 0:
                raise rule.refusal()
            rows["count"] -= sightings
        return self._layout.converted(rows, wide)

    def rounding(self, step: int) -> tuple[Any, int]:
        """The last two fields of an `Update`. Nothing in them depends on the cache or the shard."""
        return self._state_like, self._keys["round"] ^ step

    def prepare(self, rule: Rule, now: int, step: int = 0) -> Prepared:
        if isinstance(rule, CustomRule):
            function, name = rule.function, rule.name
        else:
            function, name = rule._function(), type(rule).__name__
        return self.prepare_function(function, name, rule._kind, rule._parameters(step), now, step)

    def prepare_function(
        self, function: Any, name: str, kind: str, values: dict[str, float], now: int, step: int = 0
    ) -> Prepared:
        # An optimizer's arithmetic stays in the vector's type, as PyTorch's does.
        value_type = self._shape.dtype if kind == "optim" else "float64"
        built_in = (getattr(function, "__module__", None) or "").startswith("emberstore.")
        compiled = Compiled(function, self._shape, tuple(values), value_type, built_in)
        return Prepared(compiled, compiled.call(values.values(), self._keys[kind], now, step), name)

    @property
    def _initial_values(self) -> dict[str, float]:
        optimizer = self._settings.optimizer
        return {k: v for k, v in optimizer._initial_values().items() if v} if optimizer else {}

    def _blank_wide_rows(self, headers: Records) -> Records:
        rows = self._layout.wide.rows_from(headers)
        for name, value in self._initial_values.items():
            rows[name] = value
        return rows


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


class _Part(NamedTuple):
    start: int
    stop: int
    reached: int
    call: RuleCall
    work: Floats  # which the call's frame points to


class Step:
    """One update of one table's rows, which can be undone until it is accepted.

    Each row is stepped by one thread from start to finish, so the thread count changes no bit.
    """

    def __init__(
        self,
        workers: Workers,
        batch: Batch,
        update: kernels.Update,
        rule: Prepared,
        layout: RowLayout,
    ) -> None:
        self._workers, self._batch, self._rule, self._layout = workers, batch, rule, layout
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
            work = on_a_line((self._layout.dim + self._layout.values,), update.grads.values.dtype)
            return _Part(start, stop, kernels.step(update, call, work, start, stop), call, work)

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
            f"{self._layout.dtype} or is not a number; nothing was changed. Lower the learning "
            "rate or clip the gradients"
        )
