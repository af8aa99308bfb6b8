"""The input of `Table.ids_of` and the result of `Table.words`."""

from typing import Any

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.hashing import buffers_of, hash_text, seed_of, text_of
from emberstore._base.record import Ints
from emberstore.format.words import MAX_WORD_BYTES, WordBatch, as_text


def hashed(words: Any, salt: int | str) -> tuple[Ints, pa.Array, tuple[int, ...]]:
    """The flat ids, the flat words as bytes, and their shape."""
    seed, text = seed_of(salt), text_of(words, "words")
    if text is None and np.size(words) == 0:
        text = pa.array([], pa.large_binary()), np.shape(words)
    if text is None:
        raise TypeError(
            f"words must be text, in a list or an array, not {checks.show(words)}. Turn numbers "
            "into text with str(), or use them as ids as they are"
        )
    array, shape = text
    if (sizes := np.diff(buffers_of(array)[1])).max(initial=0) > MAX_WORD_BYTES:
        raise ValueError(
            f"words[{sizes.argmax()}] has {sizes.max():,} bytes, and a word has 64 KiB at most; "
            "nothing was changed. es.hash_ids takes longer text, and does not remember it"
        )
    return hash_text(array, seed), array, shape


def spread(found: WordBatch, ids: Ints, shape: tuple[int, ...]) -> Any:
    """Nested lists with the word of each id, or None."""
    texts = np.empty(found.size + 1, object)  # the last is for the position -1
    texts[:-1] = [*map(as_text, found.words.to_pylist())]
    return texts[found.positions_of(ids)].reshape(shape).tolist()
