"""A long run on ids that keep changing, in which nothing may pile up.

The gauges are read after each round. The first third of the rounds is for warming up. Each gauge's
mean over the last third may exceed that over the middle third by its allowance, and no more. The
allowances do not grow with the run, so a longer one catches a slower leak.
"""

import gc
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import emberstore as es
from emberstore.tools.stressing.gauges import disk_bytes
from torture import trials
from torture.straining import footprint
from torture.straining.passing_ids import NEW_PER_STEP, PassingIds
from torture.trials import require

_STEPS_PER_ROUND = 10
FEWEST_ROUNDS = 60
_SCATTERING = 0x1E3779B97F4A7C15


class Gauge(NamedTuple):
    name: str
    read: Callable[[Path], int]
    allowance: int


GAUGES = [
    Gauge("KiB of memory", lambda _: footprint.memory_bytes() >> 10, 8 << 10),
    Gauge("Python objects", lambda _: sys.getallocatedblocks(), 1_000),
    Gauge("open files", lambda _: footprint.open_files(), 5),
    Gauge("threads", lambda _: footprint.threads(), 1),
    Gauge("KiB on disk", lambda path: disk_bytes(path) >> 10, 4 << 10),
    Gauge("files on disk", lambda path: sum(1 for _ in path.rglob("*")), 10),
]


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Admit, expire and commit ever-new ids: memory, files, threads and disk must level off."""
    outcomes, path, now = Counter[str](), folder / "store", 0
    deadline, readings = time.monotonic() + count, folder / "readings"
    with (
        es.Store(path, clock=lambda: now, disk_buffer="8MiB") as store,
        es.Store(path, read_only=True, disk_buffer="8MiB") as reader,
        readings.open("w", buffering=1) as log,  # or the readings themselves would be a leak
    ):
        # Deletions are recorded for deltas: in turn, after one snapshot for good, and not at all.
        streams = [
            PassingIds(store, "scattered", _SCATTERING, seed),
            PassingIds(store, "rising", 1, seed + 1),
            PassingIds(store, "falling", -1, seed + 2),
        ]
        while (rounds := outcomes["commits"]) < FEWEST_ROUNDS or time.monotonic() < deadline:
            for _ in range(_STEPS_PER_ROUND):
                now += 1
                for stream in streams:
                    stream.train(now)
                    outcomes["new ids"] += NEW_PER_STEP
            outcomes["rows expired"] += sum(stream.evict(now) for stream in streams)
            if rounds % 10 == 5:
                tables = ["scattered", "rising"] if rounds == 5 else ["scattered"]
                store.snapshot(folder / "snapshot", tables=tables)
                shutil.rmtree(folder / "snapshot")
            store.commit(now, keep="recent" if rounds % 5 == 0 else None)
            outcomes["commits"] += 1
            reader.refresh()
            checked = streams[rounds % len(streams)]
            checked.check(reader[checked.table.name])
            reader[checked.table.name].lookup(range(1_000))
            if rounds % 5 == 0:
                gc.collect()
            print(*(gauge.read(path) for gauge in GAUGES), file=log)
        for stream in streams:
            stream.check(stream.table)
    columns = zip(
        *(map(int, line.split()) for line in readings.read_text().splitlines()), strict=True
    )
    for gauge, column in zip(GAUGES, columns, strict=True):
        outcomes.update(plateau(gauge, column))
    return outcomes


def plateau(gauge: Gauge, readings: Sequence[int]) -> dict[str, int]:
    third = len(readings) // 3
    middle, last = (statistics.fmean(part) for part in (readings[third:-third], readings[-third:]))
    require(
        last - middle <= gauge.allowance,
        f"{gauge.name} rose from {middle:,.0f} to {last:,.0f}, by more than {gauge.allowance:,}",
    )
    return {
        f"{gauge.name}, mean of the middle third": round(middle),
        f"{gauge.name}, mean of the last third": round(last),
        f"{gauge.name}, most": max(readings),
    }


if __name__ == "__main__":
    trials.main(run, count=1_800, unit="seconds")
