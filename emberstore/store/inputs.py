"""Arguments that can be checked only against a table's settings."""

from typing import Any

import numpy as np

from emberstore._base import checks
from emberstore._base.arrays import Ragged, as_vectors
from emberstore._base.record import Floats
from emberstore.cache.bags import MODES, Bags
from emberstore.tiers.table import TieredTable


def vectors(
    table: TieredTable, values: Any, argument: str, shape: tuple[int, ...], *, of_bags: bool = False
) -> Floats:
    dim = table.state.settings.dim
    return as_vectors(values, argument, shape, dim, table.dtype, of_bags=of_bags)


def bags(table: TieredTable, ragged: Ragged, mode: str) -> Bags:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {checks.show(mode)}")
    weights = ragged.weights_in(table.dtype)
    measured = Bags.of(ragged.ids, ragged.offsets, weights, mode, table.state.settings.padding_id)
    if mode != "sum" and not (finite := np.isfinite(measured.divisors)).all():
        raise ValueError(f"the weights of bag {finite.argmin()} overflow {table.dtype}")
    return measured
