"""A table's rules, applied to batches."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.record import Bools, Floats, Ints, Records, as_matrix
from emberstore._rules.abi import Compiled, RuleCall, Shape
from emberstore._rules.base import Rule
from emberstore._rules.custom import CustomRule
from emberstore.cache import kernels
from emberstore.format.settings import TableSettings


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

    def require_function(self, argument: str) -> None:
        rule = getattr(self._settings, argument)
        if isinstance(rule, CustomRule) and rule.function is None:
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
            rows["count"] += sightings  # as the rule should see it; the lookup counts them later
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
