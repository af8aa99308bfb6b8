"""Loops over one row's values, written directly as vector instructions.

A row is short, so an ordinary loop spends much of its time on overlap checks and on leftovers
from wide unrolling. These have neither, which lets one compiled kernel serve every `dim`.
Rows are given as addresses. `like` is any array of the type in `CELL_TYPES` that stands for a row's
precision, so a kernel is written once and compiled for each precision that it meets.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from emberstore._base.intrinsics import prefetch
from emberstore._base.jit import inline

# Numba has none of the narrow types, so each is known by an integer type that no other uses.
CELL_TYPES = {
    "float32": "float32",
    "float64": "float64",
    "float16": "uint16",
    "bfloat16": "int16",
    "int8": "uint8",
    "int4": "int8",
}
_PRECISIONS = {cell: precision for precision, cell in CELL_TYPES.items()}

LINE_BYTES = 64
_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_FLOAT = ir.FloatType()


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


# These are float32 bit patterns. Taking the last from an exponent makes it a float16's.
_HALF_LARGEST, _HALF_LEAST_NORMAL, _HALF_REBIAS = map(_bits_of, (65504, 2.0**-14, 2.0**-15))
_BFLOAT_LARGEST = 0x7F7F0000


class _Lanes:
    """Loads and stores of several values at one position in a row."""

    def __init__(self, context: Any, builder: Any, element: Any, count: int, at: Any) -> None:
        self.context, self.builder, self.count, self.at = context, builder, count, at
        self.element, self.type = element, ir.VectorType(element, count)

    def of(self, element: Any, values: Any = None) -> Any:
        """The type of as many lanes of `element`, or a constant of that type."""
        kind = ir.VectorType(element, self.count)
        return kind if values is None else kind(values)

    def load(self, row: Any, element: Any = None) -> Any:
        return self.builder.load(self._pointer(row, element or self.element), align=1)

    def store(self, row: Any, values: Any, *, streamed: bool = False) -> None:
        pointer = self._pointer(row, values.type.element)
        store = self.builder.store(values, pointer, align=LINE_BYTES if streamed else 1)
        if streamed:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT32(1)]))

    def repeated(self, value: Any) -> Any:
        lanes = self.builder.insert_element(self.of(value.type)(None), value, _INT64(0))
        return self.builder.shuffle_vector(lanes, lanes, self.of(_INT32, 0))

    def any(self, flags: Any) -> Any:
        return self.builder.zext(self.builder.bitcast(flags, ir.IntType(self.count)), _INT64)

    def _pointer(self, row: Any, element: Any) -> Any:
        start = self.builder.inttoptr(row, element.as_pointer())
        return self.builder.bitcast(
            self.builder.gep(start, [self.at]), self.of(element).as_pointer()
        )


def _each(
    context: Any,
    builder: Any,
    dtype: Any,
    length: Any,
    body: Callable[[_Lanes], Any],
    *,
    whole_lines: bool = False,
) -> None:
    """Emit `body` for whole lines of values, then for half a line, then for one at a time."""
    line = 8 * LINE_BYTES // dtype.bitwidth
    lines, halves = (builder.and_(length, _INT64(-count)) for count in (line, line // 2))
    loops = [(_INT64(0), lines, line), (lines, halves, line // 2), (halves, length, 1)]
    for start, stop, count in loops[:1] if whole_lines else loops:
        with cgutils.for_range_slice(builder, start, stop, _INT64(count)) as (at, _):
            # An empty asm statement stops LLVM from unrolling the loop or making it a memcpy.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            body(_Lanes(context, builder, context.get_value_type(dtype), count, at))


def _real(like: Any) -> Any:
    """The type that a row's values are read as."""
    return like.dtype if isinstance(like.dtype, types.Float) else types.float32


def _decoder(context: Any, builder: Any, like: Any, row: Any, length: Any) -> Any:
    """A function that gives a row's values at some lanes, in the type of `_real`."""
    precision = _PRECISIONS[like.dtype.name]
    if precision == "float16":
        return lambda lanes: _from_half(lanes, lanes.load(row, _INT16))
    if precision == "bfloat16":
        return lambda lanes: _from_bfloat(lanes, lanes.load(row, _INT16))
    if precision not in ("int8", "int4"):
        return lambda lanes: lanes.load(row)
    size = (
        length if precision == "int8" else builder.lshr(builder.add(length, _INT64(1)), _INT64(1))
    )
    after_codes = builder.add(row, builder.and_(builder.add(size, _INT64(1)), _INT64(-2)))
    pair = _Lanes(context, builder, _FLOAT, 2, _INT64(0))
    both = _from_half(pair, pair.load(after_codes, _INT16))
    scale, bias = (builder.extract_element(both, _INT64(lane)) for lane in (0, 1))

    def decode(lanes: _Lanes) -> Any:
        if precision == "int8":
            codes = builder.zext(lanes.load(row, _INT8), lanes.of(_INT32))
        else:
            codes = _nibbles(lanes, row)
        scaled = builder.fmul(builder.sitofp(codes, lanes.type), lanes.repeated(scale))
        return builder.fadd(scaled, lanes.repeated(bias))

    return decode


def _nibbles(lanes: _Lanes, row: Any) -> Any:
    """A byte's low half comes first."""
    builder = lanes.builder
    start = builder.add(row, builder.lshr(lanes.at, _INT64(1)))
    if lanes.count == 1:
        byte = builder.zext(builder.load(builder.inttoptr(start, _INT8.as_pointer())), _INT32)
        shift = builder.shl(builder.and_(builder.trunc(lanes.at, _INT32), _INT32(1)), _INT32(2))
        return lanes.repeated(builder.and_(builder.lshr(byte, shift), _INT32(15)))
    whole = ir.IntType(4 * lanes.count)
    packed = builder.load(builder.inttoptr(start, whole.as_pointer()), align=1)
    words = builder.bitcast(packed, ir.VectorType(_INT32, lanes.count // 8))
    spread = builder.shuffle_vector(
        words, words, lanes.of(_INT32, [lane // 8 for lane in range(lanes.count)])
    )
    shifts = lanes.of(_INT32, [lane % 8 * 4 for lane in range(lanes.count)])
    return builder.and_(builder.lshr(spread, shifts), lanes.of(_INT32, 15))


def _from_bfloat(lanes: _Lanes, stored: Any) -> Any:
    builder = lanes.builder
    bits = builder.shl(builder.zext(stored, lanes.of(_INT32)), lanes.of(_INT32, 16))
    return builder.bitcast(bits, lanes.type)


def _from_half(lanes: _Lanes, stored: Any) -> Any:
    builder, (triple, _, features) = lanes.builder, lanes.context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return builder.fpext(builder.bitcast(stored, lanes.of(ir.HalfType())), lanes.type)
    # Without the instruction, LLVM would call a library function that numba does not link.
    bits = builder.zext(stored, lanes.of(_INT32))
    size = builder.and_(bits, lanes.of(_INT32, 0x7FFF))
    sign = builder.shl(builder.xor(bits, size), lanes.of(_INT32, 16))
    normal = builder.add(builder.shl(size, lanes.of(_INT32, 13)), lanes.of(_INT32, _HALF_REBIAS))
    tiny = builder.fmul(builder.sitofp(size, lanes.type), lanes.type(2.0**-24))
    is_tiny = builder.icmp_signed("<", size, lanes.of(_INT32, 0x400))
    size = builder.select(is_tiny, builder.bitcast(tiny, size.type), normal)
    return builder.bitcast(builder.or_(size, sign), lanes.type)


def _to_half(lanes: _Lanes, bits: Any, size: Any, noise: Any) -> Any:
    builder = lanes.builder
    # A subnormal number is lifted to the lowest normal ones, whose spacing is the same.
    least = lanes.of(_INT32, _HALF_LEAST_NORMAL)
    is_tiny = builder.icmp_signed("<", size, least)
    lifted = builder.fadd(builder.bitcast(size, lanes.type), builder.bitcast(least, lanes.type))
    size = builder.select(
        is_tiny,
        builder.sub(builder.bitcast(lifted, size.type), least),
        builder.sub(size, lanes.of(_INT32, _HALF_REBIAS)),
    )
    size = builder.add(size, builder.lshr(noise, lanes.of(_INT32, 19)))
    sign = builder.and_(builder.lshr(bits, lanes.of(_INT32, 16)), lanes.of(_INT32, 0x8000))
    return builder.or_(builder.lshr(size, lanes.of(_INT32, 13)), sign)


@intrinsic  # type: ignore[untyped-decorator]
def is_wide(_: Any, like: Any) -> Any:
    """`is_wide(like)`: whether such values are stored as rules compute them. It is a constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, isinstance(like.dtype, types.Float))

    return types.boolean(like), generate


@intrinsic  # type: ignore[untyped-decorator]
def copy(_: Any, target: Any, source: Any, length: Any, like: Any) -> Any:
    """`copy(target, source, length, like)`: copy so many of `like`'s elements as they are."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, count, _ = arguments
        _each(context, builder, like.dtype, count, lambda v: v.store(to, v.load(origin)))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, like), generate


def _widener(*, streamed: bool) -> Any:
    def widen(_: Any, target: Any, source: Any, length: Any, like: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            to, origin, count, _ = arguments
            decode = _decoder(context, builder, like, origin, count)

            def body(lanes: _Lanes) -> None:
                lanes.store(to, decode(lanes), streamed=streamed)

            _each(context, builder, _real(like), count, body, whole_lines=streamed)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, types.int64, like), generate

    return intrinsic(widen)


# `widen(target, source, length, like)` writes a stored row's values as floats. The second form
# writes as `stream` does, and the floats must fill whole lines.
widen, widen_streamed = _widener(streamed=False), _widener(streamed=True)


@intrinsic  # type: ignore[untyped-decorator]
def narrow(
    _: Any, target: Any, source: Any, length: Any, like: Any, key: Any, first_column: Any
) -> Any:
    """`narrow(target, source, length, like, key, first_column)`: store floats, or return False.

    Each value is rounded up or down, with chances that make the mean exact. Column c draws the
    top bits of a + c * b, where a and b are the halves of `key`. Such draws are uniform and
    independent in pairs (Dietzfelbinger, 1996), and cost two instructions. Stored tables depend
    on them, so they never change. False means that a value overflows or is not a number.
    """
    precision = _PRECISIONS[like.dtype.name]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, count, _, seed, first = arguments
        slope = builder.trunc(builder.lshr(seed, _INT64(32)), _INT32)
        seen = cgutils.alloca_once_value(builder, _INT64(0))

        def noise(lanes: _Lanes) -> Any:
            column = builder.trunc(builder.add(first, lanes.at), _INT32)
            base = builder.add(builder.trunc(seed, _INT32), builder.mul(column, slope))
            steps = builder.mul(lanes.repeated(slope), lanes.of(_INT32, [*range(lanes.count)]))
            return builder.add(lanes.repeated(base), steps)

        def body(lanes: _Lanes) -> None:
            values = lanes.load(origin)
            if precision in ("float16", "bfloat16"):
                bits = builder.bitcast(values, lanes.of(_INT32))
                size, half = builder.and_(bits, lanes.of(_INT32, 2**31 - 1)), lanes.of(_INT32, 16)
                if precision == "float16":
                    largest, bits = _HALF_LARGEST, _to_half(lanes, bits, size, noise(lanes))
                else:
                    bits = builder.add(bits, builder.lshr(noise(lanes), half))
                    largest, bits = _BFLOAT_LARGEST, builder.lshr(bits, half)
                bad = builder.icmp_signed(">", size, lanes.of(_INT32, largest))
                values = builder.trunc(bits, lanes.of(_INT16))
            else:
                bad = _not_finite(builder, values)
            lanes.store(to, values)
            builder.store(builder.or_(builder.load(seen), lanes.any(bad)), seen)

        _each(context, builder, _real(like), count, body)
        return builder.icmp_unsigned("==", builder.load(seen), _INT64(0))

    return types.boolean(*[types.int64] * 3, like, types.uint64, types.int64), generate


def _not_finite(builder: Any, values: Any) -> Any:
    difference = builder.fsub(values, values)  # NaN unless the value is finite
    return builder.fcmp_unordered("uno", difference, difference)


@intrinsic  # type: ignore[untyped-decorator]
def stream(_: Any, target: Any, source: Any, size_bytes: Any) -> Any:
    """`stream(target, source, size_bytes)`: copy whole lines, past the processor's caches.

    That spares reading them first. `target` must start a line, and `end_streams` must follow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, size = arguments
        with cgutils.for_range_slice(builder, _INT64(0), size, _INT64(LINE_BYTES)) as (at, _):
            line = _Lanes(context, builder, _INT8, LINE_BYTES, at)
            line.store(to, line.load(origin), streamed=True)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def end_streams(_: Any) -> Any:
    """`end_streams()`: make what was streamed visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic  # type: ignore[untyped-decorator]
def add(_: Any, target: Any, source: Any, length: Any, like: Any) -> Any:
    """`add(target, source, length, like)`: add a stored row to floats"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, count, _ = arguments
        decode = _decoder(context, builder, like, origin, count)

        def body(lanes: _Lanes) -> None:
            lanes.store(to, builder.fadd(lanes.load(to), decode(lanes)))

        _each(context, builder, _real(like), count, body)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_: Any, target: Any, source: Any, factor: Any, length: Any, like: Any) -> Any:
    """`add_scaled(target, source, factor, length, like)`: as `add`, times a factor"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, scale, count, _ = arguments
        decode = _decoder(context, builder, like, origin, count)

        def body(lanes: _Lanes) -> None:
            product = builder.fmul(lanes.repeated(scale), decode(lanes))
            lanes.store(to, builder.fadd(lanes.load(to), product))

        _each(context, builder, _real(like), count, body)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, _real(like), types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def clear(_: Any, target: Any, length: Any, like: Any) -> Any:
    """`clear(target, length, like)`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, count, _ = arguments
        _each(context, builder, like.dtype, count, lambda lanes: lanes.store(to, lanes.type(None)))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def all_finite(_: Any, source: Any, length: Any, like: Any) -> Any:
    """`all_finite(source, length, like)`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        origin, count, _ = arguments
        seen = cgutils.alloca_once_value(builder, _INT64(0))

        def body(lanes: _Lanes) -> None:
            bad = lanes.any(_not_finite(builder, lanes.load(origin)))
            builder.store(builder.or_(builder.load(seen), bad), seen)

        _each(context, builder, like.dtype, count, body)
        return builder.icmp_unsigned("==", builder.load(seen), _INT64(0))

    return types.boolean(types.int64, types.int64, like), generate


@inline
def prefetch_span(start: int, size_bytes: int) -> None:
    """Start to load a row. Past its first lines the processor's own prefetcher has caught on.

    The loop's length does not depend on where the row starts, since that cannot be predicted.
    """
    line, last = start, start + min(size_bytes, 16 * LINE_BYTES) - 1
    prefetch(last)
    while line < last:
        prefetch(line)
        line += LINE_BYTES
