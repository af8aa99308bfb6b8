"""Copies between the host and a device: pinned buffers, side streams, and a count of the bytes.

With the CPU for the device a copy is a plain one, so all but pinning and streams runs there too.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from emberstore._base.record import Bytes

MAX_BUFFER_BYTES = 256 << 20  # for each device; what does not fit is copied from pageable memory
_MIN_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class TransferStats:
    """What layers that move distinct rows have copied, since this process began.

    `uploads` went to a device, with `uploaded_bytes`, and `downloads` came back, with
    `downloaded_bytes`. `buffer_bytes` are kept for reuse, and for a GPU pinned.
    """

    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    buffer_bytes: int


class _Buffer:
    def __init__(self, size_bytes: int, *, pinned: bool) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(
                size_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned
            )
        self.size_bytes = size_bytes
        self.copied: Any = None  # the event of its last copy
        self._lent: Callable[[], object] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._lent() is None and (self.copied is None or self.copied.query())

    def lend(self, size_bytes: int) -> Bytes:
        """It is lent for as long as this array, or any view of it, is alive."""
        array: Bytes = self.memory.numpy()
        self._lent, self.copied = weakref.ref(array), None
        return array[:size_bytes]


class Channel:
    """The way to and from one device. Get one from `channel_to`. It is thread-safe."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        self._buffers: list[_Buffer] = []  # the smallest first
        self._lock = threading.Lock()
        self._counts = [0, 0, 0, 0]
        if self._is_cuda:  # With one stream, an upload would wait for a backward pass's download.
            self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @property
    def counts(self) -> list[int]:
        """The fields of its `TransferStats`."""
        with self._lock:
            return [*self._counts, sum(each.size_bytes for each in self._buffers)]

    def upload(self, size_bytes: int, fill: Callable[[Bytes], None]) -> Tensor:
        """The bytes that `fill` writes, on the device. The current stream waits for them."""
        buffer, array = self._borrow(size_bytes)
        fill(array)
        self._count(0, size_bytes)
        if not self._is_cuda:
            return buffer.memory[:size_bytes].to(self.device, copy=True)
        with torch.cuda.stream(self._up):
            parcel = buffer.memory[:size_bytes].to(self.device, non_blocking=True)
        buffer.copied, stream = self._up.record_event(), torch.cuda.current_stream(self.device)
        stream.wait_event(buffer.copied)
        parcel.record_stream(stream)
        return parcel

    def download(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Start one copy of them all. Call the function, in any thread, before reading a result."""
        # The widest types go first, so that each is aligned.
        order = sorted(range(len(tensors)), key=lambda i: -tensors[i].itemsize)
        flat = [_as_bytes(tensors[i]) for i in order]
        parcel = flat[0] if len(flat) == 1 else torch.cat(flat)
        buffer, array = self._borrow(len(parcel))
        self._count(2, len(parcel))
        if not len(parcel):
            return [torch.empty_like(each, device="cpu") for each in tensors], _nothing
        landing, wait = torch.from_numpy(array), _nothing
        if self._is_cuda:
            self._down.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._down):
                landing.copy_(parcel, non_blocking=True)
            parcel.record_stream(self._down)
            buffer.copied = self._down.record_event()
            wait = functools.partial(_wait_for, buffer.copied, self.device)
        else:
            landing.copy_(parcel)
        pieces = dict(zip(order, landing.split_with_sizes([*map(len, flat)]), strict=True))
        return [pieces[i].view(t.dtype).view(t.shape) for i, t in enumerate(tensors)], wait

    def _borrow(self, size_bytes: int) -> tuple[_Buffer, Bytes]:
        with self._lock:
            for buffer in self._buffers:
                if buffer.size_bytes >= size_bytes and buffer.is_free:
                    return buffer, buffer.lend(size_bytes)
            # PyTorch pins memory in powers of two, and never gives it back.
            rounded = max(_MIN_BUFFER_BYTES, 1 << (size_bytes - 1).bit_length())
            if rounded + sum(each.size_bytes for each in self._buffers) > MAX_BUFFER_BYTES:
                buffer = _Buffer(size_bytes, pinned=False)
            else:
                self._buffers.append(buffer := _Buffer(rounded, pinned=self._is_cuda))
                self._buffers.sort(key=lambda each: each.size_bytes)
            return buffer, buffer.lend(size_bytes)

    def _count(self, first: int, size_bytes: int) -> None:
        with self._lock:
            self._counts[first] += 1
            self._counts[first + 1] += size_bytes


_CHANNELS: dict[torch.device, Channel] = {}


def _disown_channels() -> None:
    """A dead thread may hold a channel's lock. To free its buffers would call CUDA, and abort."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_CHANNELS.values()]))
    _CHANNELS.clear()


os.register_at_fork(after_in_child=_disown_channels)


def channel_to(device: torch.device) -> Channel:
    return _CHANNELS.get(device) or _CHANNELS.setdefault(device, Channel(device))


def transfer_stats() -> TransferStats:
    """How many copies layers have made to and from devices, and of how many bytes.

    It covers the layers that move distinct rows, on all of this process's devices together.
    """
    each = [channel.counts for channel in _CHANNELS.copy().values()]
    return TransferStats(*map(sum, zip([0] * 5, *each, strict=True)))


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    # A tensor with one element or none passes for contiguous, whatever its stride.
    return flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8)


def _wait_for(event: Any, device: torch.device) -> None:
    with torch.cuda.device(device):  # A new thread would start on the first device.
        event.synchronize()


def _nothing() -> None:
    pass
