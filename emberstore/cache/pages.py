"""Memory that is taken from the system as it is touched, and can be resized without a copy."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK = 18


class Pages:
    """A zero-filled anonymous map of at least `size_bytes`."""

    def __init__(self, size_bytes: int) -> None:
        self._map = _new_map(_rounded(size_bytes))

    def view(self, size_bytes: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._map, np.uint8, size_bytes)

    def resize(self, size_bytes: int) -> None:
        """Keep the contents. Drop all views first, or this has to copy."""
        size_bytes = _rounded(size_bytes)
        try:
            self._map.resize(size_bytes)
        except (AttributeError, BufferError, OSError, SystemError):  # a live view, or no mremap
            fresh, kept = _new_map(size_bytes), min(size_bytes, len(self._map))
            fresh[:kept] = memoryview(self._map)[:kept]
            self._map = fresh


def _rounded(size_bytes: int) -> int:
    # Linux aligns a map for huge pages if its length is a multiple of theirs.
    unit = _HUGE_PAGE_BYTES if size_bytes >= 4 * _HUGE_PAGE_BYTES else mmap.PAGESIZE
    return max(1, -(-size_bytes // unit)) * unit


def _new_map(size_bytes: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"no room for {size_bytes} bytes of cache; lower capacity") from error
    if sys.platform == "linux":
        # Huge pages spare a TLB miss on each row. Forked data-loader workers get no copy of the
        # cache, which would otherwise be duplicated page by page as training rewrites it.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                pages.madvise(advice)
    return pages
