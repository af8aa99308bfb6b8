"""The few operations that kernels need and numba lacks."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from emberstore._base.record import HEADER

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, row, builder.extract_value(array.shape, 0))
    offset = builder.mul(row, builder.extract_value(array.strides, 0))
    return builder.gep(builder.bitcast(array.data, _BYTE_POINTER), [offset])


@intrinsic  # type: ignore[untyped-decorator]
def header(_: Any, arena: Any, slot: Any) -> Any:
    """`header(arena, slot)`: the header at the start of a 2-D array's row, to read or write."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _row_pointer(context, builder, signature, arguments)
        return builder.bitcast(pointer, context.get_value_type(signature.return_type))

    return numba.from_dtype(HEADER)(arena, slot), generate


@intrinsic  # type: ignore[untyped-decorator]
def address(_: Any, array: Any, row: Any) -> Any:
    """`address(array, row)`: where that row starts in memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_row_pointer(context, builder, signature, arguments), _INT64)

    return types.int64(array, row), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, location: Any) -> Any:
    """`prefetch(address)`: start to load a cache line. A bad address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
        read, keep_in_all_levels, data = _INT32(0), _INT32(3), _INT32(1)
        pointer = builder.inttoptr(arguments[0], _BYTE_POINTER)
        builder.call(function, [pointer, read, keep_in_all_levels, data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def call(_: Any, function: Any, argument: Any) -> Any:
    """`call(function, argument)`: call `int32 function(void *)`, both given as addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_INT32, [_BYTE_POINTER])
        pointer = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(pointer, [builder.inttoptr(arguments[1], _BYTE_POINTER)])

    return types.int32(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def sum_of_squares(_: Any, values: Any) -> Any:
    """`sum_of_squares(values)`, as a float64.

    One running sum would wait for each addition. This keeps eight, in an order that is the same on
    every machine.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, real = context.make_array(values)(context, builder, arguments[0]), ir.DoubleType()
        total, split = real(0), builder.and_(array.nitems, _INT64(-8))
        for start, stop, count in ((_INT64(0), split, 8), (split, array.nitems, 1)):
            wide, given = ir.VectorType(real, count), ir.VectorType(array.data.type.pointee, count)
            sums = cgutils.alloca_once_value(builder, wide(None))
            with cgutils.for_range_slice(builder, start, stop, _INT64(count)) as (at, _):
                pointer = builder.bitcast(builder.gep(array.data, [at]), given.as_pointer())
                lanes = builder.load(pointer, align=1)
                squares = builder.fpext(builder.fmul(lanes, lanes), wide)
                builder.store(builder.fadd(builder.load(sums), squares), sums)
            for lane in range(count):
                total = builder.fadd(
                    total, builder.extract_element(builder.load(sums), _INT64(lane))
                )
        return total

    return types.float64(values), generate


def _loader(bits: int) -> Any:
    def load(_: Any, location: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

        return types.uint64(types.int64), generate

    return intrinsic(load)


def _storer(bits: int) -> Any:
    def store(_: Any, location: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            builder.store(builder.trunc(arguments[1], ir.IntType(bits)), pointer, align=1)
            return context.get_dummy_value()

        return types.void(types.int64, types.uint64), generate

    return intrinsic(store)


# These move little-endian numbers at raw addresses, which need not be aligned. Each gives a uint64,
# or takes the low bits of one.
load8, load32, load64 = _loader(8), _loader(32), _loader(64)
store8, store32, store64 = _storer(8), _storer(32), _storer(64)

# These are the C library's calls, with addresses in place of pointers.
open_file = types.ExternalFunction("open", types.int32(types.int64, types.int32))
close_file = types.ExternalFunction("close", types.int32(types.int32))
pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))
