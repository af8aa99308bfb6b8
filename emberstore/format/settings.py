"""A table's settings. The same checks serve arguments and what is read from a manifest."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from emberstore._base import checks
from emberstore._rules.base import Rule
from emberstore._rules.custom import CustomRule
from emberstore.admit import Admission
from emberstore.format.envelope import fields_of
from emberstore.format.layout import RowLayout
from emberstore.init import Initializer, Normal
from emberstore.optim import Optimizer

MAX_DIM = 8192
_MAX_STATE_VALUES = 8 * MAX_DIM
_DTYPES = ("float32", "float64")

RULE_TYPES: dict[str, type[Rule]] = {
    "initializer": Initializer,
    "optimizer": Optimizer,
    "admission": Admission,
}


@dataclass(frozen=True)
class TableSettings:
    """What `Store.table` takes. Making one checks each value and copies each rule."""

    dim: int
    capacity: int | str | None = "1GiB"
    dtype: str = "float32"
    initializer: Initializer = field(default_factory=Normal)
    optimizer: Optimizer | None = None
    admission: Admission | None = None
    padding_id: int | None = None
    demote_after_secs: int | None = None
    max_cold_secs: int | None = None
    seed: int = 0
    # The state that rows hold. It outlives an optimizer that is turned off.
    state: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or name in ("dim", "dtype", "initializer", "seed", "state"):
                object.__setattr__(self, name, check(name, value))

    @cached_property
    def layout(self) -> RowLayout:
        return RowLayout(self.dtype, self.dim, self.state)

    @property
    def optimizer_state(self) -> tuple[tuple[str, int], ...]:
        """The state that the optimizer needs."""
        return tuple(self.optimizer._state_lengths(self.dim).items()) if self.optimizer else ()

    def with_functions_of(self, other: "TableSettings") -> Self:
        """A copy whose custom rules take missing functions from `other`, where names match."""
        found: dict[str, Any] = {}
        for key in RULE_TYPES:
            ours, theirs = getattr(self, key), getattr(other, key)
            both_custom = isinstance(ours, CustomRule) and isinstance(theirs, CustomRule)
            if both_custom and ours.name == theirs.name and ours.function is None:
                # A lambda's name also equals its older, shorter form, which says less about it.
                name = max(ours.name, theirs.name, key=len)
                with contextlib.suppress(TypeError):  # The function may take other arguments now.
                    found[key] = dataclasses.replace(ours, function=theirs.function, name=name)
        return dataclasses.replace(self, **found)

    def to_data(self) -> dict[str, Any]:
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return values | {name: values[name]._to_data() for name in RULE_TYPES if values[name]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        if data["dtype"] not in _DTYPES:  # NumPy would parse any description of a record.
            raise ValueError(f"dtype is {checks.show(data['dtype'])}")
        try:
            rules: dict[str, Any] = {
                name: base._from_data(data[name]) for name, base in RULE_TYPES.items() if data[name]
            }
            settings = cls(**fields_of(cls, data) | rules)
        except OverflowError as error:  # JSON's integers have no bound.
            raise ValueError(str(error)) from None
        if settings.optimizer and settings.optimizer_state != settings.state:
            raise ValueError("the optimizer does not match the state that rows hold")
        capacity, row_bytes = settings.capacity, settings.layout.record.itemsize
        if isinstance(capacity, str) and checks.size_bytes("capacity", capacity) < row_bytes:
            raise ValueError(f"a capacity of {capacity} holds no row")
        return settings


def _capacity(argument: str, value: object) -> int | str:
    if isinstance(value, str):
        checks.size_bytes(argument, value)
        return value
    try:
        return checks.integer(argument, value, 1)
    except TypeError:
        raise TypeError(
            f'{argument} must be a whole number of rows, a size such as "512MiB" or None, '
            f"not {checks.show(value)}"
        ) from None


def _dtype(argument: str, value: Any) -> str:
    try:
        name: str | None = None if value is None else np.dtype(value).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None or name not in _DTYPES:
        raise ValueError(f'{argument} must be "float32" or "float64", not {checks.show(value)}')
    return name


def _seconds(argument: str, value: Any) -> int:
    checks.real(argument, value, at_least=0)
    # Idle time is whole seconds, so dropping a limit's fraction changes nothing.
    whole = math.floor(value) if isinstance(value, float | np.floating) else int(value)
    return checks.integer(argument, whole, 0, checks.UINT64_MAX)


def _state(argument: str, value: Any) -> tuple[tuple[str, int], ...]:
    state = tuple(
        (checks.name(argument, name), checks.integer(argument, length, 1)) for name, length in value
    )
    if sum(length for _, length in state) > _MAX_STATE_VALUES:
        raise ValueError(f"a row holds {_MAX_STATE_VALUES} values of optimizer state at most")
    RowLayout("float32", 1, state).record  # noqa: B018 (raises if two fields share a name)
    return state


_CHECKS: dict[str, Any] = {
    "dim": lambda argument, value: checks.integer(argument, value, 1, MAX_DIM),
    "capacity": _capacity,
    "dtype": _dtype,
    "padding_id": checks.row_id,
    "demote_after_secs": _seconds,
    "max_cold_secs": _seconds,
    "seed": checks.row_id,
    "state": _state,
    **{name: base._copy_of for name, base in RULE_TYPES.items()},
}
