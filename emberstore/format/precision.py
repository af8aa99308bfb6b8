"""The types that values are stored in, and rounding to the nearest of their values.

Lookups and steps convert single rows in `cache/simd.py`. These functions convert whole arrays.
"""

from typing import Any

import numpy as np

from emberstore._base.record import Floats

CODE_BITS = {"int8": 8, "int4": 4}
DTYPES = ("float32", "float64", "float16", "bfloat16", *CODE_BITS)
STATE_DTYPES = ("float32", "float64", "bfloat16")

# In Arrow, this key of a field's metadata says that its integers stand for values of another type.
ENCODING_KEY = b"emberstore.dtype"

Fields = dict[str, Any]


def computed_in(dtype: str) -> str:
    """The type that lookups return, and that rules compute in."""
    return "float64" if dtype == "float64" else "float32"


def fields_of(name: str, dtype: str, length: int) -> list[tuple[Any, ...]]:
    """The fields of a record that hold one array."""
    if dtype in CODE_BITS:
        codes = -(-length * CODE_BITS[dtype] // 8)
        return [("codes", "u1", (codes,)), ("scale", "<f2"), ("bias", "<f2")]
    element = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    return [(name, element.newbyteorder("<"), (length,))]


def encode(name: str, values: Floats, dtype: str) -> Fields:
    """A matrix of finite values, as `fields_of`. Those that overflow become infinite."""
    with np.errstate(all="ignore"):
        if dtype in CODE_BITS:
            return _quantize(values.astype(np.float32, copy=False), CODE_BITS[dtype])
        if dtype != "bfloat16":
            return {name: values.astype(dtype, copy=False)}
        bits = values.astype(np.float32, copy=False).view(np.uint32)
    return {name: ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)}  # ties go to even


def decode(name: str, fields: Any, dtype: str, length: int) -> Floats:
    values: Any
    if dtype in CODE_BITS:
        codes = fields["codes"]
        if dtype == "int4":
            codes = np.stack([codes & 15, codes >> 4], 2).reshape(len(codes), 2 * codes.shape[1])
        scale, bias = (fields[field].astype(np.float32)[:, None] for field in ("scale", "bias"))
        values = codes[:, :length] * scale + bias
    elif dtype == "bfloat16":
        values = (fields[name].astype(np.uint32) << 16).view(np.float32)
    else:
        values = fields[name].astype(computed_in(dtype), copy=False)
    return np.asarray(values)


def is_finite(field: Any) -> Any:
    """For each value of a field. Codes always are."""
    if field.itemsize != 2:
        return np.isfinite(field)
    exponent = 0x7C00 if field.dtype.kind == "f" else 0x7F80  # float16's, or bfloat16's
    return field.view(np.uint16) & exponent != exponent


def _quantize(values: Floats, bits: int) -> Fields:
    """FBGEMM's row-wise scheme, with its order of operations, so that the codes are the same."""
    top, bias = np.float32(2**bits - 1), values.min(axis=1).astype(np.float16)
    lowest = bias.astype(np.float32)
    scale = ((values.max(axis=1) - lowest) / top).astype(np.float16)
    scale[scale == 0] = 1
    steps = (values - lowest[:, None]) * (1 / scale.astype(np.float32))[:, None]
    codes = np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)
    if bits == 4:
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return {"codes": codes, "scale": scale, "bias": bias}
