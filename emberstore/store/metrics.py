"""`Store.metrics`: a store's figures as one flat dict."""

from collections.abc import Sequence

from emberstore.store.session import Session
from emberstore.store.stats import TableStats

_SUMMED = (
    *("rows", "cached_rows", "hits", "misses", "unknown_ids"),
    *("disk_reads", "disk_writes", "cache_bytes", "disk_bytes"),
)
_QUANTILES = {"p50": 0.5, "p99": 0.99}


def of_store(session: Session) -> dict[str, float]:
    """A figure that is not known, such as the step of a store that was given none, is left out."""
    stats = {}
    session.check_caller()
    with session.outline() as engine:
        for name, table in engine.tables.items():
            with session.locks.of_table(name):
                stats[name] = TableStats._of(table.residency)
        origin, step = engine.origin, engine.step
    latencies, figures = session.latencies, _of_tables([*stats.values()])
    figures |= {"lookups": latencies.calls, "lookup_secs": latencies.total_secs}
    if recent := sorted(latencies.recent.copy()):
        for name, share in _QUANTILES.items():
            figures[f"lookup_{name}_secs"] = recent[int(share * len(recent))]
    figures["commit"] = origin.number
    if origin.number:
        figures["commit_age_secs"] = max(0, session.peek_at_clock() - origin.time)
    if step is not None:
        figures["step"] = step
    if status := session.following.status:
        figures |= {key: value for key, value in vars(status).items() if key != "error"}
    for name, own in stats.items():
        figures |= {f"{name}/{key}": value for key, value in _of_tables([own]).items()}
    return figures


def _of_tables(tables: Sequence[TableStats]) -> dict[str, float]:
    figures: dict[str, float] = {key: sum(getattr(t, key) for t in tables) for key in _SUMMED}
    if asked := figures["hits"] + figures["misses"]:
        figures["hit_rate"] = figures["hits"] / asked
    return figures
