"""Rounds of bytes between all ranks. No other module here touches torch.

Every round starts with an all-to-all of frames of one size, whatever each rank believes it is
doing. So ranks that disagree learn of it, where collectives of unequal sizes would abort them.
A small message travels in its frame. If any is larger, a second all-to-all follows.
"""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emberstore._base import checks
from emberstore._base.record import Bytes
from emberstore.errors import EmberstoreError
from emberstore.format.shards import MAX_SHARDS, Shard

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "emberstore.distributed needs torch, which is not installed. "
        'In a clone of emberstore, run: pip install ".[torch]"',
        name="torch",
    ) from None

_FRAME_BYTES = 512
_HEADER_BYTES = 16  # the message's size, and whether its sender needs the second all-to-all
_INLINE_BYTES = _FRAME_BYTES - _HEADER_BYTES
_ALIGNMENT = 16

_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
_OWN_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class PeerError(EmberstoreError):
    """Another rank has died or did not answer in time. Restart all ranks."""


def padded(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT


class Wire:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                'a ShardedStore needs torch.distributed: call init_process_group("gloo") first, '
                "and start the program with torchrun"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be None or a process group that this rank is in, "
                f"not {checks.show(group)}"
            )
        self.has_own_group = group is None and "cpu:" not in dist.get_backend_config()
        if self.has_own_group:
            group = _beside_default_group()
        if "cpu:" not in (backends := dist.get_backend_config(group)):
            raise ValueError(
                f"group must carry CPU tensors, but has only {backends}; leave it out, or pass "
                'group=torch.distributed.new_group(backend="gloo", timeout=timeout), with the '
                "timeout of init_process_group, which a new group does not inherit"
            )
        world_size = checks.integer("the group's size", dist.get_world_size(group), 1, MAX_SHARDS)
        self.shard = Shard(dist.get_rank(group), world_size)
        self.bytes_sent = 0  # to other ranks, frames included
        # All stores of a group share this, or two threads' rounds could each meet the other's.
        self.lock = _LOCKS.setdefault(group or dist.group.WORLD, threading.RLock())
        self._group = group

    def meeting_place(self) -> tuple[Any, float]:
        """The key-value store at which the group's ranks met, and its timeout in seconds."""
        group: Any = self._group or dist.group.WORLD
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        return dist.distributed_c10d._get_process_group_store(group), timeout.total_seconds()

    def meeting_file(self) -> Path | None:
        """Where that store is, if it is a file."""
        store = self.meeting_place()[0]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return Path(store.path) if hasattr(store, "path") else None

    def meet_at(self, file: Path) -> Any:
        """A new key-value store. The last rank to drop it removes the file."""
        file.parent.mkdir(parents=True, exist_ok=True)
        return torch._C._distributed_c10d.FileStore(str(file), self.shard.world_size)

    def exchange(self, messages: Sequence[Sequence[Bytes]]) -> list[Bytes]:
        """Send each other rank its pieces, each `padded`. Returns what each sent to this one."""
        rank, world_size = self.shard
        if world_size == 1:
            return [np.empty(0, np.uint8)]
        sizes = [sum(padded(len(piece)) for piece in pieces) for pieces in messages]
        sizes[rank] = 0
        long_sizes = [size if size > _INLINE_BYTES else 0 for size in sizes]
        frames = np.zeros((world_size, _FRAME_BYTES), np.uint8)
        _headers(frames)[:] = [(size, any(long_sizes)) for size in sizes]
        long = np.empty(sum(long_sizes), np.uint8)
        for other, place in enumerate(_places(frames, long, sizes)):
            pack(messages[other] if other != rank else (), place)

        equal = [_FRAME_BYTES] * world_size
        frames = self._all_to_all(frames.reshape(-1), equal, equal).reshape(frames.shape)
        sizes, more = _headers(frames).T.tolist()
        if any(more):
            long = self._all_to_all(long, long_sizes, [n * (n > _INLINE_BYTES) for n in sizes])
        return _places(frames, long, sizes)

    def _all_to_all(self, data: Bytes, sending: list[int], coming: list[int]) -> Bytes:
        received = np.empty(sum(coming), np.uint8)
        try:
            dist.all_to_all_single(
                torch.from_numpy(received), torch.from_numpy(data), coming, sending, self._group
            )
        except (RuntimeError, ValueError) as error:  # a destroyed group raises ValueError
            raise PeerError(
                f"rank {self.shard.rank} lost touch with another rank, which has died or did not "
                f"make this call within the group's timeout. Restart all ranks: {error}"
            ) from error
        self.bytes_sent += len(data) - sending[self.shard.rank]
        return received


def _beside_default_group() -> Any:
    """A Gloo group of all ranks, with the default group's timeout. All stores share it."""
    world: Any = dist.group.WORLD
    if world not in _OWN_GROUPS:
        timeout = world._get_backend(world._device_types[0]).options._timeout
        _OWN_GROUPS[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _OWN_GROUPS[world]


def _headers(frames: Bytes) -> Any:
    return frames.view("<i8")[:, :2]


def _places(frames: Bytes, long: Bytes, sizes: list[int]) -> list[Bytes]:
    """Where each rank's message lies: in its frame, or among the long ones."""
    places, start = [], 0
    for frame, size in zip(frames, sizes, strict=True):
        if size <= _INLINE_BYTES:
            places.append(frame[_HEADER_BYTES : _HEADER_BYTES + size])
        else:
            places.append(long[start : start + size])
            start += size
    return places


def pack(pieces: Sequence[Bytes], place: Bytes) -> None:
    start = 0
    for piece in pieces:
        stop = start + padded(len(piece))
        place[start : start + len(piece)] = piece
        place[start + len(piece) : stop] = 0  # or stale memory would leave the process
        start = stop
