"""The form of every manifest: a msgpack map with a kind, a format version and a checksum.

The map's last entry is "crc32", four big-endian bytes that end the file and cover all before them.
This form is the same in every version, so damage is never mistaken for a newer format.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from emberstore.errors import CorruptionError, VersionError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20

Parsed = TypeVar("Parsed")


def seal(kind: str, content: dict[str, Any]) -> bytes:
    entries = {"format": kind, "version": FORMAT_VERSION, **content, "crc32": bytes(4)}
    body: bytes = msgpack.packb(entries)[:-4]
    return body + zlib.crc32(body).to_bytes(4, "big")


def read(path: Path, kind: str, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    if not path.is_file():
        raise CorruptionError(f"{path} is missing")
    with path.open("rb") as file:
        return unseal(file.read(min(path.stat().st_size, MAX_BYTES)), str(path), kind, parse)


def unseal(
    data: bytes, source: str, kind: str, parse: Callable[[dict[str, Any]], Parsed]
) -> Parsed:
    if len(data) < 4 or zlib.crc32(data[:-4]).to_bytes(4, "big") != data[-4:]:
        raise CorruptionError(f"{source} is damaged: its checksum does not match")
    try:
        content = dict(msgpack.unpackb(data, use_list=False))
        del content["crc32"]
        if content.pop("format") != kind:
            raise ValueError(f"its format is not {kind}")
        version = content.pop("version")
        if version > FORMAT_VERSION:
            raise VersionError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade emberstore"
            )
        return parse(content)
    except (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptionError(f"{source} is not a valid manifest: {cause}") from None
