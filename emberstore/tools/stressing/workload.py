"""The synthetic workload: what each row holds, and which rows each batch has.

Both are functions of the seed, so the check can compute any of it again without having stored it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from emberstore._base.jit import inline, kernel
from emberstore._base.record import Floats, Ints
from emberstore.random import bits, mix, uniform
from emberstore.tools.stressing.options import StressOptions

_SIGN = np.uint64(1 << 63)
_BUILD_BATCH_BYTES = 4 << 20
_MAX_BUILD_BATCH = 1 << 16


class SyntheticRows:
    """A row's id, initial vector and gradients, as functions of its number.

    The int64 range is cut into a span for each row, whose id lies at random in its span. So ids are
    distinct and ascend with the rows' numbers, which is the order of a scan.
    """

    def __init__(self, rows: int, dim: int, seed: int) -> None:
        self._dim = dim
        self._span = np.uint64((2**64 - 1) // rows)
        keys = np.random.SeedSequence([seed, 0]).generate_state(3, np.uint64)
        self._id_key, self._vector_key, self._grad_key = keys

    def ids(self, rows: Ints) -> Ints:
        ids = np.empty(len(rows), np.int64)
        _ids(self._id_key, self._span, rows, ids)
        return ids

    def initial_vectors(self, rows: Ints) -> Floats:
        vectors = np.empty((len(rows), self._dim), np.float32)
        _initial_vectors(self._vector_key, rows, vectors)
        return vectors

    def grads(self, rows: Ints, steps: Ints) -> Floats:
        """Odd sixteenths between -1 and 1: never zero, and a sum of equal ones is exact."""
        grads = np.empty((len(rows), self._dim), np.float32)
        _grads(self._grad_key, rows, steps, grads)
        return grads


def checksums(rows: Ints, vectors: Floats) -> Any:
    """A 64-bit hash of each row's number and vector. Their sum wraps, so it ignores order."""
    hashes = np.empty(len(rows), np.uint64)
    _checksums(rows, np.ascontiguousarray(vectors).view(np.uint32), hashes)
    return hashes


@kernel
def _ids(key: Any, span: Any, rows: Ints, ids: Ints) -> None:
    for i in range(len(rows)):
        ids[i] = np.int64((np.uint64(rows[i]) * span + bits(key, rows[i]) % span) ^ _SIGN)


@kernel
def _initial_vectors(key: Any, rows: Ints, vectors: Floats) -> None:
    for i in range(len(rows)):
        row_key = bits(key, rows[i])
        for j in range(vectors.shape[1]):
            vectors[i, j] = np.float32(np.int32(_draw(row_key, j))) * np.float32(2.0**-35)


@kernel
def _grads(key: Any, rows: Ints, steps: Ints, grads: Floats) -> None:
    for i in range(len(rows)):
        row_key = bits(bits(key, rows[i]), steps[i])
        for j in range(grads.shape[1]):
            odd = np.int32(np.int32(_draw(row_key, j)) >> 27 | 1)
            grads[i, j] = np.float32(odd) * np.float32(1 / 16)


@inline
def _draw(key: Any, position: Any) -> Any:
    """32 pseudo-random bits. Only 32-bit operations are used, so the caller's loop vectorizes."""
    x = np.uint32(np.uint32(key) + np.uint32(position) * np.uint32(0x9E3779B9))
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    return np.uint32((x ^ np.uint32(key >> np.uint64(32))) * np.uint32(0xC2B2AE35))


@kernel
def _checksums(rows: Ints, words: Any, hashes: Any) -> None:
    for i in range(len(rows)):
        total = mix(rows[i])
        for j in range(words.shape[1]):
            # The factor is odd, so a change of any one word changes the total.
            total = (total ^ np.uint64(words[i, j])) * np.uint64(0x9E3779B97F4A7C15)
        hashes[i] = mix(total)


class BatchSampler:
    """Draws the row numbers of each batch. A batch does not depend on the batches before it."""

    def __init__(self, options: StressOptions) -> None:
        self._options = options
        keys = np.random.SeedSequence([options.seed, 1]).generate_state(4, np.uint64)
        self._build_key, self._rank_key, self._phase_key, self._scan_key = keys

    def build_batches(self) -> Iterator[Ints]:
        """The batches that fill the table, which together hold every row once."""
        rows, in_order = self._options.rows, self._options.build_order == "sorted"
        size = min(_MAX_BUILD_BATCH, _BUILD_BATCH_BYTES // self._options._row_bytes)
        for start in range(0, rows, size):
            positions = np.arange(start, min(start + size, rows))
            yield positions if in_order else shuffled(self._build_key, rows, positions)

    def batch(self, step: int) -> Ints:
        """The rows of a training step. Steps count from 1."""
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
        """How often each rank has moved to another row. Moves are staggered, for a steady drift."""
        period = self._options.drift_steps
        return (step + shuffled(self._phase_key, period, ranks % period)) // period


def zipf_ranks(key: np.uint64, size: int, exponent: float, count: int) -> Ints:
    """Ranks below `size`, where rank r has a probability proportional to (r + 1) ** -exponent."""
    ranks = np.empty(count, np.int64)
    _zipf(key, size, exponent, ranks)
    return ranks


def shuffled(key: np.uint64, size: int, positions: Ints, rounds: Ints | None = None) -> Ints:
    """Index a permutation of `range(size)` without storing it. Each round has its own."""
    values = np.empty_like(positions)
    rounds = np.zeros_like(positions) if rounds is None else rounds
    _shuffle(key, size, max(2, (size - 1).bit_length()), positions, rounds, values)
    return values


@kernel
def _shuffle(key: Any, size: int, width: int, positions: Ints, rounds: Ints, values: Ints) -> None:
    mask, half = np.uint64((1 << width) - 1), np.uint64(width // 2)
    for i in range(len(values)):
        x, round_key = np.uint64(positions[i]), bits(key, rounds[i])
        while True:  # Each stage permutes `width` bits, so cycle walking gets back in range.
            for stage in range(4):
                salt = bits(round_key, stage)
                x = (x * (salt | np.uint64(1)) + (salt >> np.uint64(24))) & mask
                x ^= x >> half
            if x < np.uint64(size):
                break
        values[i] = x


@kernel
def _zipf(key: Any, size: int, exponent: float, ranks: Ints) -> None:
    """Hörmann and Derflinger's rejection-inversion, which is exact and seldom rejects."""
    power = 1.0 - exponent
    low, high = _area(1.5, power) - 1.0, _area(size + 0.5, power)
    squeeze = 2.0 - _area_inverse(_area(2.5, power) - 2.0**-exponent, power)
    draws = filled = 0
    while filled < len(ranks):
        area = high + uniform(key, draws) * (low - high)
        draws += 1
        x = _area_inverse(area, power)
        k = max(1.0, np.floor(min(x + 0.5, float(size))))
        if k - x <= squeeze or area >= _area(k + 0.5, power) - k**-exponent:
            ranks[filled] = int(k) - 1
            filled += 1


@inline
def _area(x: float, power: float) -> float:
    """The integral of t ** (power - 1) from 1 to x."""
    return math.expm1(power * math.log(x)) / power if power else math.log(x)


@inline
def _area_inverse(area: float, power: float) -> float:
    return math.exp(math.log1p(max(area * power, -1.0)) / power if power else area)
