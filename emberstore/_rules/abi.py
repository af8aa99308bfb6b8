"""The one signature of every compiled rule: `int32 rule(struct frame *)`.

A kernel fills in the frame for a row and calls the rule by address, so kernels are compiled once,
not once for each rule. A rule's Python function is wrapped to read the arguments it names out of
the frame. The wrapper is specialized on the row's shape, so the rule's loops have constant bounds.
A rule returns 1 for yes, 0 for no or when it has nothing to say, and a negative number if it fails.
"""

import ctypes
import functools
import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from emberstore._base.intrinsics import address, call
from emberstore._base.jit import compile_cached, compile_for_user, compile_uncached, inline
from emberstore._rules import user_code
from emberstore._rules.custom import is_c_function
from emberstore.random import mix

_SCALARS = {
    "id": types.int64,
    "count": types.int64,
    "last_seen": types.int64,
    "sightings": types.int64,
    "now": types.int64,
    "step": types.int64,
    "key": types.uint64,
    "dim": types.int64,
    "item_bytes": types.int64,
}
_POINTERS = ("vector", "state", "grad", "parameters")
FRAME = np.dtype(  # C rules declare this struct, so fields may only be added at its end.
    [(name, str(kind)) for name, kind in _SCALARS.items()]
    + [(name, "int64") for name in _POINTERS]
    + [("failed", "int64")]
)
_BLANK = dict.fromkeys(FRAME.names or (), 0)


class Shape(NamedTuple):
    """What a rule is specialized on."""

    dtype: str
    dim: int
    state: tuple[tuple[str, int], ...]


class RuleCall(NamedTuple):
    """A rule that is ready for one batch."""

    function: int
    frame: Any
    parameters: Any
    table_key: int

    def copy(self) -> "RuleCall":
        """A call with its own frame, since threads cannot share one."""
        frame = self.frame.view(np.int64).copy().view(FRAME)
        return RuleCall(self.function, frame, self.parameters, self.table_key)


class Compiled(NamedTuple):
    """A function and all that it is specialized on."""

    function: Any
    shape: Shape
    parameters: tuple[str, ...]
    parameter_type: str
    built_in: bool

    def call(self, values: Iterable[float], table_key: int, now: int, step: int = 0) -> RuleCall:
        numbers = np.array([*values], np.float64)
        if is_c_function(self.function):
            function = ctypes.cast(self.function, ctypes.c_void_p).value or 0
        else:
            wrapper = _WRAPPERS.get(self) or _WRAPPERS.setdefault(self, _wrapper_for(self, numbers))
            function = wrapper.address
        item_bytes = np.dtype(self.shape.dtype).itemsize
        fields = _BLANK | {
            "now": now,
            "step": step,
            "dim": self.shape.dim,
            "item_bytes": item_bytes,
        }
        return RuleCall(function, np.array([(*fields.values(),)], FRAME), numbers, table_key)

    def raise_again(self, failed: RuleCall) -> None:
        """An exception cannot cross a C call, so run the function once more on the same row."""
        if not is_c_function(self.function):
            run = _specialized(_run, compile_for_user(self.function), _arguments_of(self))
            compile_uncached(numba.njit, run)(failed.frame.ctypes.data)


_WRAPPERS: dict[Compiled, Any] = {}


@inline
def apply_rule(rule: RuleCall, record: Any, sightings: int, vector: int) -> Any:
    """Call the rule on a record, given its header and the address of its vector."""
    frame = rule.frame[0]
    frame.id, frame.last_seen = record.id, record.last_seen
    frame["count"], frame.sightings = record["count"] + sightings, sightings
    frame.key = mix(mix(record.id) ^ np.uint64(rule.table_key))
    frame.vector, frame.state = vector, vector + frame.dim * frame.item_bytes
    frame.parameters = rule.parameters.ctypes.data
    answer = call(rule.function, address(rule.frame, 0))
    frame.failed = min(answer, 0)
    return answer


class _Argument(NamedTuple):
    """Where an argument of a rule's function is in the frame."""

    field: str
    kind: Any = None  # Arrays have their elements' type here, parameters their own, scalars None.
    offset: int = 0  # It counts elements from where the field points.
    length: int = 0  # It is 0 unless the argument is an array.


def _arguments_of(compiled: Compiled) -> tuple[_Argument, ...]:
    function, shape, parameters, kind, _ = compiled
    element = getattr(types, shape.dtype)
    arguments = {name: _Argument(name) for name in _SCALARS}
    arguments |= {name: _Argument(name, element, 0, shape.dim) for name in ("vector", "grad")}
    # State is addressed from the vector, which shows the compiler that they do not overlap.
    offset = shape.dim
    for name, length in shape.state:
        arguments[name] = _Argument("vector", element, offset, length)
        offset += length
    for offset, name in enumerate(parameters):
        arguments[name] = _Argument("parameters", getattr(types, kind), offset)
    names = inspect.signature(function, follow_wrapped=False).parameters
    if missing := names.keys() - arguments.keys():
        raise ValueError(f"{function.__name__} takes {min(missing)!r}, which is not in its params")
    return tuple(arguments[name] for name in names)


def _wrapper_for(compiled: Compiled, parameters: Any) -> Any:
    function, arguments = compiled.function, _arguments_of(compiled)
    if not compiled.built_in:
        user_code.rehearse(function, [_sample(argument, parameters) for argument in arguments])
    try:
        return _compile_wrapper(function, arguments, compiled.built_in)
    except user_code.COMPILE_ERRORS as error:
        raise user_code.explained(function, error) from error


def _sample(argument: _Argument, parameters: Any) -> Any:
    if argument.length:
        return np.ones(argument.length, str(argument.kind))
    return parameters[argument.offset] if argument.kind else 1


@functools.cache
def _compile_wrapper(function: Any, arguments: tuple[_Argument, ...], built_in: bool) -> Any:
    as_c = functools.partial(numba.cfunc, types.int32(types.voidptr))
    if not built_in:
        return compile_uncached(as_c, _specialized(_guarded, compile_for_user(function), arguments))
    return compile_cached(as_c, _specialized(_run, inline(function), arguments))


def _specialized(template: Any, function: Any, arguments: tuple[_Argument, ...]) -> FunctionType:
    # A closure would put its contents, which differ in each process, into numba's cache key.
    names = {"_function": function, "_arguments": _reader(arguments)}
    return FunctionType(template.__code__, globals() | names)


# `_specialized` gives each copy of `_run` and `_guarded` its own values for these two.
_function: Any = None
_arguments: Any = None


@inline
def _as_answer(result: Any) -> Any:
    if result is None:
        return 0
    return result + 0


def _run(frame: Any) -> Any:
    return _as_answer(_function(*_arguments(frame)))


def _guarded(frame: Any) -> Any:
    try:
        return _as_answer(_function(*_arguments(frame)))
    except Exception:
        return -1


def _reader(arguments: tuple[_Argument, ...]) -> Any:
    """An intrinsic that turns a frame into a tuple of these arguments."""

    def type_of(argument: _Argument) -> Any:
        if argument.length:
            return types.Array(argument.kind, 1, "C")
        return argument.kind or _SCALARS[argument.field]

    def read(context: Any, builder: Any, frame: Any, argument: _Argument) -> Any:
        def constant(value: int) -> Any:
            return context.get_constant(types.intp, value)

        def pointer_to(kind: Any) -> Any:
            return context.get_value_type(kind).as_pointer()

        position = constant(list(FRAME.names or ()).index(argument.field))
        field = builder.gep(builder.bitcast(frame, pointer_to(types.int64)), [position])
        if argument.kind is None:
            return builder.load(field)
        stored = argument.kind if argument.length else types.float64
        start = builder.load(builder.bitcast(field, pointer_to(stored).as_pointer()))
        data = builder.gep(start, [constant(argument.offset)])
        if not argument.length:
            return context.cast(builder, builder.load(data), stored, argument.kind)
        array = context.make_array(type_of(argument))(context, builder)
        item_bytes = constant(stored.bitwidth // 8)
        populate_array(array, data, [constant(argument.length)], [item_bytes], item_bytes, None)
        return array._getvalue()

    result = types.Tuple([type_of(argument) for argument in arguments])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame = values[0]
        if signature.args[0] == types.int64:
            frame = builder.inttoptr(frame, context.get_value_type(types.voidptr))
        items = [read(context, builder, frame, argument) for argument in arguments]
        return context.make_tuple(builder, result, items)

    def read_arguments(_: Any, frame: Any) -> Any:
        return result(types.voidptr if frame == types.voidptr else types.int64), generate

    return intrinsic(read_arguments)
