"""A chain of deltas as one full snapshot."""

import dataclasses
import os

from emberstore._base import checks
from emberstore._base.files import storage_errors
from emberstore.format.snapshot import writer
from emberstore.format.snapshot.chain import Chain
from emberstore.format.streams import Meter, Progress


def merge(
    delta: str | os.PathLike[str], out: str | os.PathLike[str], *, progress: Progress | None = None
) -> None:
    """Write a delta and its bases as one snapshot, which has the delta's id and stands for it.

    `out` is the new snapshot's folder, and `progress` is called with (done, total).
    """
    source, target = checks.path("delta", delta), checks.path("out", out)
    with storage_errors(f"read {source}"):
        chain = Chain(source)
    meter = Meter(progress, [table.info for table in chain.manifest.tables.values()])
    streams = map(chain.stream, chain.manifest.tables)
    absent = (*chain.manifest.dropped, *chain.manifest.left_out)
    with writer.staged_folder(target) as draft:
        writer.write(
            draft,
            dataclasses.replace(chain.manifest, base=None, dropped=(), left_out=absent),
            (stream._replace(chunks=meter.watch(stream.chunks)) for stream in streams),
            chain.snapshots[0].extra(),
        )
