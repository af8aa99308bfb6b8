"""How a table's files fall into ranges of keys, and what merging each range would gain.

A partition is a range with runs of its own. New files are cut at the partitions' borders, so each
can be merged alone, and a merge needs room for only that share of the table. Borders are not
stored: they are the places that no file reaches across. In a partition that has grown too large,
new files are cut at further places too, and so its next merge splits it.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from emberstore.tiers.disk.keys import space_of
from emberstore.tiers.disk.live_files import (
    MAX_FILE_BYTES,
    Files,
    bottom_of,
    bytes_of,
    clusters_of,
    in_order,
    runs_of,
)

# More partitions would make smaller merges, but each write buffer becomes a file in every one.
_PARTITIONS, _MIN_PARTITION_BYTES = 16, 16 << 20
_CHEAP = 16  # a merge of up to so many of the smallest partitions is not worth putting off
# A probe of one more filter costs far less than merging a row once more, but a commit links every
# file. So a partition may have more runs the larger it is.
_FEWEST_RUNS, _MOST_RUNS, _BYTES_PER_RUN = 4, 40, 2 << 20
# Later partitions may have up to so many more, or all would be merged between the same two commits.
_STAGGER_RUNS = 24


class Partition(NamedTuple):
    files: Files
    size_bytes: int
    runs: int
    stale_bytes: int  # an estimate of what a merge of all its runs would free
    position: float  # among its table's partitions, from 0 to 1

    @classmethod
    def of(cls, files: Files, stale_bytes: int = 0, position: float = 0) -> "Partition":
        return cls(files, bytes_of(files), len({file.run for file in files}), stale_bytes, position)

    @property
    def kept_bytes(self) -> int:
        return self.size_bytes - self.stale_bytes

    @property
    def gain(self) -> float:
        """The bytes that a merge would free for each that it writes."""
        return self.stale_bytes / max(1, self.kept_bytes)

    @property
    def crowding(self) -> float:
        """Its runs, as a multiple of how many it should have at most."""
        most = _MOST_RUNS + _STAGGER_RUNS * self.position
        return self.runs / min(_FEWEST_RUNS + self.size_bytes // _BYTES_PER_RUN, most)

    def above_mixed_files(self) -> "Partition":
        """The runs that are newer than any file with several spaces, which only merges with all."""
        floor = max((file.run for file in self.files if file.space is None), default=0)
        return Partition.of(tuple(file for file in self.files if file.run > floor))

    def newest_runs(self) -> Files:
        """What to merge for the sake of fewer runs: the newest, up to one that outweighs them."""
        first, second, *older = runs_of(self.files)
        chosen = first + second
        for run in older:
            if 4 * bytes_of(run) > 3 * bytes_of(chosen):
                break
            chosen += run
        # A file with several spaces may delete notes in older ones, and a merge drops all notes.
        return self.files if any(file.space is None for file in chosen) else chosen


class Partitioning:
    """A table's files but for its notes, given how many bytes its live records take in files."""

    def __init__(self, files: Files, live_bytes: int, row_bytes: int) -> None:
        self.files, self.live_bytes = files, live_bytes
        clusters = clusters_of(file for file in files if not file.is_notes)
        # The counts say how much is stale in all, and the newer runs say where that may be.
        bounds = {cluster: _most_stale(cluster, row_bytes) for cluster in clusters}
        record_bytes = bytes_of(file for file in files if file.has_records)
        self.stale_bytes = max(0, min(record_bytes - live_bytes, sum(bounds.values())))
        share = self.stale_bytes / max(1, sum(bounds.values()))
        kept_bytes = sum(map(bytes_of, clusters)) - self.stale_bytes
        target = max(kept_bytes // _PARTITIONS, _MIN_PARTITION_BYTES)
        self.file_bytes = min(3 * target // 2, MAX_FILE_BYTES)
        groups = _grouped(clusters, target)
        self.partitions = [
            Partition.of(
                in_order(file for cluster in group for file in cluster),
                int(share * sum(bounds[cluster] for cluster in group)),
                number / len(groups),
            )
            for number, group in enumerate(groups)
        ]
        borders = [min(file.first for file in part.files) for part in self.partitions[1:]]
        splits = [_splits(part, target) for part in self.partitions]
        self.cuts = sorted(itertools.chain(borders, *splits))
        # A table that is being filled has nothing stale, so it would keep its first partitions.
        self.cheap_to_split = [
            part
            for part, group, keys in zip(self.partitions, groups, splits, strict=True)
            if keys
            and len(group) == 1 < part.runs
            and part.size_bytes < _CHEAP * _MIN_PARTITION_BYTES
        ]


def _grouped(clusters: list[Files], target_bytes: int) -> list[list[Files]]:
    """Neighbours in one space join if they fit together, or if either is too small to stand.

    Small ones first join each other. In a large table, each file that overlaps none is small.
    """
    packed = _joined([[cluster] for cluster in clusters], lambda a, b: a + b <= target_bytes)
    return _joined(packed, lambda a, b: min(a, b) < target_bytes // 4)


def _joined(parts: list[list[Files]], may_join: Callable[[int, int], bool]) -> list[list[Files]]:
    """`may_join` is given the bytes of a group so far, and those of the next part."""
    groups: list[list[Files]] = []
    group_bytes, space = 0, -1
    for part in parts:
        size = sum(map(bytes_of, part))
        if not may_join(group_bytes, size) or space_of(part[0][0].first) != space:
            groups.append([])
            group_bytes, space = 0, space_of(part[0][0].first)
        groups[-1] += part
        group_bytes += size
    return groups


def _splits(partition: Partition, target_bytes: int) -> list[int]:
    """Halves, quarters or so of an old run's index. They stay put while the partition grows."""
    pieces = 1 << (4 * partition.kept_bytes // (5 * target_bytes)).bit_length()
    for run in reversed(runs_of(partition.files)) if pieces > 1 else ():
        if ranks := [rank for file in run for rank in file.spaced_ranks][:-1]:
            return [*{ranks[len(ranks) * n // pieces] + 1 for n in range(1, pieces)}]
    return []


def _most_stale(cluster: Files, row_bytes: int) -> int:
    """Each entry of a newer run may replace one of its own size, and each deletion a row."""
    records = tuple(file for file in cluster if file.has_records)
    deletions, size = sum(file.deletions for file in records), bytes_of(records)
    return min(size, size - bytes_of(bottom_of(records)) + deletions * row_bytes)
