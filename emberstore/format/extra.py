"""The user's own value that is stored with a commit."""

import io
from typing import Any

import msgpack
import numpy as np

from emberstore._base import checks

MAX_BYTES = 2**30 + 2**20  # 1 GiB, and room for what msgpack wraps it in


def pack(value: Any) -> bytes:
    try:
        data: bytes = msgpack.packb(value, default=_plain)
        unpack(data)  # a tuple as a dict's key packs, but could not be read back
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            "extra must be made of None, bools, numbers, strings, bytes, lists and dicts with "
            f"plain keys (for an array, use its bytes): {error}"
        ) from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"extra takes {len(data)} bytes, and the limit is 1 GiB")
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def is_valid(data: bytes) -> bool:
    try:
        check_lengths(data)
        unpack(data)
    except (TypeError, ValueError, msgpack.UnpackException):
        return False
    return True


def check_lengths(data: bytes) -> None:
    """Walk a value without building it: msgpack makes room for a list before it reads the items."""
    try:
        msgpack.Unpacker(io.BytesIO(data), max_buffer_size=len(data)).skip()
    except msgpack.OutOfData:
        raise ValueError("it declares more than it holds") from None
    except msgpack.StackError:
        raise ValueError("it is nested too deeply") from None
    except msgpack.FormatError:
        raise ValueError("it is not msgpack") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds {checks.show(value)}")
