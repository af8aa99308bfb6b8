"""A table against what it must hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base.record import Bools, Ints
from emberstore.format.layout import values_of
from emberstore.format.streams import Progress
from emberstore.store.store import Table
from emberstore.tools.stressing.expected import Expected, Part

_EXAMPLES = 3  # of each kind of fault
_LOOKUP_EVERY = 251


@dataclass
class Findings:
    rows: int = 0  # found by the scan and compared
    wrong_rows: int = 0
    missing_rows: int = 0
    extra_rows: int = 0
    sampled_rows: int = 0  # looked up after the reopen
    wrong_samples: int = 0
    steps: int = 0  # whose lookups were compared, every vector of them
    wrong_steps: int = 0
    problems: list[str] = field(default_factory=list)  # the first few of each kind

    def _note(self, kind: str, subjects: Ints, message: str) -> None:
        """Count faults in the field `kind`. `message` has {} for an id or a step."""
        before = getattr(self, kind)
        self.problems += map(message.format, subjects[: max(0, _EXAMPLES - before)].tolist())
        setattr(self, kind, before + len(subjects))

    def _require(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            self.problems.append(f"{what} is {found}, not {wanted}")


def check_rows(table: Table, expected: Expected, findings: Findings, progress: Progress) -> None:
    """Walk the scan and the expected parts side by side: both come in the order of the ids."""
    scan, total, done = _Scan(iter(table.scan())), len(table), 0
    for part in expected.parts():
        found = np.zeros(len(part.ids), np.bool_)
        for batch in scan.through(part.ids[-1]):
            _compare(batch, part, found, findings)
        findings._note("missing_rows", part.ids[~found], "the row of id {} is missing")
        _look_up_sample(table, part, findings)
        done += len(part.ids)
        progress(min(done, total), total)
    for batch in scan.through(np.iinfo(np.int64).max):
        _note_extra(values_of(batch["id"]), findings)


def check_lookups(prints: Any, expected: Expected, findings: Findings) -> None:
    findings.steps = len(prints)
    wrong = np.flatnonzero(prints != expected.lookup_prints) + 1
    findings._note("wrong_steps", wrong, "the lookup of step {} returned a wrong vector")


class _Scan:
    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._next = next(batches, None)

    def through(self, last_id: int) -> Iterator[pa.RecordBatch]:
        """The rows that come before the first with a higher id."""
        while (batch := self._next) is not None:
            beyond = np.flatnonzero(values_of(batch["id"]) > last_id)
            if len(beyond):
                self._next = batch[beyond[0] :]
                yield batch[: beyond[0]]
                return
            yield batch
            self._next = next(self._batches, None)


def _compare(batch: pa.RecordBatch, part: Part, found: Bools, findings: Findings) -> None:
    ids = values_of(batch["id"])
    positions = part.ids.searchsorted(ids)
    genuine = (part.ids[positions] == ids) & ~found[positions]
    genuine[1:] &= ids[1:] > np.maximum.accumulate(ids)[:-1]
    if not genuine.all():
        _note_extra(ids[~genuine], findings)
        batch, ids, positions = batch.filter(genuine), ids[genuine], positions[genuine]
    found[positions] = True
    findings.rows += len(ids)
    differing = {
        name: _differ(values_of(batch[name]), values[positions])
        for name, values in part.columns.items()
    }
    wrong = np.flatnonzero(np.logical_or.reduce([*differing.values()]))
    for at in wrong[:_EXAMPLES]:
        names = ", ".join(name for name, rows in differing.items() if rows[at])
        findings._note("wrong_rows", ids[at : at + 1], f"the row of id {{}} has a wrong {names}")
    findings.wrong_rows += len(wrong[_EXAMPLES:])


def _note_extra(ids: Ints, findings: Findings) -> None:
    findings._note("extra_rows", ids, "the row of id {} is extra, repeated or out of order")


def _look_up_sample(table: Table, part: Part, findings: Findings) -> None:
    """A scan passes by the filters and indexes that lookups depend on."""
    ids, vectors = part.ids[::_LOOKUP_EVERY].copy(), part.columns["vector"][::_LOOKUP_EVERY]
    wrong = _differ(table.lookup(ids, train=False), vectors)
    findings.sampled_rows += len(ids)
    findings._note("wrong_samples", ids[wrong], "after the reopen, id {} looks up a wrong vector")


def _differ(found: Any, wanted: Any) -> Bools:
    """For each row, whether any bit does."""
    as_bits = f"u{found.itemsize}"
    differing = found.view(as_bits) != wanted.view(as_bits)
    if not differing.any():  # far quicker than asking row by row
        return np.zeros(len(found), np.bool_)
    rows: Bools = differing.reshape(len(found), -1).any(axis=1)
    return rows
