"""Which rows each batch has. Any batch can be drawn again, alone, from the seed."""

from collections.abc import Iterator

import numpy as np

from emberstore._base.record import Ints
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.sampling import shuffled, zipf_ranks

_BUILD_BATCH_BYTES = 4 << 20
_MAX_BUILD_BATCH = 1 << 16


class Traffic:
    def __init__(self, options: StressOptions) -> None:
        self._options = options
        keys = np.random.SeedSequence([options.seed, 1]).generate_state(4, np.uint64)
        self._build_key, self._rank_key, self._phase_key, self._scan_key = keys

    def build_batches(self) -> Iterator[Ints]:
        """Every row once."""
        rows, in_order = self._options.rows, self._options.build_order == "sorted"
        size = min(_MAX_BUILD_BATCH, _BUILD_BATCH_BYTES // self._options._row_bytes)
        for start in range(0, rows, size):
            positions = np.arange(start, min(start + size, rows))
            yield positions if in_order else shuffled(self._build_key, rows, positions)

    def batch(self, step: int) -> Ints:
        """The rows of a step, which counts from 1."""
        options = self._options
        seeds = np.random.SeedSequence([options.seed, 2, step])
        if options.traffic == "uniform":
            return np.random.default_rng(seeds).integers(options.rows, size=options.batch)
        scanned = round(options.scan_share * options.batch) if options.traffic == "scan" else 0
        key = seeds.generate_state(1, np.uint64)[0]
        ranks = zipf_ranks(key, options.rows, options.exponent, options.batch - scanned)
        moves = self._moves(ranks, step) if options.traffic == "drift" else None
        popular = shuffled(self._rank_key, options.rows, ranks, moves)
        if not scanned:
            return popular
        positions = np.arange((step - 1) * scanned, step * scanned) % options.rows
        return np.concatenate([popular, shuffled(self._scan_key, options.rows, positions)])

    def _moves(self, ranks: Ints, step: int) -> Ints:
        """How often each rank has passed to another row. They take turns, so drift is steady."""
        period = self._options.drift_steps
        return (step + shuffled(self._phase_key, period, ranks % period)) // period
