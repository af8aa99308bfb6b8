"""Reading and checking the blocks that a few ids need from one file, all at once."""

import time
from typing import Any, NamedTuple

import numpy as np
from numba import types

from emberstore._base import aio
from emberstore._base.intrinsics import address
from emberstore._base.jit import inline
from emberstore._base.record import Ints
from emberstore.tiers.sst import blocks
from emberstore.tiers.sst.blocks import SIZE_BITS, SLACK_BYTES, TRAILER_BYTES

_PAGE_BYTES = 4096
_MAX_BYTES = 1 << 20
# A read that takes longer, and a nanosecond a byte, has missed the page cache. Asking Linux
# instead would not work on every filesystem.
_WAIT_NANOS = 20_000
_CLOCK = time.CLOCK_MONOTONIC

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_pread = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))


class Window(NamedTuple):
    alignment: int  # of a read's offset and size
    handles: Ints  # which block each id needs; neighbours may need the same
    blocks: Ints  # where it is, once read
    memory: Any
    requests: Any
    pointers: Ints
    events: Any
    clock: Ints  # seconds and nanoseconds
    waited: Ints  # one number: whether the last reads had to wait for the disk

    @classmethod
    def for_ids(cls, count: int, block_bytes: int, alignment: int) -> "Window":
        each_bytes = block_bytes + 2 * alignment
        size = max(1, min(count, aio.DEPTH, _MAX_BYTES // each_bytes))
        return cls(
            alignment,
            np.empty(size, np.int64),
            np.empty(size, np.int64),
            np.empty(size * each_bytes + 4 * _PAGE_BYTES, np.uint8),
            np.zeros(size, aio.REQUEST),
            np.empty(size, np.int64),
            np.empty(size, aio.EVENT),
            np.empty(2, np.int64),
            np.zeros(1, np.int64),
        )


@inline
def block_at(window: Window, i: Any) -> Any:
    """The address and size of a block that has been read."""
    return window.blocks[i], window.handles[i] & ((1 << SIZE_BITS) - 1)


@inline
def read_blocks(window: Window, count: Any, descriptor: Any, salt: Any, queue: Any) -> bool:
    """Read the blocks of the first handles. Returns whether all are whole."""
    planned, queued = _plan(window, count, descriptor), 0
    if queue != aio.NO_QUEUE and planned > 1:
        queued = aio.read_together(queue, window.requests, planned, window.pointers, window.events)
    for event in window.events[:queued]:
        if not _arrived_whole(window, event.tag, event.result, salt):
            return False
    return bool(planned >= 0) and _read_in_turn(window, queued, planned, salt)


@inline
def _read_in_turn(window: Window, start: Any, stop: Any, salt: Any) -> bool:
    """Once one read has missed the page cache, the disk is told of all that follow."""
    may_tell, waited, before = window.alignment == 1, window.waited[0], _now(window)
    window.waited[0] = False
    for i in range(start, stop):
        if waited and may_tell:
            aio.start_into_page_cache(window.requests, i, stop)
            may_tell = False
        request = window.requests[i]
        got = _pread(request.descriptor, request.buffer, request.size, request.offset)
        if not _arrived_whole(window, request.tag, got, salt):
            return False
        now = _now(window)
        waited, before = now - before > _WAIT_NANOS + got, now
        window.waited[0] |= waited
    return True


@inline
def _now(window: Window) -> Any:
    _clock_gettime(_CLOCK, address(window.clock, 0))
    return 1_000_000_000 * window.clock[0] + window.clock[1]


@inline
def _plan(window: Window, count: Any, descriptor: Any) -> Any:
    """Make a request for each distinct block. Returns their number, or -1 if they do not fit."""
    start, alignment, planned = address(window.memory, 0), window.alignment, 0
    free, end = (start + _PAGE_BYTES - 1) & -_PAGE_BYTES, start + len(window.memory) - SLACK_BYTES
    for i in range(count):
        if i and window.handles[i] == window.handles[i - 1]:
            window.blocks[i] = window.blocks[i - 1]
            continue
        request, offset = window.requests[planned], window.handles[i] >> SIZE_BITS
        lead = offset & (alignment - 1)
        window.blocks[i] = free + lead
        size = (lead + block_at(window, i)[1] + TRAILER_BYTES + alignment - 1) & -alignment
        if free + size > end:
            return -1
        request.tag, request.descriptor = i, descriptor
        request.buffer, request.size, request.offset = free, size, offset - lead
        free, planned = free + size, planned + 1
    return planned


@inline
def _arrived_whole(window: Window, i: Any, got_bytes: Any, salt: Any) -> bool:
    (block, size), offset = block_at(window, i), window.handles[i] >> SIZE_BITS
    if got_bytes < (offset & (window.alignment - 1)) + size + TRAILER_BYTES:
        return False
    return blocks.is_whole(block, size, offset, salt)
