"""The input of `Table.ids_of` and the result of `Table.words`."""

import itertools
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from emberstore._base import checks
from emberstore._base.arrays import as_ids
from emberstore._base.hashing import as_lists, buffers_of, hash_text, seed_of, text_of
from emberstore._base.record import Ints
from emberstore.format.words import MAX_WORD_BYTES, WordBatch, as_text


def hashed(words: Any, salt: int | str) -> tuple[Ints, pa.Array, Any]:
    """The flat ids, the flat words as bytes, and the ids as `hash_ids` would give them."""
    words, offsets = as_lists(words, "words") or (words, None)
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
    ids = hash_text(array, seed)
    if offsets is None:
        return ids, array, ids.reshape(shape)
    return ids, array, pa.LargeListArray.from_arrays(offsets, ids)


class AskedIds(NamedTuple):
    """The argument of `Table.words`, in any form that `ids_of` gives."""

    ids: Ints
    shape: tuple[int, ...]
    offsets: Ints | None  # of lists of different lengths

    @classmethod
    def checked(cls, given: Any) -> Self:
        ids, offsets = as_lists(given, "ids") or (given, None)
        return cls(*as_ids(ids), offsets)

    def answer(self, found: WordBatch) -> Any:
        """Nested lists with the word of each id, or None."""
        texts = np.empty(found.size + 1, object)  # the last is for the position -1
        texts[:-1] = [*map(as_text, found.words.to_pylist())]
        words = texts[found.positions_of(self.ids)].reshape(self.shape).tolist()
        if self.offsets is None:
            return words
        return [words[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]
