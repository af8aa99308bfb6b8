"""A store as a notebook shows it."""

import itertools

from emberstore._base.readable import format_bytes, html_table
from emberstore.store.stats import TableStats
from emberstore.tiers.engine import Engine

_MAX_TABLES = 60


def store_html(title: str, engine: Engine) -> str:
    """It waits for no work in the background, so rows that an eviction has doomed may count."""
    stats = {name: TableStats._of(table.residency) for name, table in engine.tables.items()}
    used = format_bytes(sum(each.cache_bytes + each.counter_bytes for each in stats.values()))
    resources, rows = engine.resources, []
    for name, each in itertools.islice(stats.items(), _MAX_TABLES):
        settings = engine.tables[name].state.settings
        rows.append(
            {
                "table": name,
                "rows": f"{each.rows:,}",
                "dim": str(settings.dim),
                "dtype": settings.dtype,
                "optimizer": type(settings.optimizer).__name__ if settings.optimizer else "none",
                **each._summary(),
                "disk reads": f"{each.disk_reads:,}",
            }
        )
    facts = [
        "read-only" if engine.folder.read_only else "",
        "" if engine.step is None else f"step {engine.step:,}",
        "changed since its last commit" if engine.changed_since_commit else "",
        f"{used} in caches" if stats else "no tables",
        f"memory {format_bytes(total)}" if (total := resources.memory_bytes) else "",
        f"disk_buffer {format_bytes(resources.disk_buffer_bytes)}",
        f"the first {len(rows)} of {len(stats):,} tables" if len(rows) < len(stats) else "",
    ]
    caption = f"{title}: {', '.join(filter(None, facts))}"
    return html_table(caption, [*rows[0]] if rows else (), ([*row.values()] for row in rows))
