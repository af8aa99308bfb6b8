"""Users' own functions as rules. Only a function's name is ever stored, never its code."""

import ctypes
import dataclasses
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.errors import NumbaError

from emberstore import _checks
from emberstore._jit import compile_for_user
from emberstore._record import HEADER
from emberstore._rule import INPUTS, Rule, setting

DELETE = 2  # what a transform returns to delete a row; neither False nor True, which could be slips

_ANSWERS = {
    "init": (types.NoneType, "nothing, and write `vector` in place"),
    "optim": (types.NoneType, "nothing, and write `vector` in place"),
    "admit": (types.Boolean, "True or False"),
    "transform": (types.NoneType | types.Integer, "nothing, or es.DELETE"),
}


def is_c_function(function: object) -> bool:
    return isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]


def checked_function(argument: str, function: Any) -> Any:
    function = getattr(function, "py_func", function)  # one that is already decorated for numba
    if not (isinstance(function, FunctionType) or is_c_function(function)):
        raise TypeError(
            f"{argument} must be a plain Python function, or a C function from ctypes.CDLL, "
            f"not {_checks.show(function)}"
        )
    return function


def named(check: Callable[[str, Any], Any]) -> Callable[[str, Any], dict[str, Any]]:
    """A check of a mapping whose keys become the names of a function's arguments."""

    def check_all(argument: str, values: Any) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise TypeError(f"{argument} must be a dict, not {_checks.show(values)}")
        taken = {*HEADER.names, *INPUTS, "lr", "word", "position"}  # type: ignore[misc]
        for name in values:
            if not _checks.name(f"a name in {argument}", name).isidentifier() or name in taken:
                raise ValueError(
                    f"{argument} must have identifiers other than {sorted(taken)}, not {name!r}"
                )
        return {name: check(f"{argument}[{name!r}]", value) for name, value in values.items()}

    return check_all


@dataclasses.dataclass
class CustomRule(Rule):
    """`function` is None in a rule that was read from disk."""

    function: Any = setting(lambda name, value: value and checked_function(name, value))
    _: dataclasses.KW_ONLY
    name: str = setting(lambda argument, value: value and _checks.name(argument, value), "")
    params: dict[str, float] = dataclasses.field(
        default_factory=dict, metadata={"check": named(_checks.real)}
    )

    def __post_init__(self) -> None:
        if not self.name:
            function = checked_function("Custom's function", self.function)
            self.name = re.sub(r"[^0-9A-Za-z_]", "", getattr(function, "__name__", "")) or "rule"
        if self.function is not None:
            check_compiles(self.function, self.kind, *self._own_arguments())

    def _own_arguments(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the state arrays and of the parameters."""
        return (), tuple(self.params)

    def parameters(self, step: int) -> dict[str, float]:
        return dict(self.params)

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"function": None}


@functools.lru_cache(maxsize=256)
def _check_python(
    function: FunctionType, kind: str, state: tuple[str, ...], parameters: tuple[str, ...]
) -> None:
    array = types.float32[::1]
    offered = {name: types.int64 for name, kinds in INPUTS.items() if kind in kinds}
    offered |= {name: array for name in ("vector", "grad") if name in offered}
    offered |= {"key": types.uint64} | dict.fromkeys(state, array)
    offered |= dict.fromkeys(parameters, types.float32 if kind == "optim" else types.float64)
    code = function.__code__
    where = f"{function.__name__} ({code.co_filename}, line {code.co_firstlineno})"
    arguments = inspect.signature(function, follow_wrapped=False).parameters
    for name, argument in arguments.items():
        if name not in offered or argument.kind != argument.POSITIONAL_OR_KEYWORD:
            raise TypeError(f"{where} takes {argument}, but may take only {', '.join(offered)}")
    compiled = compile_for_user(function)
    try:
        compiled.compile(tuple(offered[name] for name in arguments))
    except (NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
        raise TypeError(_explain(function, error)) from error
    answer = compiled.nopython_signatures[-1].return_type
    allowed, words = _ANSWERS[kind]
    if not isinstance(getattr(answer, "type", answer) if kind == "transform" else answer, allowed):
        raise TypeError(f"{where} must return {words}, but it returns {answer}")


def check_compiles(
    function: Any, kind: str, state: tuple[str, ...], parameters: tuple[str, ...]
) -> None:
    if shared := set(state) & set(parameters):
        raise ValueError(f"{min(shared)!r} names both a state array and a parameter")
    if not is_c_function(function):
        _check_python(function, kind, state, parameters)


def _explain(function: FunctionType, error: Exception) -> str:
    """Numba's first sentence, at the last line of the user's file that it mentions."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    location = getattr(error, "loc", None)
    if mentions := re.findall(rf"{re.escape(file)} \((\d+)\)", text):
        line = int(mentions[-1])
    elif location is not None and location.filename == file:
        line = location.line
    lines = (part.strip() for part in text.splitlines())
    cause = next((part for part in lines if part and not part.startswith("Failed in")), "")
    source = linecache.getline(file, line).strip()
    return f"{function.__name__} does not compile: {file}, line {line}: `{source}`: {cause}"
