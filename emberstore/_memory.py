"""Little-endian numbers at raw addresses, for kernels that read bytes. None need be aligned."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _loader(bits: int) -> Any:
    def load(_: Any, location: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

        return types.uint64(types.int64), generate

    return intrinsic(load)


# Each gives a uint64.
load8, load32, load64 = _loader(8), _loader(32), _loader(64)
