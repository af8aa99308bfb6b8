"""The user's own value that is stored with a commit.

msgpack holds the GIL while it copies, which for a model's weights would stop all threads. So it
gets only the skeleton of a value, without the long bytes values, and those are copied in pieces.
"""

import contextlib
import io
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgpack
import numpy as np

from emberstore._base import checks

MAX_BYTES = 2**30 + 2**20  # 1 GiB, and room for what msgpack wraps it in

_PIECE_BYTES = 4 << 20  # this takes a few milliseconds to copy
_MAX_ITEMS = 100_000  # Python is slow to look through lists and dicts, so it stops at this many
_MAX_DEPTH = 32
_LENGTH_BYTES = {0xC5: 2, 0xC6: 4}  # by the first byte of msgpack's bin 16 and bin 32
_MAPS, _ARRAYS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}


def pack(value: Any) -> bytes:
    try:
        parts, skeleton = _packed_parts(value)
        _unpacked(skeleton)  # a tuple as a dict's key packs, but could not be read back
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            "extra must be made of None, bools, numbers, strings, bytes, lists and dicts with "
            f"plain keys (for an array, use its bytes): {error}"
        ) from None
    if (size := sum(map(len, parts))) > MAX_BYTES:
        raise ValueError(f"extra takes {size} bytes, and the limit is 1 GiB")
    return joined(parts)


def unpack(data: bytes) -> Any:
    skeleton, cut_out = _skeleton(data)

    def fill_in(code: int, key: bytes) -> Any:
        return joined([cut_out[key]]) if key in cut_out else msgpack.ExtType(code, key)

    return _unpacked(skeleton, ext_hook=fill_in)


def joined(parts: Sequence[Any]) -> bytes:
    """As `b"".join`, but other threads run meanwhile."""
    # The zeros are pages that nothing has touched, and `getvalue` hands them over without a copy.
    whole = io.BytesIO(bytes(sum(map(len, parts))))
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            whole.write(memoryview(part)[start : start + _PIECE_BYTES])
    return whole.getvalue()


def is_valid(data: bytes) -> bool:
    try:
        check_lengths(skeleton := _skeleton(data)[0])
        _unpacked(skeleton)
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


def _packed_parts(value: Any) -> tuple[list[Any], bytes]:
    """The value as msgpack, in parts that share its long bytes values, and its skeleton."""
    packer, room, stack = msgpack.Packer(default=_plain), _MAX_ITEMS, [(value, 0)]
    parts: list[Any] = []
    skeleton = []
    while stack:
        item, depth = stack.pop()
        is_map, items = type(item) in (dict, OrderedDict), []
        if type(item) in (bytes, bytearray) and len(item) >= 1 << 8:
            view, first = memoryview(item), 0xC5 if len(item) < 1 << 16 else 0xC6
            parts += bytes([first]) + len(view).to_bytes(_LENGTH_BYTES[first]), view
            skeleton.append(packer.pack(b""))
            continue
        if not (is_map or type(item) in (list, tuple)) or len(item) > room or depth == _MAX_DEPTH:
            parts.append(packer.pack(item))
        elif is_map:
            items = [*chain.from_iterable(item.items())]
            parts.append(packer.pack_map_header(len(items) // 2))
        else:
            parts.append(packer.pack_array_header(len(items := [*item])))
        skeleton.append(parts[-1])
        room -= len(item) if items else 0
        stack += [(inner, depth + 1) for inner in reversed(items)]
    return parts, b"".join(skeleton)


def _skeleton(data: bytes) -> tuple[bytes, dict[bytes, memoryview]]:
    """The msgpack with a random key in place of each long bytes value, and those by their keys."""
    parts: list[Any] = []
    view, cut_out, start, nonce = memoryview(data), {}, 0, os.urandom(16)
    # What is malformed stays in the skeleton, for msgpack to refuse.
    with contextlib.suppress(ValueError, msgpack.UnpackException):
        for header, body, end in _long_values(data) if len(data) > _PIECE_BYTES else ():
            cut_out[key := nonce + header.to_bytes(8)] = view[body:end]
            parts += view[start:header], msgpack.packb(msgpack.ExtType(0, key))
            start = end
    return joined([*parts, view[start:]]) if parts else data, cut_out


def _long_values(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Where each long bytes value has its header, where its bytes start, and where they end."""
    file, at, room, unread = io.BytesIO(data), 0, _MAX_ITEMS, 1
    while unread and at < len(data):
        first, unread = data[at], unread - 1
        if first in _LENGTH_BYTES:
            body = at + 1 + _LENGTH_BYTES[first]
            if (end := body + int.from_bytes(data[at + 1 : body])) <= len(data):
                yield at, body, end
            at = end
            continue
        if (is_map := first in _MAPS) or first in _ARRAYS:
            reader = _reader(file, at)
            size = reader.read_map_header() if is_map else reader.read_array_header()
            if size <= room:
                at, room, unread = at + reader.tell(), room - size, unread + size * (1 + is_map)
                continue
        (reader := _reader(file, at)).skip()
        at += reader.tell()


def _reader(file: io.BytesIO, at: int) -> msgpack.Unpacker:
    file.seek(at)
    return msgpack.Unpacker(file, read_size=4096, max_buffer_size=MAX_BYTES)


def _unpacked(data: bytes, **options: Any) -> Any:
    return msgpack.unpackb(data, strict_map_key=False, **options)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds {checks.show(value)}")
