"""safetensors: the length of a JSON header, the header, and the arrays that it lists.

The format's own library gives NumPy no bfloat16, and writes only arrays that are whole in memory.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .columns import KEY_NAMES, is_like_a_key
from .errors import Fault, damaged, listed
from .npy import Stored, open_arrays
from .source import METADATA_KEY, Frame, Options, open_bytes

_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}


def open_safetensors(path: Path, options: Options) -> Frame:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise damaged(f"it declares a header of {length} bytes")
        try:
            header = json.loads(file.read(length))
            settings = (header.pop("__metadata__", None) or {}).get(METADATA_KEY.decode())
            metadata = None if settings is None else settings.encode("latin-1")
            arrays = {name: _stored(path, 8 + length, name, one) for name, one in header.items()}
            end = max((one["data_offsets"][1] for one in header.values()), default=0)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise damaged("its header is not that of safetensors") from error
    if 8 + length + end != size:
        raise damaged(f"its header declares {8 + length + end} bytes, and it has {size}")
    if unknown := [name for name, a in arrays.items() if a.dtype.kind == "V" and len(a.shape) == 2]:
        chosen = [name for name in unknown if name in options.vector_columns]
        if chosen or not options.vector_columns:
            dtype = header[(chosen or unknown)[0]]["dtype"]
            raise Fault(f"a matrix holds {dtype}; save it as floats, or pass vector_columns=")
    matrices = [array for array in arrays.values() if len(array.shape) == 2]
    has_scales = any("scale" in name.lower() for name in arrays)
    if has_scales and any(map(_holds_integers, matrices)) and not options.vector_columns:
        raise Fault(
            "a matrix of integers beside scales may hold quantized codes; save it as floats, or "
            "name it in vector_columns= to take the integers as they are"
        )
    # A model's biases are not keys, even if one is as long as the matrix.
    lengths = {matrix.shape[:1] for matrix in matrices}
    keys = [n for n, a in arrays.items() if a.shape in lengths and _holds_integers(a)]
    is_named = any(name.lower() in KEY_NAMES for name in arrays) or any(map(is_like_a_key, keys))
    if not is_named and options.keys in ("auto", "integer") and options.key_column is None:
        if keys:
            raise Fault(f'{listed(keys)} may hold the keys; pass key_column=, or keys="row"')
        options = replace(options, keys="row")
    return open_arrays(arrays, options)._replace(metadata=metadata)


def _holds_integers(array: Stored) -> bool:
    return array.dtype.kind in "iu" and not array.decode


def _stored(path: Path, start: int, name: str, entry: dict[str, Any]) -> Stored:
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)) or len(shape) > 64:
        raise ValueError("a size is not a whole number")
    dtype, decode = DTYPES.get(entry["dtype"], np.dtype("V1")), None
    if entry["dtype"] == "BF16":
        dtype, decode = DTYPES["U16"], _from_bfloat16
    elif (name, entry["dtype"], len(shape)) == ("word", "U8", 2):
        # The format has no text, so an export pads each word's bytes to the longest.
        dtype, shape = np.dtype(f"S{shape[1]}"), shape[:1]
    stored = Stored(partial(open_bytes, path), shape, False, dtype, start + begin, False, decode)
    if dtype.kind != "V" and end - begin != sum(shape[:1] or [1]) * stored.width * dtype.itemsize:
        raise ValueError("an array's bytes do not fit its shape")
    return stored


def _from_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)
