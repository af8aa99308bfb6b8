"""The form of every manifest: a msgpack map with a kind, a format version and a checksum.

The map's last entry is "crc32", four big-endian bytes that end the file and cover all before them.
This form is the same in every version, so damage is never mistaken for a newer format.

Readers pass over keys that they do not know, so a later release may add any that can be lost
without harm. All other changes raise the version. A manifest states the oldest version that can
hold its content, so an older release still opens whatever uses nothing new.
"""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from emberstore._base import checks
from emberstore.errors import CorruptionError, StorageError, VersionError
from emberstore.format import extra

FORMAT_VERSION = 2
MAX_BYTES = 64 << 20
MAX_CONTAINERS = 1 << 20  # a map takes one byte in the file, and 64 or more in memory

Parsed = TypeVar("Parsed")


def seal(kind: str, content: dict[str, Any]) -> bytes:
    """The version is 1, unless `content` has another."""
    entries = {"format": kind, "version": 1, **content, "crc32": bytes(4)}
    body: bytes = msgpack.packb(entries)[:-4]
    if len(body) + 4 > MAX_BYTES:
        raise StorageError("cannot write a manifest of over 64 MiB, which could not be read back")
    return body + zlib.crc32(body).to_bytes(4, "big")


def read(path: Path, kind: str, parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    if not path.is_file():
        raise CorruptionError(f"{path} is missing")
    with path.open("rb") as file:
        size = file.seek(0, 2)  # a stat could measure another file that has taken its name
        if size > MAX_BYTES:
            raise CorruptionError(f"{path} has {size} bytes, and a manifest has 64 MiB at most")
        file.seek(0)
        return unseal(file.read(size), str(path), kind, parse)


def unseal(
    data: bytes, source: str, kind: str, parse: Callable[[dict[str, Any]], Parsed]
) -> Parsed:
    if len(data) < 4 or zlib.crc32(data[:-4]).to_bytes(4, "big") != data[-4:]:
        raise CorruptionError(f"{source} is damaged: its checksum does not match")
    try:
        content = dict(_unpack(data))
        del content["crc32"]
        if content.pop("format") != kind:
            raise ValueError(f"its format is not {kind}")
        version = checks.integer("version", content.pop("version"), 1)
        if version > FORMAT_VERSION:
            raise VersionError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade emberstore"
            )
        return parse(content)
    except (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptionError(f"{source} is not a valid manifest: {cause}") from None


def fields_of(record_type: Any, data: dict[str, Any]) -> dict[str, Any]:
    """A value for each field of a dataclass. None may be left out, and other keys are ignored."""
    return {field.name: data[field.name] for field in dataclasses.fields(record_type)}


def _unpack(data: bytes) -> Any:
    containers = 0

    def counted(container: Any) -> Any:
        nonlocal containers
        if (containers := containers + 1) > MAX_CONTAINERS:
            raise ValueError(f"it has over {MAX_CONTAINERS} maps and lists")
        return container

    extra.check_lengths(data)
    return msgpack.unpackb(data, use_list=False, object_hook=counted, list_hook=counted)
