"""A row's id, first vector and gradients, as functions of its number."""

from typing import Any

import numpy as np

from emberstore._base.jit import inline, kernel
from emberstore._base.record import Floats, Ints
from emberstore.random import bits, mix

_SIGN = np.uint64(1 << 63)


class Derived:
    """The int64 range is cut into a span for each row, whose id lies at random in its span.

    So ids are distinct and ascend with the rows' numbers, as a scan gives them.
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

    def first_vectors(self, rows: Ints) -> Floats:
        vectors = np.empty((len(rows), self._dim), np.float32)
        _first_vectors(self._vector_key, rows, vectors)
        return vectors

    def grads(self, rows: Ints, steps: Ints) -> Floats:
        """Odd sixteenths between -1 and 1: never zero, and a sum of equal ones is exact."""
        grads = np.empty((len(rows), self._dim), np.float32)
        _grads(self._grad_key, rows, steps, grads)
        return grads


def fingerprints(rows: Ints, vectors: Floats) -> Any:
    """64 bits for each row with its vector. Sums of them wrap round, so order does not matter."""
    prints = np.empty(len(rows), np.uint64)
    _fingerprints(rows, np.ascontiguousarray(vectors).view(np.uint32), prints)
    return prints


@kernel
def _ids(key: Any, span: Any, rows: Ints, ids: Ints) -> None:
    for i in range(len(rows)):
        ids[i] = np.int64((np.uint64(rows[i]) * span + bits(key, rows[i]) % span) ^ _SIGN)


@kernel
def _first_vectors(key: Any, rows: Ints, vectors: Floats) -> None:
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
    """32 bits, by steps that vectorize."""
    x = np.uint32(np.uint32(key) + np.uint32(position) * np.uint32(0x9E3779B9))
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    return np.uint32((x ^ np.uint32(key >> np.uint64(32))) * np.uint32(0xC2B2AE35))


@kernel
def _fingerprints(rows: Ints, words: Any, prints: Any) -> None:
    for i in range(len(rows)):
        total = mix(rows[i])
        for j in range(words.shape[1]):
            # The factor is odd, so a change of any one word changes the total.
            total = (total ^ np.uint64(words[i, j])) * np.uint64(0x9E3779B97F4A7C15)
        prints[i] = mix(total)
