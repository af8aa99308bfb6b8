"""What the operations of a graph do to the store when a session runs them."""

import dataclasses
import threading
from typing import NamedTuple

from emberstore._base.record import Floats, Ints
from emberstore.optim import AdamW
from emberstore.store.store import Store


class TrainStep(NamedTuple):
    rule: AdamW
    updates: dict[str, tuple[Ints, Floats]]  # by table; the arrays are the step's own


class Operations:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()

    def lookup(self, name: str, ids: Ints) -> Floats:
        return self.store.lookup({name: ids})[name]

    def step(self, number: int, step: TrainStep) -> None:
        """`number` tells the train ops of a program apart."""
        with self._lock:
            self._apply(step)

    def _apply(self, step: TrainStep) -> None:
        # The rule is set at each step, since its settings may be tensors and a load replaces it.
        for name in sorted(step.updates):
            table = self.store[name]
            rule = table.optimizer
            if isinstance(rule, AdamW) and dataclasses.replace(rule, lr=step.rule.lr) == step.rule:
                rule.lr = step.rule.lr
            else:
                table.optimizer = step.rule
        self.store.update(step.updates)
