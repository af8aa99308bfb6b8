"""Words with their ids, in bulk, and how streams of them combine.

A table has two kinds. Imported words stay for good, and every shard has them all. Learned words
come from `ids_of` and go with their records, and only the owner of an id has its word.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from emberstore._base.record import HEADER, Bools, Ints, Records, joined, select
from emberstore.errors import CorruptionError

WORDS_SCHEMA = pa.schema([("id", pa.int64()), ("word", pa.binary())])
LEARNED_SCHEMA = WORDS_SCHEMA.append(pa.field("last_seen", pa.int64()))
MAX_WORD_BYTES = 1 << 16


class WordBatch(NamedTuple):
    """Among changes, a null stands for a word that was forgotten."""

    headers: Records  # each word's id and, if it was learned, its `last_seen` and `stamp`
    words: pa.Array  # large_binary

    @classmethod
    def of(cls, ids: Ints, words: pa.Array | None = None, last_seen: Ints | int = 0) -> "WordBatch":
        """Without `words`, they are all null."""
        headers, kind = np.zeros(len(ids), HEADER), pa.large_binary()
        headers["id"], headers["last_seen"] = ids, last_seen
        return cls(headers, pa.nulls(len(ids), kind) if words is None else words.cast(kind))

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch, last_seen: int = 0) -> "WordBatch":
        """`last_seen` stands in for a column that the batch lacks."""
        names = batch.schema.names
        times = batch["last_seen"].to_numpy() if "last_seen" in names else last_seen
        return cls.of(batch["id"].to_numpy(), batch["word"] if "word" in names else None, times)

    @classmethod
    def joined(cls, parts: Sequence["WordBatch"]) -> "WordBatch":
        headers, words = zip(*parts or [NO_WORDS], strict=True)
        return cls(joined(headers), pa.concat_arrays(words))

    @property
    def size(self) -> int:
        return len(self.headers)

    @property
    def ids(self) -> Ints:
        return self.headers["id"].copy()

    @property
    def forgotten(self) -> Bools:
        if not self.words.null_count:
            return np.zeros(self.size, np.bool_)
        nulls: Bools = self.words.is_null().to_numpy(zero_copy_only=False)
        return nulls

    @property
    def word_bytes(self) -> int:
        offsets = np.frombuffer(self.words.buffers()[1] or bytes(8), np.int64)
        start = self.words.offset
        return int(offsets[start + self.size] - offsets[start]) if self.size else 0

    def take(self, which: Ints | Bools) -> "WordBatch":
        positions = np.flatnonzero(which) if which.dtype == np.bool_ else which
        return WordBatch(select(self.headers, positions), self.words.take(positions))

    def part(self, start: int, stop: int | None = None) -> "WordBatch":
        return WordBatch(self.headers[start:stop], self.words[start:stop])

    def positions_of(self, ids: Ints) -> Ints:
        """Where each of these ids is in the batch, or -1."""
        if not self.size:
            return np.full(len(ids), -1)
        own = self.ids
        order = own.argsort()
        nearest = order[own[order].searchsorted(ids).clip(max=self.size - 1)]
        return np.where(own[nearest] == ids, nearest, -1)

    def to_arrow(self, schema: pa.Schema) -> pa.RecordBatch:
        columns = [
            self.words.cast(pa.binary()) if name == "word" else self.headers[name].copy()
            for name in schema.names
        ]
        return pa.record_batch(columns, schema=schema)


NO_WORDS = WordBatch.of(np.empty(0, np.int64))


def as_text(word: bytes) -> str:
    """A byte that is not UTF-8 becomes a lone surrogate, as in a file's name, and is not lost."""
    return word.decode(errors="surrogateescape")


def overlay_words(layers: Sequence[Iterable[WordBatch]]) -> Iterator[WordBatch]:
    """Merge streams whose ids ascend. For each id, the first layer with it wins."""
    sources, held = [iter(layer) for layer in layers], [NO_WORDS for _ in layers]
    while True:
        for position, source in enumerate(sources):
            while not held[position].size and (batch := next(source, None)) is not None:
                held[position] = batch
        if not (ends := [batch.headers["id"][-1] for batch in held if batch.size]):
            return
        ready = []
        for position, batch in enumerate(held):
            if cut := int(batch.headers["id"].searchsorted(min(ends), "right")):
                ready.append(batch.part(0, cut))
                held[position] = batch.part(cut)
        if len(ready) == 1:
            yield ready[0]
        else:
            both = WordBatch.joined(ready)
            yield both.take(np.unique(both.ids, return_index=True)[1])


def in_batches_of(size: int, batches: Iterable[WordBatch]) -> Iterator[WordBatch]:
    """The same words in batches that do not depend on those that they came in."""
    waiting, count = [], 0
    for batch in batches:
        waiting.append(batch)
        if (count := count + batch.size) >= size:
            every, whole = WordBatch.joined(waiting), count - count % size
            yield from (WordBatch.joined([every.part(i, i + size)]) for i in range(0, whole, size))
            waiting, count = [every.part(whole)], count - whole
    if count:
        yield WordBatch.joined(waiting)


def remembered(changes: Iterable[WordBatch]) -> Iterator[WordBatch]:
    """The words that were not forgotten, in batches that are not empty."""
    for batch in changes:
        if batch.size > batch.words.null_count:
            yield batch.take(~batch.forgotten) if batch.words.null_count else batch


def counted_words(batches: Iterable[WordBatch], table: str, expected: int) -> Iterator[WordBatch]:
    count = 0
    for batch in batches:
        count += batch.size
        yield batch
    check_word_count(table, expected, count)


def check_word_count(table: str, expected: int, count: int) -> None:
    if count != expected:
        raise CorruptionError(
            f"table {table!r} should have {expected} learned words, but its files hold {count}"
        )
