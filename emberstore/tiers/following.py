"""Deltas applied in place, to a table that holds their base."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from emberstore._base.record import oldest_use
from emberstore.format.streams import Changes, TableInfo
from emberstore.tiers.residency import Residency


def outcome(tiers: Residency, changes: Iterable[Changes]) -> tuple[int, int]:
    """How many rows and counters the table would have after these changes. It changes nothing."""
    rows, waiting = tiers.state.rows, tiers.state.waiting
    for chunk, deleted in changes:
        replaced = tiers.peek(np.concatenate([chunk.ids, deleted]))
        rows += len(chunk.rows) - len(replaced.rows)
        waiting += len(chunk.counters) - len(replaced.counters)
    return rows, waiting


def apply(
    tiers: Residency, changes: Iterable[Changes], words: Iterable[pa.RecordBatch], info: TableInfo
) -> None:
    """Write the changes, whose `outcome` is in `info`. The caller marks this as one change."""
    state = tiers.state
    for chunk, deleted in changes:
        tiers.cold.delete(deleted, remembered=deleted[:0])
        for records in chunk:
            tiers.cold.write(records)
            state.oldest_seen = min(state.oldest_seen, oldest_use(records))
        tiers.uncache(np.concatenate([chunk.ids, deleted]))
    for batch in words:  # between a table's whole copies, words are only added or replaced
        tiers.vocabulary.put(batch)
    state.rows, state.waiting, state.words = info.rows, info.waiting, info.words
    state.updates = info.updates
    state.revision += 1
    state.last_token, state.token_revision = info.token, state.revision
