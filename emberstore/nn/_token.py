"""What saved weights record of a table. Its rows stay in the store, so only their state's name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from emberstore.store.store import Table


def of(table: Table) -> NDArray[np.uint8]:
    return np.array(list(bytes.fromhex(table.state_token)), np.uint8)


def require(table: Table, saved: Any, way_out: str) -> None:
    """`way_out` says how the framework loads some weights and not others."""
    if not np.array_equal(saved, of(table)):
        raise RuntimeError(
            f"table {table.name!r} is not in the state that these weights were saved beside. Open, "
            "roll back or restore its store to that commit or snapshot first. To load the other "
            f"weights anyway, {way_out}"
        )
