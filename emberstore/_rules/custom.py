"""Users' own functions as rules. Only a function's name is ever stored, never its code."""

import ctypes
import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from numba import types

from emberstore._base import checks, jit
from emberstore._base.record import HEADER
from emberstore._rules import user_code
from emberstore._rules.base import INPUTS, Rule, setting

DELETE = 2  # A transform returns this to delete a row. False and True could be returned by mistake.

_ANSWERS = {
    "init": (types.NoneType, "nothing, and write `vector` in place"),
    "optim": (types.NoneType, "nothing, and write `vector` in place"),
    "admit": (types.Boolean, "True or False"),
    "transform": (types.NoneType | types.Integer, "nothing, or es.DELETE"),
}


def is_c_function(function: object) -> bool:
    return isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]


def checked_function(argument: str, function: Any) -> Any:
    function = getattr(function, "py_func", function)  # It may already be decorated for numba.
    if not (isinstance(function, FunctionType) or is_c_function(function)):
        raise TypeError(
            f"{argument} must be a plain Python function, or a C function from ctypes.CDLL, "
            f"not {checks.show(function)}"
        )
    return function if is_c_function(function) else user_code.frozen(function)


def named(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Mapping[str, Any]]:
    """A check of a mapping whose keys become the names of a function's arguments."""

    def check_all(argument: str, values: Any) -> Mapping[str, Any]:
        if not isinstance(values, Mapping):
            raise TypeError(f"{argument} must be a dict, not {checks.show(values)}")
        taken = {*HEADER.names, *INPUTS, "lr", "word", "position"}  # type: ignore[misc]
        for name in values:
            if not checks.name(f"a name in {argument}", name).isidentifier() or name in taken:
                raise ValueError(
                    f"{argument} must have identifiers other than {sorted(taken)}, not {name!r}"
                )
        return MappingProxyType({n: check(f"{argument}[{n!r}]", v) for n, v in values.items()})

    return check_all


class _LambdaName(str):
    """A lambda's name, `lambda_<checksum>_<fingerprint>`.

    Release 0.1.0 stored only `lambda_<checksum>`. The name equals that short form too, so giving
    such a table its lambda again changes no setting. The next commit stores the whole name.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.rpartition("_")[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.rpartition("_")[0])


def _checked_name(argument: str, value: Any) -> Any:
    name = value and checks.name(argument, value)
    is_of_lambda = name and re.fullmatch(r"lambda_[0-9a-f]{8}_[0-9a-f]{16}", name)
    return _LambdaName(name) if is_of_lambda else name


@dataclasses.dataclass
class CustomRule(Rule):
    """A rule with a user's function. `function` is None if the rule was read from disk."""

    function: Any = setting(lambda name, value: value and checked_function(name, value))
    _: dataclasses.KW_ONLY
    name: str = setting(_checked_name, "")
    params: Mapping[str, float] = dataclasses.field(
        default_factory=dict, metadata={"check": named(checks.real)}
    )

    def __post_init__(self) -> None:
        if not self.name:
            vars(self)["name"] = _name_of(checked_function("Custom's function", self.function))
        if self.function is not None:
            check_compiles(self.function, self._kind, *self._own_arguments())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name != "lr":  # The rest was checked against the function.
            raise AttributeError(f"a custom rule's {name} is fixed; give the table a new rule")
        super().__setattr__(name, value)

    def _own_arguments(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the state arrays and of the parameters."""
        return (), tuple(self.params)

    def _parameters(self, step: int) -> dict[str, float]:
        return dict(self.params)

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"function": None}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "rule")
    if name != "<lambda>":
        return re.sub(r"[^0-9A-Za-z_]", "_", name)[:128]
    # Stores of release 0.1.0 hold this checksum, so the way to compute it must not change.
    numbers = [c for c in function.__code__.co_consts if isinstance(c, int | float)]
    checksum = zlib.crc32(function.__code__.co_code + repr(numbers).encode())
    return _LambdaName(f"lambda_{checksum:08x}_{jit.fingerprint(_code_in(function))}")


def _code_in(value: Any, callers: tuple[Any, ...] = ()) -> Any:
    """Describe a function and those that it calls, or give None for data.

    Data is left out because it may differ between runs and ranks. A library's function counts by
    its name alone, so that an upgrade renames no rule.
    """
    value = getattr(value, "py_func", value)
    if isinstance(value, tuple):
        return [code for item in value if (code := _code_in(item, callers))] or None
    if not (callable(value) or isinstance(value, ModuleType)):
        return None
    name = getattr(value, "__name__", type(value).__name__)
    if (package := jit.package_of(value)) in jit.LIBRARIES or package == "emberstore":
        return package, name
    if not isinstance(value, FunctionType) or value in callers:
        return name
    called = [_code_in(read, (*callers, value)) for read in jit.values_read_by(value)]
    return jit.describe_code(value.__code__), called


@functools.lru_cache(maxsize=256)
def _check_python(
    function: FunctionType, kind: str, state: tuple[str, ...], parameters: tuple[str, ...]
) -> None:
    def offered(real: Any) -> dict[str, Any]:
        special = {"vector": real[::1], "grad": real[::1], "key": types.uint64}
        return (
            {name: special.get(name, types.int64) for name in INPUTS if kind in INPUTS[name]}
            | dict.fromkeys(state, real[::1])
            | dict.fromkeys(parameters, real if kind == "optim" else types.float64)
        )

    try:
        answer = user_code.return_type(function, offered(types.float32))
    except TypeError as error:  # The table's dtype is not known yet, so either one will do.
        try:
            answer = user_code.return_type(function, offered(types.float64))
        except TypeError:
            raise error from error.__cause__
    allowed, words = _ANSWERS[kind]
    if not isinstance(getattr(answer, "type", answer) if kind == "transform" else answer, allowed):
        where = user_code.place_of(function)
        raise TypeError(f"{where} must return {words}, but it returns {answer}")


def check_compiles(
    function: Any, kind: str, state: tuple[str, ...], parameters: tuple[str, ...]
) -> None:
    if shared := set(state) & set(parameters):
        raise ValueError(f"{min(shared)!r} names both a state array and a parameter")
    if not is_c_function(function):
        _check_python(function, kind, state, parameters)
