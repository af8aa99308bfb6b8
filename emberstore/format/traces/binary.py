"""Traces in Parquet, Arrow IPC or .npy files."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from emberstore.format.vectors.arrow import ipc_reader, scan_ipc, scan_parquet
from emberstore.format.vectors.errors import Fault, decoding, shown
from emberstore.format.vectors.npy import npy_array, read_slices, to_arrow
from emberstore.format.vectors.source import Chunk, positions_after, rows_per_chunk

from .columns import Columns, choose

_MAX_ARROW_ROWS = 1 << 16  # a cell may be a long list


def open_arrow(path: Path, wanted: Sequence[str], *, parquet: bool) -> Columns:
    with decoding(), pa.memory_map(str(path)) as file:
        names = (pq.read_schema(file) if parquet else ipc_reader(file).schema).names
    chosen = [names[place] for place in choose(names, wanted)]
    for name in chosen:
        if names.count(name) > 1:
            raise Fault(f"several columns are named {shown(name)}; rename them")
    rows = min(rows_per_chunk(8 * len(chosen)), _MAX_ARROW_ROWS)

    def chunks() -> Iterator[Chunk]:
        done = 0
        with closing((scan_parquet if parquet else scan_ipc)(path, chosen, rows)) as batches:
            while True:
                with decoding(done + 1):
                    batch, progress = next(batches, (None, (0, 0)))
                if batch is None:
                    return
                columns = {name: batch[name] for name in chosen}
                yield Chunk(positions_after(done, len(batch)), columns, progress)
                done += len(batch)

    return Columns(chosen, chunks)


def open_npy(path: Path, wanted: Sequence[str]) -> Columns:
    """Unless columns are chosen, each row of a matrix is one list of ids."""
    stored = npy_array(path)
    if stored.dtype.hasobject:
        raise Fault(
            "the array is pickled, and loading it could run code; save it as integers, or as "
            "numpy.array(words, dtype=str)"
        )
    kind, size = stored.dtype.kind, stored.dtype.itemsize
    is_ids = (kind in "iuf" and size <= 8) or (kind in "US" and size > 0)
    if not is_ids or len(stored.shape) not in (1, 2) or not stored.width:
        raise Fault(
            f"the array is {stored.dtype} of shape {stored.shape}; save a vector or a matrix of "
            "integers or words"
        )
    places = choose([str(n + 1) for n in range(stored.width)], wanted) if wanted else []
    names = [str(place + 1) for place in places] or ["all"]

    def chunks() -> Iterator[Chunk]:
        rows, total = rows_per_chunk(stored.width * max(size, 8)), stored.shape[0]
        with closing(read_slices(stored, rows)) as slices:
            for done in range(0, total, rows):
                with decoding(done + 1):
                    part = next(slices).reshape(-1, stored.width)
                    columns = [to_arrow(part[:, place].copy()) for place in places] or [
                        pa.FixedSizeListArray.from_arrays(to_arrow(part.ravel()), stored.width)
                    ]
                cells = dict(zip(names, columns, strict=True))
                yield Chunk(positions_after(done, len(part)), cells, (done + len(part), total))

    return Columns(names, chunks)
