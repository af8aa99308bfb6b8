"""A table as a parameter group: its stand-in parameter, and its rule's numbers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emberstore.nn.torch._layers import TableLayer
from emberstore.optim import Optimizer

Group = dict[str, Any]


class TableParameter(Tensor):
    """A table in a parameter group. Its `grad` is worked out only if someone asks for it.

    As a key it is its layer's anchor, so tools that name an optimizer's parameters by the model's,
    as `torch.distributed.checkpoint` does, find a name for it.
    """

    layer: TableLayer

    @property
    def grad(self) -> Tensor | None:
        layer, anchor = self.layer, self.layer._resting_anchor()
        if (grad := layer._mailbox.grad(anchor.device)) is not None:
            layer._mailbox.keep_watched(layer._watch, anchor)
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is None:
            self.layer._mailbox.discard()
        else:
            self.layer._mailbox.replace_grad(grad)

    def __hash__(self) -> int:
        return hash(self.layer._resting_anchor())

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__eq__ or func is Tensor.eq:
            left, right = (a.layer._resting_anchor() if isinstance(a, cls) else a for a in args)
            return left is right
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class TableGroup:
    """Keeps a group's numbers and the table's rule alike, whichever of them is changed."""

    def __init__(self, layer: TableLayer) -> None:
        self.layer, self.mailbox, self.table = layer, layer._mailbox, layer.table
        self.parameter = torch.zeros(0, device="cpu").as_subclass(TableParameter)
        self.parameter.layer = layer
        self.synced = _numbers(self.table.optimizer)
        self._fields: dict[str, Any] = {}  # all of the rule's, as of the last `sync`
        self.group: Group = {"params": [self.parameter], "name": self.table.name, **self.synced}
        trains = self.table.optimizer is not None and not self.table.read_only
        self.starts_at_zero = trains and self.synced["lr"] == 0 and self.table.updates > 0

    def sync(self) -> None:
        """Copy the numbers that changed in the group to the rule, and the others back."""
        rule, group = self.table.optimizer, self.group
        if rule is None or self._is_synced(rule):
            return
        values = _numbers(rule)
        for key in values:
            if key in group and (value := _plain(group[key])) != self.synced.get(key):
                setattr(rule, key, value)
                values[key] = getattr(rule, key)
            elif key not in group or value != values[key]:
                group[key] = values[key]
        self.synced, self._fields = values, dict(vars(rule))

    def take(self, saved: Group) -> None:
        """Replace the group's entries. The next `sync` gives every one of them to the rule."""
        self.group.clear()
        self.group.update(saved, params=[self.parameter])
        self.synced, self._fields = {}, {}

    def warn_if_stuck(self) -> None:
        """Call at the first step of a table that `starts_at_zero`."""
        self.starts_at_zero = False
        if self.group["lr"] == 0 and self.group.get("initial_lr", 0) == 0:
            name = self.table.name
            warnings.warn(
                f"table {name!r} was stored with lr=0, as by a schedule that ran to its end, so it "
                f"will not learn. Set store[{name!r}].optimizer.lr before making the "
                "TableOptimizer, or load the state of the optimizer that trained it",
                stacklevel=2,
            )

    def _is_synced(self, rule: Optimizer) -> bool:
        """Most steps change no number, and this tells so in a quarter of the time."""
        return vars(rule) == self._fields and self.synced.items() <= self.group.items()


def _numbers(rule: Optimizer | None) -> dict[str, Any]:
    if rule is None:
        return {"lr": 0.0}  # A scheduler needs an lr in every group.
    return {key: value for key, value in vars(rule).items() if isinstance(value, float | tuple)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
