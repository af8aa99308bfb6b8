"""Linux's ways for one thread to have many reads in flight: a queue, and the page cache.

The queue is for direct reads. It needs no library, and containers allow it where they forbid
io_uring. On other systems, or with no queue left to have, blocks are read one after the other.
"""

import contextlib
import ctypes
import errno
import functools
import os
import platform
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numba import types

from emberstore._base.intrinsics import address
from emberstore._base.jit import inline

DEPTH = 64
NO_QUEUE = 0

# These are Linux's `struct iocb`, in which zero asks for a read, and its `struct io_event`.
REQUEST = np.dtype(
    {
        "names": ["tag", "descriptor", "buffer", "size", "offset"],
        "formats": ["i8", "i4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
EVENT = np.dtype([("tag", "i8"), ("request", "i8"), ("result", "i8"), ("unused", "i8")])

_CALL_NUMBERS = {"x86_64": (206, 207, 209, 208, 221), "aarch64": (0, 1, 2, 4, 223)}
_KNOWN = sys.platform == "linux" and platform.machine() in _CALL_NUMBERS
_SETUP, _DESTROY, _SUBMIT, _GET_EVENTS, _ADVISE = _CALL_NUMBERS.get(platform.machine(), (-1,) * 5)
_WILL_NEED = 3
_AT_FDCWD, _STATX_DIOALIGN = -100, 0x2000
_STATX = struct.Struct("I148x2I96x")  # It has a mask, and the alignments of memory and of offsets.
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))

# Destroying a queue takes tens of milliseconds, so they are kept until a store closes. Whoever pops
# one has sole use of it. A forked child gets none.
_idle: list[int] = []
_usable = _KNOWN
os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def borrowed_queue() -> Iterator[int]:
    try:
        queue = _idle.pop()
    except IndexError:
        queue = _new_queue()
    try:
        yield queue
    finally:
        if queue != NO_QUEUE:
            _idle.append(queue)


@functools.cache
def is_available() -> bool:
    with borrowed_queue() as queue:
        return queue != NO_QUEUE


def stated_alignment(path: Path) -> int:
    """What direct reads of a file need, or 0. Linux tells since 6.1, for some filesystems."""
    answer = ctypes.create_string_buffer(_STATX.size)
    with contextlib.suppress(AttributeError):  # Not every C library has this call.
        ctypes.CDLL(None).statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_DIOALIGN, answer)
    mask, *alignments = _STATX.unpack(answer.raw)
    return int(max(alignments)) if mask & _STATX_DIOALIGN else 0


def free_idle_queues() -> None:
    """Destroy them in the background. A store that still reads makes new ones, which is quick."""

    def destroy(count: int) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(count):
                _succeeds(_DESTROY, _idle.pop())

    if count := len(_idle):
        with contextlib.suppress(RuntimeError):  # No thread starts at exit, which frees them too.
            threading.Thread(
                target=destroy, args=[count], name="emberstore-aio", daemon=True
            ).start()


def _new_queue() -> int:
    global _usable
    queue = ctypes.c_long(0)
    if not (_usable and _succeeds(_SETUP, DEPTH, ctypes.addressof(queue))):
        return NO_QUEUE
    # A sandbox that allowed reads to start, but no wait for them, would hang the search.
    if not _succeeds(_GET_EVENTS, queue.value, 0, 0, 0, 0) and ctypes.get_errno() != errno.EINTR:
        _usable = False
        _succeeds(_DESTROY, queue.value)
        return NO_QUEUE
    return queue.value


def _succeeds(*numbers: int) -> bool:
    return bool(ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, numbers)) == 0)


@inline
def read_together(queue: Any, requests: Any, count: Any, pointers: Any, events: Any) -> Any:
    """Do the first requests, as many as the system takes. Returns that number of `events`."""
    for i in range(count):
        pointers[i] = address(requests, i)
    taken, done = max(0, _syscall(_SUBMIT, queue, count, address(pointers, 0), 0, 0)), 0
    while done < taken:  # a signal cuts the wait short, but the buffers are still being written
        left = taken - done
        done += max(0, _syscall(_GET_EVENTS, queue, left, left, address(events, done), 0))
    return taken


@inline
def start_into_page_cache(requests: Any, start: Any, stop: Any) -> None:
    if _KNOWN:
        for i in range(start, stop):
            request = requests[i]
            _syscall(_ADVISE, request.descriptor, request.offset, request.size, _WILL_NEED, 0)
