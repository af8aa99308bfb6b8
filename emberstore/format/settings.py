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
from emberstore.format.precision import CODE_BITS, DTYPES, STATE_DTYPES, computed_in
from emberstore.init import Initializer, Normal
from emberstore.optim import Optimizer

MAX_DIM = 8192
_MAX_STATE_VALUES = 8 * MAX_DIM
_SINCE_VERSION_2 = ("state_dtype", "fallback_id")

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
    state_dtype: str | None = None  # None stands for the type that rules compute in
    fallback_id: int | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or name in ("dim", "dtype", "initializer", "seed", "state"):
                object.__setattr__(self, name, check(name, value))
        if self.state_dtype == computed_in(self.dtype):
            object.__setattr__(self, "state_dtype", None)
        elif self.state_dtype and "float64" in (self.dtype, self.state_dtype):
            raise ValueError(
                f"state_dtype {self.state_dtype} does not go with dtype {self.dtype}: a float64 "
                "table, and no other, has float64 state"
            )
        if self.fallback_id is not None and self.fallback_id == self.padding_id:
            raise ValueError(
                f"fallback_id and padding_id are both {self.padding_id}, but the first has a row "
                "and the second never does"
            )
        if not self.trainable and (self.optimizer or self.state):
            raise ValueError(
                f"an {self.dtype} table is for serving, and takes no optimizer; train in a float "
                f'type, and write store.snapshot(path, with_state=False, dtype="{self.dtype}")'
            )

    @cached_property
    def layout(self) -> RowLayout:
        own_type = self.state_dtype if self.state else None
        return RowLayout(self.dtype, self.dim, self.state, own_type or computed_in(self.dtype))

    @property
    def trainable(self) -> bool:
        return self.dtype not in CODE_BITS

    @property
    def version(self) -> int:
        """The oldest format version that can hold these settings."""
        narrow = self.dtype != computed_in(self.dtype) or self.state_dtype
        return max(
            2 if narrow or self.fallback_id is not None else 1,
            self.optimizer._version() if self.optimizer else 1,
        )

    def in_precision(
        self, dtype: str | None, state_dtype: str | None = None, *, with_state: bool = True
    ) -> Self:
        """The settings of a copy in other types. None keeps a type, and codes have no state."""
        dtype = dtype or self.dtype
        if not with_state or dtype in CODE_BITS:
            return dataclasses.replace(
                self, dtype=dtype, optimizer=None, state=(), state_dtype=None
            )
        state_dtype = state_dtype or (None if dtype == "float64" else self.state_dtype)
        return dataclasses.replace(self, dtype=dtype, state_dtype=state_dtype)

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
        values = {k: v for k, v in values.items() if v is not None or k not in _SINCE_VERSION_2}
        return values | {name: values[name]._to_data() for name in RULE_TYPES if values[name]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        data = dict.fromkeys(_SINCE_VERSION_2) | data
        for key, known in (("dtype", DTYPES), ("state_dtype", (None, *STATE_DTYPES))):
            if data[key] not in known:  # NumPy would parse any description of a record.
                raise ValueError(f"{key} is {checks.show(data[key])}")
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


def checked_dtype(argument: str, value: Any, known: tuple[str, ...] = DTYPES) -> str:
    if isinstance(value, str) and value in known:  # NumPy has neither bfloat16 nor int4
        return str(value)
    try:
        name: str | None = None if value is None else np.dtype(value).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None or name not in known:
        raise ValueError(f"{argument} must be one of {', '.join(known)}, not {checks.show(value)}")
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
    RowLayout("float32", 1, state, "float32").record  # noqa: B018 (raises if fields share a name)
    return state


_CHECKS: dict[str, Any] = {
    "dim": lambda argument, value: checks.integer(argument, value, 1, MAX_DIM),
    "capacity": _capacity,
    "dtype": checked_dtype,
    "state_dtype": lambda argument, value: checked_dtype(argument, value, STATE_DTYPES),
    "padding_id": checks.row_id,
    "fallback_id": checks.row_id,
    "demote_after_secs": _seconds,
    "max_cold_secs": _seconds,
    "seed": checks.row_id,
    "state": _state,
    **{name: base._copy_of for name, base in RULE_TYPES.items()},
}
