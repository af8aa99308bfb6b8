"""A user's function over every row of a table: applied to all of them, or to none."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from emberstore._base.record import HEADER, Chunk, Records, as_matrix, joined, select
from emberstore._rules.custom import DELETE
from emberstore.cache import kernels
from emberstore.format.layout import headers_of
from emberstore.format.streams import Meter
from emberstore.tiers import bulk
from emberstore.tiers.cold import ColdTable
from emberstore.tiers.residency import Residency
from emberstore.tiers.rules import Prepared


class Transformed(NamedTuple):
    changed: int
    deleted: int


def transform(
    tiers: Residency, scratch: ColdTable, rule: Prepared, meter: Meter, ready: Callable[[], object]
) -> Transformed:
    """The outcome goes to `scratch` first: a changed row whole, a deleted one as its header."""
    scratch.load(_outcomes(tiers, rule, meter))
    ready()
    changed = deleted = 0
    nothing = np.empty(0, HEADER)
    with tiers.health.changing:
        for rows, doomed in scratch.stream():
            tiers.erase(Chunk(doomed, nothing))
            if len(rows):
                bulk.put_rows(tiers, joined([rows]), Chunk(rows, nothing))
            changed, deleted = changed + len(rows), deleted + len(doomed)
    return Transformed(changed, deleted)


def _outcomes(tiers: Residency, rule: Prepared, meter: Meter) -> Iterator[Chunk]:
    for before, _ in bulk.read(tiers, meter).chunks:
        after: Records = joined([before])
        answers = np.empty(len(after), np.int32)
        cells = as_matrix(after, tiers.state.settings.dtype)
        if kernels.apply_each(cells, rule.call, answers) >= 0:
            raise rule.refusal()
        doomed = answers == DELETE
        if (odd := ~doomed & (answers != 0)).any():
            raise ValueError(
                f"{rule.name} must return nothing or es.DELETE, but returned {answers[odd][0]} for "
                f"id {after['id'][odd][0]}; nothing was changed"
            )
        differs = (as_matrix(after, "int64") != as_matrix(before, "int64")).any(axis=1)
        yield Chunk(select(after, differs & ~doomed), headers_of(select(before, doomed)))
