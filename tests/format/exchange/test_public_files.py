"""Files that other programs wrote, against a parse in plain Python."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from emberstore.format.exchange import VectorReader
from tests.support import public_data

from .support import rows


def nearest_float32(text):
    exact, guess = Fraction(text.decode()), np.float32(float(text))
    around = [guess, *np.nextafter(guess, np.float32([-np.inf, np.inf]))]
    return min(map(float, around), key=lambda value: abs(Fraction(value) - exact))


@pytest.mark.parametrize(("dtype", "number"), [(None, nearest_float32), ("float64", float)])
@pytest.mark.parametrize(
    ("name", "format", "key", "count"),
    [
        ("karate.emb", "word2vec", int, 34),
        ("test_glove.txt", "glove", bytes, 76),
        ("lee_fasttext.vec", "word2vec", bytes, 1762),
        ("high_precision.kv.txt", "word2vec", bytes, 2),
    ],
)
def test_text(name, format, key, count, dtype, number):
    lines = [line.split() for line in (public_data("vectors") / name).read_bytes().splitlines()][
        -count:
    ]
    assert VectorReader(public_data("vectors") / name).format == format
    expected = [(key(line[0]), list(map(number, line[1:]))) for line in lines]
    assert rows(public_data("vectors") / name, dtype=dtype) == expected


def test_word2vec_binary():
    path = public_data("vectors") / "euclidean_vectors.bin"
    rest, expected = path.read_bytes().partition(b"\n")[2], []
    while rest:
        word, _, rest = rest.partition(b" ")
        expected.append((word, list(struct.unpack("<10f", rest[:40]))))
        rest = rest[40:]
    assert len(expected) == 2747
    assert rows(path) == expected
