"""What an Arrow IPC file's messages declare, read before Arrow allocates it.

Only the few flatbuffer fields that say how much memory a message takes are looked at. Anything
out of place raises ValueError.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

# A `Read` gives so many bytes from an offset, or fewer at the end of the file.
Read = Callable[[int, int], bytes | memoryview]

_MAGIC = b"ARROW1"
_MAX_METADATA_BYTES = 64 << 20
_DICTIONARY, _RECORD_BATCH = 2, 3
_OLD_COMPRESSION_KEY = b"ARROW:experimental_compression"
# These are the numbers of fields in Arrow's File.fbs and Message.fbs.
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY_DATA, _BUFFERS, _COMPRESSION = 1, 2, 3


class MessageSizes(NamedTuple):
    stored_bytes: int
    unpacked_bytes: int | None  # None if it is not compressed
    end: int


def messages(read: Read, size: int) -> Iterator[MessageSizes]:
    """The messages that Arrow would read: those in a file's footer, or all of a stream's."""
    try:
        if read(0, len(_MAGIC)) == _MAGIC:
            yield from _listed_messages(read, size)
        else:
            at = 0
            while at < size and (message := _message(read, at, size)):
                yield message
                at = message.end
    except struct.error:
        raise ValueError("a message points outside itself") from None


def _listed_messages(read: Read, size: int) -> Iterator[MessageSizes]:
    footer_end = size - len(_MAGIC) - 4
    (length,) = struct.unpack("<i", read(max(0, footer_end), 4))
    if not 0 < length <= min(footer_end, _MAX_METADATA_BYTES):
        raise ValueError("it does not end in a footer")
    footer = _Flatbuffer.root(bytes(read(footer_end - length, length)))
    listed_bytes = 0
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, metadata_bytes, body_bytes in footer.structs(field, "<qi4xq"):
            message = _message(read, offset, size) if 0 <= offset < size else None
            end = offset + metadata_bytes + body_bytes
            if message is None or (message.stored_bytes, message.end) != (body_bytes, end):
                raise ValueError("its footer lists a message that is not there")
            if (listed_bytes := listed_bytes + end - offset) > size:
                raise ValueError("its footer lists a message twice")
            yield message


def _message(read: Read, at: int, size: int) -> MessageSizes | None:
    """Returns None at the mark that ends a stream."""
    (length,), at = struct.unpack("<i", read(at, 4)), at + 4
    if length == -1:  # before Arrow 0.15 the length came first
        (length,), at = struct.unpack("<i", read(at, 4)), at + 4
    if length == 0:
        return None
    if not 0 < length <= min(size - at, _MAX_METADATA_BYTES):
        raise ValueError(f"a message declares a header of {length} bytes")
    message, body = _Flatbuffer.root(bytes(read(at, length))), at + length
    stored_bytes = message.number(_BODY_LENGTH, "<q")
    if not 0 <= stored_bytes <= size - body:
        raise ValueError(f"a message declares {stored_bytes} bytes, and {size - body} are left")
    kind = message.number(_HEADER_TYPE, "<B")
    batch = message.table(_HEADER) if kind in (_DICTIONARY, _RECORD_BATCH) else None
    if batch and kind == _DICTIONARY:
        batch = batch.table(_DICTIONARY_DATA)
    unpacked_bytes = None
    if batch and (batch.place(_COMPRESSION) or _OLD_COMPRESSION_KEY in message.data):
        unpacked_bytes = 0
        for offset, buffer_bytes in batch.structs(_BUFFERS, "<qq"):
            if buffer_bytes:  # it begins with its size unpacked, or with -1 if it is not packed
                if not 0 <= offset <= stored_bytes - buffer_bytes <= stored_bytes:
                    raise ValueError("a buffer lies outside its message")
                unpacked_bytes += max(0, struct.unpack("<q", read(body + offset, 8))[0])
    return MessageSizes(stored_bytes, unpacked_bytes, body + stored_bytes)


class _Flatbuffer(NamedTuple):
    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "_Flatbuffer":
        return cls(data, struct.unpack_from("<I", data)[0])

    def place(self, field: int) -> int:
        """Where a field is, or 0 if it is left out."""
        places = self.at - self._read("<i", self.at)
        if 4 + 2 * field >= self._read("<H", places):
            return 0
        offset = self._read("<H", places + 4 + 2 * field)
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self.place(field)) else 0

    def table(self, field: int) -> "_Flatbuffer | None":
        return (
            _Flatbuffer(self.data, at + self._read("<I", at)) if (at := self.place(field)) else None
        )

    def structs(self, field: int, code: str) -> Iterator[tuple[int, ...]]:
        if vector := self.table(field):
            size = struct.calcsize(code)
            for i in range(self._read("<I", vector.at)):
                yield struct.unpack_from(code, self.data, vector.at + 4 + i * size)

    def _read(self, code: str, at: int) -> int:
        if at < 0:  # struct would count from the end
            raise struct.error
        number: int = struct.unpack_from(code, self.data, at)[0]
        return number
