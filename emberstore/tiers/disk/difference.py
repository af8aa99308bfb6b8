"""Which records may differ between two commits of a table, as told by their files alone.

Files never change, and those that overlap keep their order. So an id has the same record in both
commits unless it is in a file that only one of them has. That holds whatever lies between the two:
other commits, merges, a rollback or a restore.
"""

import itertools
from typing import NamedTuple

import numpy as np

from emberstore._base.record import Bools, Ints
from emberstore.tiers.disk.families import scan_files
from emberstore.tiers.disk.keys import Space, id_of
from emberstore.tiers.disk.live_files import Files, clusters_of, leaving_errors_to_reads
from emberstore.tiers.disk.sst.scan import MergingScan

_IDS_PER_BATCH = 1 << 14
_LAST_KEY = Space.RECORD.key(2**63 - 1)


class Difference(NamedTuple):
    """Some ids and some ranges of ids. Each array ascends, and no two ranges overlap."""

    ids: Ints
    firsts: Ints
    lasts: Ints

    def covers(self, ids: Ints) -> Bools:
        listed = self.ids.searchsorted(ids, "right") > self.ids.searchsorted(ids)
        covered: Bools = listed | (
            self.firsts.searchsorted(ids, "right") > self.lasts.searchsorted(ids)
        )
        return covered


def between(former: Files, present: Files, most_bytes: int) -> Difference:
    """It lists the ids of the smallest files, up to `most_bytes`, and gives the others' ranges."""
    old, new = _only_in(former, present), _only_in(present, former)
    by_size = sorted(old + new, key=lambda file: file.size_bytes)
    totals = itertools.accumulate(file.size_bytes for file in by_size)
    unlisted = {file for file, total in zip(by_size, totals, strict=True) if total > most_bytes}
    parts = [np.empty(0, np.int64)]
    for files in (old, new):  # the runs of one commit cannot be merged with those of the other
        listed = tuple(file for file in files if file not in unlisted)
        unlisted.update(listed)
        # A damaged file gives its range too, so that a reader can still leave a damaged commit.
        with leaving_errors_to_reads():
            scan = MergingScan(Space.RECORD, _IDS_PER_BATCH, deletions=True)
            parts += (entries.ids.copy() for entries in scan_files(listed, scan))
            unlisted.difference_update(listed)
    clusters = clusters_of(unlisted)
    firsts = [id_of(min(file.first for file in cluster)) for cluster in clusters]
    lasts = [id_of(min(max(file.last for file in cluster), _LAST_KEY)) for cluster in clusters]
    ids = np.sort(np.concatenate(parts))
    ids = np.delete(ids, np.flatnonzero(ids[1:] == ids[:-1]))
    return Difference(ids, np.array(firsts, np.int64), np.array(lasts, np.int64))


def share_indexes(former: Files, present: Files) -> None:
    """Give files what their twins in the former commit hold in memory."""
    twins = {file.footer: file for file in former}
    for file in present:
        if twin := twins.get(file.footer):
            file.share_memory_of(twin)


def _only_in(ours: Files, theirs: Files) -> Files:
    """A footer has a file's name, its size and a number that was drawn for it."""
    common = {file.footer for file in theirs}
    return tuple(file for file in ours if file.has_records and file.footer not in common)
