"""What `/metrics` shows. Each process writes to files, and whichever is asked adds them all up.

`prometheus_client` chooses that mode as it is imported, so its variable has to be set by then.
"""

import contextlib
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from emberstore.store.following import FollowStatus

_Mode = Literal["livesum", "livemin", "livemax"]

_BUCKETS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)]
# Each table's counts, by their keys in `Store.metrics`.
_COUNTS = {
    "hits": "Distinct ids of a lookup whose row was cached.",
    "misses": "The other distinct ids.",
    "unknown_ids": "Misses that had no row.",
    "disk_reads": "Records read from disk.",
}
_TABLE_LEVELS: dict[str, tuple[str, _Mode, str]] = {
    "hit_rate": ("hit_rate", "livemin", "Hits among the distinct ids so far, in the worst worker."),
    "rows": ("rows", "livemax", "Rows in the table."),
    "cached_rows": ("cached_rows", "livesum", "Rows in the caches of all workers."),
    "cache_bytes": ("cache_bytes", "livesum", "The memory of those."),
    "disk_bytes": ("disk_bytes", "livemax", "The table's files."),
}
_STORE_LEVELS: dict[str, tuple[str, _Mode, str]] = {
    "step": ("step", "livemin", "The lowest step that a worker serves."),
    "commit": ("commit", "livemin", "The number of the oldest commit that a worker serves."),
    "commit_age_secs": ("commit_age_seconds", "livemax", "The age of that commit."),
}


class WorkerGauges:
    def __init__(self) -> None:
        self._requests = _counter("requests", "Lookup requests.", "table", "status")
        self._secs = Histogram(
            *("emberstore_request_seconds", "From a lookup's headers to its answer.", ["table"]),
            registry=None,
            buckets=_BUCKETS,
        )
        self.failed_refreshes = _counter("failed_refreshes", "Tries to move to a new commit.")
        self._counts = {key: _counter(key, text, "table") for key, text in _COUNTS.items()}
        self._levels = {key: _gauge(*how, "table") for key, how in _TABLE_LEVELS.items()}
        self._store_levels: dict[str, Gauge] = {}
        self._last: Mapping[str, float] = {}
        self.lock = threading.Lock()  # whoever takes figures for `follow` holds it

    def note_request(self, table: str, status: int, secs: float) -> None:
        self._requests.labels(table, status).inc()
        if status == 200:
            self._secs.labels(table).observe(secs)

    def follow(self, figures: Mapping[str, float]) -> None:
        """Take the result of `Store.metrics`. What it no longer has, a dropped table's, is 0."""
        for name, value in (dict.fromkeys(self._last, 0.0) | {**figures}).items():
            table, _, key = name.rpartition("/")
            if table and key in self._counts:
                more = value - self._last.get(name, 0)
                self._counts[key].labels(table).inc(more if more >= 0 else value)
            elif table and key in self._levels:
                self._levels[key].labels(table).set(value)
            elif name in _STORE_LEVELS:  # a gauge that was made sooner would show 0 until now
                if name not in self._store_levels:
                    self._store_levels[name] = _gauge(*_STORE_LEVELS[name])
                self._store_levels[name].set(value)
        self._last = figures


class FollowerGauges:
    def __init__(self) -> None:
        self._pulls = _counter("pulls", "Tries to pull the feed.")
        self._failed = _counter("failed_pulls", "Those that failed.")
        self._links = _gauge("feed_lag_links", "livemax", "Links of the feed that are not pulled.")
        self._secs = _gauge("feed_lag_seconds", "livemax", "How far the store is behind the feed.")
        self._tried = _gauge("last_pull_timestamp_seconds", "livemax", "When the last try ended.")
        self._last = FollowStatus()

    def follow(self, status: FollowStatus) -> None:
        self._pulls.inc(status.pulls - self._last.pulls)
        self._failed.inc(status.failed_pulls - self._last.failed_pulls)
        self._links.set(status.lag_links)
        self._secs.set(status.lag_secs)
        self._tried.set_to_current_time()
        self._last = status


def exposition() -> bytes:
    _forget_dead_workers()
    MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    return generate_latest(registry)


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"emberstore_{name}", text, labels, registry=None)


def _gauge(name: str, mode: _Mode, text: str, *labels: str) -> Gauge:
    return Gauge(f"emberstore_{name}", text, labels, registry=None, multiprocess_mode=mode)


def _forget_dead_workers() -> None:
    """Their counts go on adding to the totals, but their step would stay the lowest for ever."""
    for file in Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob("gauge_live*.db"):
        process = int(re.findall(r"\d+", file.name)[-1])
        try:
            os.kill(process, 0)
        except (ProcessLookupError, PermissionError):
            with contextlib.suppress(FileNotFoundError):  # another worker may have been faster
                mark_process_dead(process)  # type: ignore[no-untyped-call]
