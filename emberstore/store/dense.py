"""`Table.to_numpy`: a whole table as two arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base import machine
from emberstore._base.record import Floats, Ints
from emberstore.format.layout import values_of
from emberstore.store.coordinator import Coordinator


def require_room(name: str, rows: int, dim: int, dtype: np.dtype[Any], peers: Coordinator) -> None:
    copies = 1 if peers.shard.world_size == 1 else 3  # as received, joined and sorted
    needed, available = copies * rows * (8 + dim * dtype.itemsize), machine.memory_bytes()
    if needed > available:
        raise MemoryError(
            f"the {rows:,} rows of table {name!r} take {needed / 2**30:.1f} GiB as arrays, and "
            f"this process may have {available / 2**30:.1f} GiB; iterate over table.scan() instead"
        )


def collect(scan: pa.RecordBatchReader, rows: int, peers: Coordinator) -> tuple[Ints, Floats]:
    """`scan` has the `rows` of this shard."""
    kind = scan.schema.field("vector").type
    dim, dtype = kind.list_size, kind.value_type.to_pandas_dtype()
    ids, vectors, done = np.empty(rows, np.int64), np.empty((rows, dim), dtype), 0
    for batch in scan:
        part = slice(done, done := done + len(batch))
        ids[part], vectors[part] = values_of(batch["id"]), values_of(batch["vector"])
    if peers.shard.world_size == 1:
        return ids, vectors
    each_ids, each_vectors = zip(
        *peers.exchange([[ids, vectors]] * peers.shard.world_size), strict=True
    )
    ids = np.concatenate(each_ids).view(np.int64)
    order = ids.argsort()
    return ids[order], np.concatenate(each_vectors).view(dtype).reshape(-1, dim)[order]
