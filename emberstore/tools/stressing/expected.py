"""What the table must hold after training, derived part by part without asking the store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Ints
from emberstore.format.streams import Progress
from emberstore.tools.stressing import reference
from emberstore.tools.stressing.derived import Derived, fingerprints
from emberstore.tools.stressing.history import History
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.traffic import Traffic

_PART_BYTES = 16 << 20
_REPLAY_BYTES = 4 << 20


class Part(NamedTuple):
    """Rows that follow each other."""

    ids: Ints  # ascending
    columns: dict[str, Any]  # as a scan names them


class Expected:
    """`lookup_prints` and `changed_rows` are whole once `parts` has run to its end."""

    def __init__(self, options: StressOptions, folder: Path) -> None:
        self._options = options
        self._derived = Derived(options.rows, options.dim, options.seed)
        self._part_rows = max(1, _PART_BYTES // options._record_bytes)
        self._history = History(folder, self._part_rows)
        self.lookup_prints = np.zeros(options.steps, np.uint64)
        self.changed_rows = np.zeros(-(-options.steps // options._steps_per_commit), np.int64)

    def redraw_traffic(self, progress: Progress) -> None:
        traffic, steps = Traffic(self._options), self._options.steps
        for step in range(1, steps + 1):
            self._history.add(step, traffic.batch(step))
            progress(step, steps)
        self._history.flush()

    def parts(self) -> Iterator[Part]:
        total, size = self._options.rows, self._part_rows
        for number, start in enumerate(range(0, total, size)):
            yield self._part(number, np.arange(start, min(start + size, total)))

    def _part(self, number: int, rows: Ints) -> Part:
        options, lengths = self._options, self._options._lengths
        values = np.zeros((len(rows), sum(lengths.values())), np.float32)
        values[:, : options.dim] = self._derived.first_vectors(rows)
        counts, last_steps = np.zeros((2, len(rows)), np.int64)
        for events in self._history.of_part(number, _REPLAY_BYTES // options._record_bytes):
            positions, steps, sightings = (
                events[name].astype(np.int64) for name in ("position", "step", "sightings")
            )
            grads = self._derived.grads(rows[positions], steps)
            grads *= sightings.astype(np.float32)[:, None]
            updates = reference.Updates(positions, steps, grads)
            looked_up = reference.replay(options.optimizer, values, updates)
            prints = fingerprints(rows[positions], looked_up) * sightings.view(np.uint64)
            np.add.at(self.lookup_prints, steps - 1, prints)
            np.add.at(counts, positions, sightings)
            _note_changes(updates, options._steps_per_commit, last_steps, self.changed_rows)
        arrays = np.split(values, np.cumsum([*lengths.values()])[:-1], axis=1)
        columns = dict(zip(lengths, arrays, strict=True), count=counts, last_seen=last_steps)
        return Part(self._derived.ids(rows), columns)


@kernel
def _note_changes(updates: reference.Updates, interval: int, last_steps: Ints, rows: Ints) -> None:
    """Count each row once for each commit that has a change of it."""
    for i in range(len(updates.steps)):
        position, commit = updates.positions[i], (updates.steps[i] - 1) // interval
        rows[commit] += last_steps[position] <= commit * interval
        last_steps[position] = updates.steps[i]
