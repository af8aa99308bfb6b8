"""Loops over one row's values, written directly as vector instructions.

A row is short, so an ordinary loop spends much of its time on overlap checks and on leftovers
from wide unrolling. These have neither, which lets one compiled kernel serve every `dim`.
Rows are given as addresses; `like` is any array of their element type.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from emberstore._base.intrinsics import prefetch
from emberstore._base.jit import inline

_VECTOR_BYTES = 32
LINE_BYTES = 64
_INT64 = ir.IntType(64)


class _Lanes:
    """Loads and stores of several values at one position in a row."""

    def __init__(self, builder: Any, element: Any, item_bytes: int, count: int, at: Any) -> None:
        self.builder, self.count, self.item_bytes = builder, count, item_bytes
        self.type = ir.VectorType(element, count)
        self.offset = builder.mul(at, _INT64(item_bytes))

    def _pointer(self, row: Any) -> Any:
        return self.builder.inttoptr(self.builder.add(row, self.offset), self.type.as_pointer())

    def load(self, row: Any) -> Any:
        return self.builder.load(self._pointer(row), align=self.item_bytes)

    def repeated(self, value: Any) -> Any:
        lanes = self.type(None)
        for lane in range(self.count):
            lanes = self.builder.insert_element(lanes, value, _INT64(lane))
        return lanes

    def store(self, row: Any, values: Any) -> None:
        self.builder.store(values, self._pointer(row), align=self.item_bytes)


def _each(context: Any, builder: Any, like: Any, length: Any, body: Callable[..., Any]) -> None:
    """Emit `body` for whole vectors, then for the values that are left, one at a time."""
    element, item_bytes = context.get_value_type(like.dtype), like.dtype.bitwidth // 8
    wide = _VECTOR_BYTES // item_bytes
    split = builder.and_(length, _INT64(-wide))
    for start, stop, count in ((_INT64(0), split, wide), (split, length, 1)):
        with cgutils.for_range_slice(builder, start, stop, _INT64(count)) as (at, _):
            # An empty asm statement stops LLVM from unrolling the loop or making it a memcpy.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            body(_Lanes(builder, element, item_bytes, count, at))


@intrinsic  # type: ignore[untyped-decorator]
def copy(_: Any, target: Any, source: Any, length: Any, like: Any) -> Any:
    """`copy(target, source, length, like)`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, count, _ = arguments
        _each(context, builder, like, count, lambda lanes: lanes.store(to, lanes.load(origin)))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def stream(_: Any, target: Any, source: Any, size_bytes: Any) -> Any:
    """`stream(target, source, size_bytes)`: copy whole lines, past the processor's caches.

    That spares reading them first. `target` must start a line, and `end_streams` must follow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, size = arguments
        line = ir.VectorType(_INT64, LINE_BYTES // 8).as_pointer()
        with cgutils.for_range_slice(builder, _INT64(0), size, _INT64(LINE_BYTES)) as (at, _):
            read, written = (builder.inttoptr(builder.add(row, at), line) for row in (origin, to))
            store = builder.store(builder.load(read, align=1), written, align=LINE_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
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
    """`add(target, source, length, like)`: target += source"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, count, _ = arguments

        def body(lanes: _Lanes) -> None:
            lanes.store(to, builder.fadd(lanes.load(to), lanes.load(origin)))

        _each(context, builder, like, count, body)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_: Any, target: Any, source: Any, factor: Any, length: Any, like: Any) -> Any:
    """`add_scaled(target, source, factor, length, like)`: target += factor * source"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin, scale, count, _ = arguments

        def body(lanes: _Lanes) -> None:
            product = builder.fmul(lanes.repeated(scale), lanes.load(origin))
            lanes.store(to, builder.fadd(lanes.load(to), product))

        _each(context, builder, like, count, body)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, like.dtype, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def clear(_: Any, target: Any, length: Any, like: Any) -> Any:
    """`clear(target, length, like)`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, count, _ = arguments
        _each(context, builder, like, count, lambda lanes: lanes.store(to, lanes.type(None)))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def all_finite(_: Any, source: Any, length: Any, like: Any) -> Any:
    """`all_finite(source, length, like)`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        origin, count, _ = arguments
        seen = cgutils.alloca_once_value(builder, _INT64(0))

        def body(lanes: _Lanes) -> None:
            values = lanes.load(origin)
            difference = builder.fsub(values, values)  # NaN unless the value is finite
            is_nan = builder.fcmp_unordered("uno", difference, difference)
            mask = builder.zext(builder.bitcast(is_nan, ir.IntType(lanes.count)), _INT64)
            builder.store(builder.or_(builder.load(seen), mask), seen)

        _each(context, builder, like, count, body)
        return builder.icmp_unsigned("==", builder.load(seen), _INT64(0))

    return types.boolean(types.int64, types.int64, like), generate


@inline
def prefetch_span(start: int, size_bytes: int) -> None:
    """Start to load a row. Past its first lines the processor's own prefetcher has caught on."""
    line, end = start & -LINE_BYTES, start + min(size_bytes, 16 * LINE_BYTES)
    while line < end:
        prefetch(line)
        line += LINE_BYTES
