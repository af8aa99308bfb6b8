"""Users' Python functions, made safe to compile and checked for mistakes that numba allows."""

import dis
import inspect
import itertools
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from emberstore._base.jit import compile_for_user

COMPILE_ERRORS = (NumbaError, UnsupportedBytecodeError)

_FROZEN: dict[Any, FunctionType] = {}


def frozen(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> FunctionType:
    """A copy of a function with its globals as they are now, and with its helpers' indexes checked.

    Numba compiles globals as constants. Code is found by this copy, so a new value compiles anew.
    """
    if vars(function).get("_frozen"):
        return function

    names = sorted(set(_names_in(function.__code__)))

    def capture(value: Any, within: tuple[ModuleType, ...] = ()) -> Any:
        if isinstance(value, ModuleType) and value not in within:
            members = _members(value, names)
            checked = {name: capture(member, (value, *within)) for name, member in members.items()}
            return (
                value if all(checked[n] is members[n] for n in members) else _copy(value, checked)
            )
        helper = getattr(value, "py_func", value)
        if not isinstance(helper, FunctionType) or helper in (function, *callers):
            return value
        is_ours = (helper.__module__ or "").startswith("emberstore")
        if is_ours or (helper is value and helper.__module__ != function.__module__):
            return value
        return compile_for_user(frozen(helper, (function, *callers)))

    used = {
        name: capture(function.__globals__[name]) for name in names if name in function.__globals__
    }
    cells = [capture(cell.cell_contents) for cell in function.__closure__ or ()]
    key = (function, *(_identity(value, names) for value in (*used.values(), *cells)))
    if key not in _FROZEN:
        copy = _FROZEN[key] = FunctionType(
            function.__code__,
            used | {"__name__": function.__module__},
            function.__name__,
            function.__defaults__,
            tuple(map(CellType, cells)),
        )
        vars(copy)["_frozen"] = True
    return _FROZEN[key]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _members(module: ModuleType, names: list[str]) -> dict[str, Any]:
    return {name: vars(module)[name] for name in names if name in vars(module)}


def _copy(module: ModuleType, replaced: Mapping[str, Any]) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), **replaced)
    return copy


def _identity(value: Any, names: list[str], within: tuple[ModuleType, ...] = ()) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hash(value.tobytes())
    if isinstance(value, ModuleType) and value not in within:
        members = _members(value, names).items()
        return value.__name__, *((n, _identity(m, names, (value, *within))) for n, m in members)
    if isinstance(value, int | float | str | tuple | np.generic):
        return repr(value)
    return id(getattr(value, "py_func", value))


def return_type(function: FunctionType, offered: Mapping[str, Any]) -> Any:
    """Compile a function for the arguments that it names, out of those on offer."""
    arguments = inspect.signature(function).parameters
    for name, argument in arguments.items():
        if name not in offered or argument.kind != argument.POSITIONAL_OR_KEYWORD:
            raise TypeError(
                f"{place_of(function)} takes {argument}, but may take only {', '.join(offered)}; "
                "give a number of your own in params"
            )
    written = {name for name in arguments if isinstance(offered[name], types.Array)} - {"grad"}
    _refuse_rebinding(function, written)
    compiled = compile_for_user(function)
    try:
        compiled.compile(tuple(offered[name] for name in arguments))
    except COMPILE_ERRORS as error:
        raise explained(function, error) from error
    return compiled.nopython_signatures[-1].return_type


def place_of(function: FunctionType, line: int | None = None) -> str:
    code = function.__code__
    return f"{function.__name__} ({code.co_filename}, line {line or code.co_firstlineno})"


def _refuse_rebinding(function: FunctionType, arrays: set[str]) -> None:
    for before, step in itertools.pairwise(dis.get_instructions(function)):
        in_place = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and not in_place:
            # Newer Pythons fuse two instructions, and give both their names.
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            for name in arrays.intersection(names[: step.opname.count("STORE")]):
                raise TypeError(
                    f"{place_of(function, step.positions and step.positions.lineno)} rebinds "
                    f"{name}, which leaves the row as it was; write {name}[:] = ..."
                )


def rehearse(function: FunctionType, arguments: list[Any]) -> None:
    """Run a function once under NumPy, which checks the lengths in `a += b`. Numba does not."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            function(*arguments)
        except Exception as error:  # Other errors may be due to the sample row, so they pass.
            if isinstance(error, ValueError) and "broadcast" in str(error):
                raise ValueError(f"{place_of(function)} mixes lengths: {error}") from error


def explained(function: FunctionType, error: Exception) -> TypeError:
    """A short error with numba's first sentence and the last line of the user's that it names."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    location = getattr(error, "loc", None)
    if mentions := re.findall(rf"{re.escape(file)} \((\d+)\)", text):
        line = int(mentions[-1])
    elif location is not None and location.filename == file:
        line = location.line
    parts = [p for p in map(str.strip, text.splitlines()) if p and not p.startswith("Failed in")]
    cause = " ".join(parts[: 2 if parts and parts[0].endswith(":") else 1])
    source = linecache.getline(file, line).strip()
    return TypeError(
        f"{function.__name__} does not compile: {file}, line {line}: `{source}`: {cause}"
    )
