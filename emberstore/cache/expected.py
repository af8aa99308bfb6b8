"""Which cached records have been announced and not yet looked up.

Each slot has a byte. Its low bits count the sightings still to come, so it does not matter how
ids are split into calls. Its top bit says that it was announced lately: a count that is not
renewed lapses, since an announced batch may never come.
"""

import numpy as np

from emberstore._base.jit import kernel
from emberstore._base.record import Bytes, Ints

_RENEWED = 0x80
_MAX_SIGHTINGS = _RENEWED - 1  # an id that has more is hot enough to stay anyway


@kernel
def add(expected: Bytes, slots: Ints, sightings: Ints) -> None:
    for i in range(len(slots)):
        if slots[i] >= 0:
            coming = (expected[slots[i]] & _MAX_SIGHTINGS) + sightings[i]
            expected[slots[i]] = min(coming, _MAX_SIGHTINGS) | _RENEWED


@kernel
def subtract(expected: Bytes, slots: Ints, sightings: Ints) -> None:
    for i in range(len(slots)):
        if slots[i] >= 0:
            left = (expected[slots[i]] & _MAX_SIGHTINGS) - sightings[i]
            expected[slots[i]] = expected[slots[i]] - sightings[i] if left > 0 else 0


@kernel
def age(expected: Bytes) -> bool:
    """Clear the counts that were not renewed since the last call. Returns whether any is left."""
    any_left = np.uint8(0)
    for slot in range(len(expected)):
        expected[slot] = expected[slot] & _MAX_SIGHTINGS if expected[slot] & _RENEWED else 0
        any_left |= expected[slot]
    return bool(any_left)
