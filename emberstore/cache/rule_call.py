"""The one signature of every compiled rule: `int32 rule(struct frame *)`.

A kernel fills in the frame for a row and calls the rule by address, so kernels are compiled once,
not once for each rule. A rule's Python function is wrapped to read the arguments it names out of
the frame. The wrapper is specialized on the row's shape, so the rule's loops have constant bounds.
A rule returns 1 for yes, and 0 for no or when it has nothing to say.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from emberstore._jit import compile_cached, inline
from emberstore._rule import Rule
from emberstore.cache.intrinsics import address, call
from emberstore.optim import Optimizer
from emberstore.random import mix

_SCALARS = {
    "id": types.int64,
    "count": types.int64,
    "last_seen": types.int64,
    "sightings": types.int64,
    "step": types.int64,
    "key": types.uint64,
    "dim": types.int64,
}
_POINTERS = ("vector", "state", "grad", "parameters")
FRAME = np.dtype(
    [(name, str(kind)) for name, kind in _SCALARS.items()] + [(name, "int64") for name in _POINTERS]
)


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


def prepare(rule: Rule, shape: Shape, table_key: int, step: int = 0) -> RuleCall:
    parameters = rule.parameters(step)
    # An optimizer's arithmetic stays in the table's dtype, as PyTorch's does.
    parameter_type = shape.dtype if isinstance(rule, Optimizer) else "float64"
    compiled = _compile(type(rule).apply, shape, tuple(parameters), parameter_type)
    values = np.array(list(parameters.values()), np.float64)
    frame = np.zeros(1, FRAME)
    frame[0] = (0, 0, 0, 0, step, 0, shape.dim, 0, 0, 0, values.ctypes.data)
    return RuleCall(compiled.address, frame, values, table_key)


@inline
def apply_rule(rule: RuleCall, record: Any, sightings: int, vector: int, item_bytes: int) -> Any:
    """Call the rule on a record, given its header and the address of its vector."""
    frame = rule.frame[0]
    frame.id, frame.last_seen = record.id, record.last_seen
    frame["count"], frame.sightings = record["count"] + sightings, sightings
    frame.key = mix(mix(record.id) ^ np.uint64(rule.table_key))
    frame.vector, frame.state = vector, vector + frame.dim * item_bytes
    return call(rule.function, address(rule.frame, 0))


class _Argument(NamedTuple):
    """Where an argument of a rule's function is in the frame."""

    field: str
    kind: Any = None  # the type of an array's elements, or of a parameter
    offset: int = 0  # in elements, from where the field points
    length: int = 0  # of an array


def _available(shape: Shape, parameters: tuple[str, ...], kind: str) -> dict[str, _Argument]:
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
    return arguments


@functools.cache
def _compile(
    function: Callable[..., Any], shape: Shape, parameters: tuple[str, ...], parameter_type: str
) -> Any:
    available = _available(shape, parameters, parameter_type)
    arguments = tuple(available[name] for name in inspect.signature(function).parameters)
    return _compile_wrapper(function, arguments)


@functools.cache
def _compile_wrapper(function: Callable[..., Any], arguments: tuple[_Argument, ...]) -> Any:
    # A closure would put its contents, which differ in each process, into numba's cache key.
    # Globals stay out of it, and a name for each variant gives each a cache file of its own.
    names = {"_function": inline(function), "_arguments": _reader(arguments)}
    wrapper = FunctionType(_wrapper.__code__, globals() | names)
    variant = f"{function.__module__}.{function.__qualname__}{arguments}"
    wrapper.__qualname__ = f"rule_{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
    return compile_cached(functools.partial(numba.cfunc, types.int32(types.voidptr)), wrapper)


_function: Any = None
_arguments: Any = None


def _wrapper(frame: Any) -> int:
    return 1 if _function(*_arguments(frame)) else 0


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
        items = [read(context, builder, values[0], argument) for argument in arguments]
        return context.make_tuple(builder, result, items)

    def read_arguments(_: Any, frame: Any) -> Any:
        return result(frame), generate

    return intrinsic(read_arguments)
