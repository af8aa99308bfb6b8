"""A table's rules, applied to batches."""

import hashlib
from typing import Any

import numpy as np

from emberstore._record import Bools, Floats, Ints, Records
from emberstore._rule import Rule
from emberstore.cache import kernels, rule_call
from emberstore.format.settings import TableSettings


class TableRules:
    def __init__(self, name: str, settings: TableSettings) -> None:
        self._settings = settings
        self._shape = rule_call.Shape(settings.dtype, settings.dim, settings.state)
        # Each kind has its own key, or the ids that chance admits would start out alike.
        self._keys = {
            kind: _key(f"{kind}/{settings.seed}/{name}") for kind in ("init", "admit", "optim")
        }

    def fresh_state(self) -> Floats:
        optimizer, state = self._settings.optimizer, self._settings.state
        initial = optimizer.initial_state() if optimizer else {}
        values = np.array([initial.get(name, 0.0) for name, _ in state], self._settings.dtype)
        return values.repeat(np.array([length for _, length in state], np.int64))

    def blank_rows(self, headers: Records) -> Records:
        """Rows with these headers, vectors of zeros and fresh state."""
        rows = self._settings.layout.rows_from(headers)
        if self._settings.optimizer:
            for name, value in self._settings.optimizer.initial_state().items():
                rows[name] = value
        return rows

    def admitted(self, headers: Records, sightings: Ints) -> Bools:
        admitted = np.ones(len(headers), np.bool_)
        if self._settings.admission:
            rule = self.prepare(self._settings.admission)
            kernels.admit(_as_matrix(headers, "int64"), sightings, rule, admitted)
        return admitted

    def new_rows(self, headers: Records, sightings: Ints) -> Records:
        rows, settings = self.blank_rows(headers), self._settings
        if len(rows):
            rule = self.prepare(settings.initializer)
            bad = kernels.initialize(
                _as_matrix(rows, settings.dtype), sightings, settings.dim, rule
            )
            if bad >= 0:
                raise ValueError(
                    f"{settings.initializer} gives id {rows['id'][bad]} a vector that is not "
                    f"finite as {settings.dtype}; nothing was changed"
                )
        return rows

    def prepare(self, rule: Rule, step: int = 0) -> rule_call.RuleCall:
        return rule_call.prepare(rule, self._shape, self._keys[rule.kind], step)


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def _as_matrix(records: Records, dtype: str) -> Any:
    return records.view(dtype).reshape(len(records), records.itemsize // np.dtype(dtype).itemsize)
