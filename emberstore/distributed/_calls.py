"""A collective call: a series of rounds, which ends on all ranks with a result or with an error.

A rank that raises sends its error in place of its next round. The others raise it from that
round, so all have made the same number of rounds and the next call finds them in step.
"""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import msgpack
import numpy as np

from emberstore import errors
from emberstore._base import checks
from emberstore._base.files import new_id
from emberstore._base.record import Bytes
from emberstore.distributed._wire import Wire, padded

_LENGTH = np.dtype("<i8")
_OURS = [kind for kind in vars(errors).values() if isinstance(kind, type)]
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *_OURS,
        TypeError,
        ValueError,
        KeyError,
        FileExistsError,
        CancelledError,
        MemoryError,
    )
}


class Message(NamedTuple):
    note: Any
    arrays: list[Bytes]


class _Header(NamedTuple):
    """What comes before a message's arrays, as msgpack."""

    call: str
    error: tuple[str, str] | None
    same: dict[str, Any]
    lead: tuple[str, int] | None  # rank 0's nonce and time, in the first round
    note: Any
    sizes: list[int]


class Call:
    def __init__(self, wire: Wire, name: str) -> None:
        self.shard = wire.shard
        self.same: dict[str, Any] = {}  # what must be equal on all ranks; the next round checks it
        self.nonce = new_id()  # after the first round, these two are rank 0's
        self.now = 0
        self.over = False  # whether no rank expects another round
        self.decided = False  # whether an error from here on may leave the shards unequal
        self._wire, self._name, self._rounds = wire, name, 0

    def agree(self, note: Any = None, *, last: bool = False) -> list[Any]:
        """Wait until every rank has come this far without an error. Returns each one's note."""
        return [message.note for message in self.exchange(None, note, last=last)]

    def exchange(
        self, arrays: Sequence[Sequence[Any]] | None, note: Any = None, *, last: bool = False
    ) -> list[Message]:
        """Send each rank its own arrays, and all the same note. Returns each one's message."""
        headers, received = self._round(arrays, note, None)
        self.over = True
        _check_agreement(headers)
        self.over = last
        if headers[0].lead:
            self.nonce, self.now = headers[0].lead
        return [Message(h.note, arrays) for h, arrays in zip(headers, received, strict=True)]

    def share(self, error: Exception) -> None:
        kind = next((k.__name__ for k in type(error).__mro__ if k in _ERRORS.values()), "")
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
        text = text.encode(errors="backslashreplace").decode()  # a path may not be valid UTF-8
        self.same = {}
        self._round(None, None, (kind, text if kind else f"{type(error).__name__}: {text}"))
        self.over = True

    def _round(
        self, arrays: Sequence[Sequence[Any]] | None, note: Any, error: tuple[str, str] | None
    ) -> tuple[list[_Header], list[list[Bytes]]]:
        rank, world_size = self.shard
        lead = (self.nonce, self.now) if rank == self._rounds == 0 else None
        messages = []
        for part in arrays or [()] * world_size:
            pieces = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in part]
            header = _Header(self._name, error, self.same, lead, note, [*map(len, pieces)])
            packed = np.frombuffer(msgpack.packb(header), np.uint8)
            messages.append([np.array([len(packed)], _LENGTH).view(np.uint8), packed, *pieces])
        received = self._wire.exchange(messages)
        self.same, self._rounds = {}, self._rounds + 1
        _, own_header, *own_arrays = messages[rank]
        parsed = [
            (_parsed_header(own_header), own_arrays) if other == rank else _parsed(data)
            for other, data in enumerate(received)
        ]
        return [header for header, _ in parsed], [pieces for _, pieces in parsed]


def _parsed_header(data: Bytes) -> _Header:
    return _Header(*msgpack.unpackb(data.data))


def _parsed(data: Bytes) -> tuple[_Header, list[Bytes]]:
    length, start = int(data[: _LENGTH.itemsize].view(_LENGTH)[0]), padded(_LENGTH.itemsize)
    header, start, arrays = _parsed_header(data[start : start + length]), start + padded(length), []
    for size in header.sizes:
        arrays.append(data[start : start + size])
        start += padded(size)
    return header, arrays


def _check_agreement(headers: list[_Header]) -> None:
    """Every rank sees the same headers here, so all raise or none does."""
    first = headers[0]
    for rank, header in enumerate(headers):
        if header.error:
            kind, text = header.error
            raise _ERRORS.get(kind, RuntimeError)(f"on rank {rank}: {text}")
    for rank, header in enumerate(headers):
        if header.call != first.call:
            raise ValueError(
                f"all ranks must make the same calls in the same order, but rank 0 called "
                f"{first.call} and rank {rank} called {header.call}; nothing was changed"
            )
        for key in {**first.same, **header.same}:
            if first.same.get(key) != header.same.get(key):
                what, ours, theirs = _difference(key, first.same.get(key), header.same.get(key))
                raise ValueError(
                    f"{first.call} needs the same {what} on all ranks, but rank 0 has {ours} and "
                    f"rank {rank} has {theirs}; nothing was changed"
                )


def _difference(name: str, ours: Any, theirs: Any) -> tuple[str, str, str]:
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        key = next(key for key in ours if ours[key] != theirs[key])
        return _difference(f"{name}[{key!r}]", ours[key], theirs[key])
    return name, checks.show(ours), checks.show(theirs)
