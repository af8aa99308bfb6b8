"""A table file for RocksDB to ingest.

rocksdict's own writer takes a Python object for each key and value, and holds the GIL meanwhile.
"""

import secrets
from collections import Counter
from typing import Any, BinaryIO

import numpy as np

from emberstore._base.record import Bytes
from emberstore.tiers.keys import Entries, Space
from emberstore.tiers.sst import encoding, framing
from emberstore.tiers.sst.blocks import (
    BLOCK_BYTES,
    FILTER_BITS,
    FILTER_TAIL_BYTES,
    SIGN,
    SIZE_BITS,
    STORED_KEY_BYTES,
    TRAILER_BYTES,
)
from emberstore.tiers.sst.encoding import ENTRY_ROOM, LISTED

_KEYS_PER_FILTER = 8 * BLOCK_BYTES // FILTER_BITS
_BLOCKS_PER_INDEX = BLOCK_BYTES // 21  # an entry of the index has about so many bytes
_SIZE = (1 << SIZE_BITS) - 1
MAX_VALUE_BYTES = _SIZE - 2 * BLOCK_BYTES  # so that the size of its block fits in a handle


class SstWriter:
    """Data blocks go to the file as entries come. Filters and the index follow them at the end."""

    def __init__(self, file: BinaryIO) -> None:
        self.size_bytes = 0
        self._file = file
        self._salt = 1 + secrets.randbelow(2**32 - 1)
        self._last_key = -1, 0
        self._counts: Counter[str] = Counter()
        self._listings: list[Any] = []
        self._filters: list[tuple[tuple[int, int], Bytes]] = []  # each with its last key
        self._unfiltered: list[tuple[Space, Any]] = []  # ranks, too few to fill a filter

    def add(self, entries: Entries) -> None:
        """At least one entry, with keys that ascend from those before."""
        space, ranks = entries.space, entries.ids.view(np.uint64) ^ SIGN
        if (space, int(ranks[0])) <= self._last_key or (ranks[1:] <= ranks[:-1]).any():
            raise ValueError("keys must ascend")
        values, sizes = entries.data.ctypes.data + entries.starts, np.array(entries.sizes)
        if sizes.max() > MAX_VALUE_BYTES:
            raise ValueError(f"a value is over {MAX_VALUE_BYTES} bytes long")
        self._last_key = space, int(ranks[-1])
        value_bytes = int(sizes.sum())
        out = np.empty(value_bytes + ENTRY_ROOM * len(ranks), np.uint8)
        listing = np.empty(min(len(ranks), 1 + 2 * len(out) // BLOCK_BYTES), LISTED)
        size, count = encoding.data_blocks(
            int(space), ranks, values, sizes, out, self.size_bytes, listing
        )
        self._listings.append(listing[:count].copy())
        self._write(out[:size], listing["handle"][:count].copy())
        self._note_for_filters(space, ranks)
        self._counts["num.entries"] += len(ranks)
        self._counts["deleted.keys"] += len(ranks) - int(np.count_nonzero(sizes))
        self._counts["raw.value.size"] += value_bytes

    def finish(self) -> None:
        counts, data_bytes = self._counts, self.size_bytes
        if self._unfiltered:
            self._make_filter()
        filters = self._write_top([(*key, self._write_block(bits)) for key, bits in self._filters])
        filter_bytes, listing = self.size_bytes - data_bytes, np.concatenate(self._listings)
        parts = np.split(listing, range(_BLOCKS_PER_INDEX, len(listing), _BLOCKS_PER_INDEX))
        index = self._write_top([(*part[-1].item()[:2], self._write_index(part)) for part in parts])
        properties = framing.properties_block(
            {
                **counts,
                "data.size": data_bytes,
                "filter.size": filter_bytes,
                "index.partitions": len(parts),
                "index.size": self.size_bytes - data_bytes - filter_bytes,
                "num.data.blocks": len(listing),
                "num.filter_entries": counts["num.entries"],
                "raw.key.size": STORED_KEY_BYTES * counts["num.entries"],
                "tail.start.offset": data_bytes,
                "top-level.index.size": index & _SIZE,
            }
        )
        handles = {framing.FILTERS: filters, framing.INDEX: index}
        names = framing.names_block(handles | {framing.PROPERTIES: self._write_block(properties)})
        self._write_block(names)
        unchecked = np.frombuffer(bytearray(framing.footer(self._salt, len(names))), np.uint8)
        checksum = encoding.checksum(unchecked, self.size_bytes, self._salt)
        self._append(memoryview(framing.footer(self._salt, len(names), checksum)))

    def _note_for_filters(self, space: Space, ranks: Any) -> None:
        while len(ranks):
            room = _KEYS_PER_FILTER - sum(len(some) for _, some in self._unfiltered)
            self._unfiltered.append((space, ranks[:room]))
            if len(ranks) >= room:
                self._make_filter()
            ranks = ranks[room:]

    def _make_filter(self) -> None:
        lines = -(-FILTER_BITS * sum(len(ranks) for _, ranks in self._unfiltered) // 512)
        bits = np.zeros(64 * lines + FILTER_TAIL_BYTES, np.uint8)
        for space, ranks in self._unfiltered:
            encoding.add_to_filter(int(space), ranks, bits)
        self._filters.append(((space, int(ranks[-1])), bits))
        self._unfiltered = []

    def _write_top(self, listed: list[tuple[int, ...]]) -> int:
        return self._write_index(np.array(listed, LISTED))

    def _write_index(self, listing: Any) -> int:
        out = np.empty(ENTRY_ROOM * len(listing), np.uint8)
        return self._write_block(out[: encoding.index_block(listing, out)])

    def _write_block(self, block: Bytes | bytes) -> int:
        """Returns its handle."""
        handle = self.size_bytes << SIZE_BITS | len(block)
        out = np.frombuffer(bytearray(block) + bytes(TRAILER_BYTES), np.uint8)
        self._write(out, np.array([handle]))
        return handle

    def _write(self, blocks: Bytes, handles: Any) -> None:
        encoding.seal(blocks, self.size_bytes, handles, self._salt)
        self._append(blocks.data)

    def _append(self, data: memoryview) -> None:
        self.size_bytes += len(data)
        while data:  # the file has no buffer, so it may take only a part
            data = data[self._file.write(data) :]
