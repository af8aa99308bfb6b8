"""What `ids_of` and `words` do to a table, given sole use of it.

An id has an imported word, a learned one or none. A learned word goes when its id's record does.
While there is no record it has a `last_seen` of its own, and expires as a record would.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base import checks
from emberstore._base.record import Ints
from emberstore.cache import known_words
from emberstore.cache.batch import Batch
from emberstore.format.words import NO_WORDS, WordBatch, as_text
from emberstore.tiers.residency import NO_SLOTS, Residency

_MIN_KNOWN_WORDS = 1 << 12
_SHARE_OF_DISK_BUFFER = 16  # a table's known words take no more memory than this part of it


class Learning(NamedTuple):
    """A call of `ids_of` that can no longer be refused. Until it is finished, nothing changes."""

    written: WordBatch = NO_WORDS  # new words, and those that are marked as used
    replaced: WordBatch = NO_WORDS  # the latter, as they were
    ids: Ints = NO_SLOTS  # with `tags`, the entries for `KnownWords`
    tags: Ints = NO_SLOTS


def distinct(ids: Ints, words: pa.Array) -> tuple[Ints, pa.Array]:
    """Each id once, with its word. It raises if an id has two."""
    batch = Batch.of(ids)
    if len(batch.distinct) == len(ids):
        return ids, words
    first = np.empty(len(batch.distinct), np.int64)
    first[batch.groups[::-1]] = np.arange(len(ids))[::-1]
    _require_equal(ids, words.take(first[batch.groups]), words)
    return batch.distinct, words.take(first)


def begin_learning(table: Residency, ids: Ints, words: pa.Array, now: int) -> Learning:
    """All of `ids_of` that can be refused."""
    state, known = table.state, table.known_words
    if table.sweep:
        table.peek(Batch.of(ids).distinct)  # a doomed record takes its word with it
    most = table.runtime.resources.disk_buffer_bytes // _SHARE_OF_DISK_BUFFER
    wanted = min(state.words + state.learned + len(ids), table.rows.capacity)
    known.reserve(max(wanted, _MIN_KNOWN_WORDS), most // known_words.ENTRY_BYTES)
    # A sweep starts a new period, so no word that it may doom is known by a passing tag.
    moment = known_words.moment_of(now, state.change)
    unknown = known.unknown(ids, known_words.tags_of(words), moment)
    if not len(unknown):
        return Learning()
    ids, words = distinct(ids[unknown], words.take(unknown))
    learned = table.read_learned(ids)
    stored = WordBatch.joined([learned, _imported(table, ids, learned)])
    positions = stored.positions_of(ids)
    old = np.flatnonzero(positions >= 0)
    _require_equal(ids[old], stored.words.take(positions[old]), words.take(old))
    written, tags, replaced = positions < 0, known_words.tags_of(words), NO_WORDS
    if state.settings.max_cold_secs is not None:
        bare = learned.take(~np.isin(learned.ids, table.recorded(learned.ids)))
        tags[written | np.isin(ids, bare.ids)] ^= moment
        replaced = bare.take(bare.headers["last_seen"] < now)
        written |= np.isin(ids, replaced.ids)
    return Learning(WordBatch.of(ids, words, now).take(written), replaced, ids, tags)


def finish_learning(table: Residency, learning: Learning) -> None:
    if learning.written.size:
        with table.health.changing:
            table.put_learned(learning.written, learning.replaced)
            table.note_touch()
    table.known_words.add(learning.ids, learning.tags)


def words_of(table: Residency, ids: Ints) -> WordBatch:
    """The words that these ids have, each once and in any order."""
    ids = Batch.of(ids).distinct
    learned = table.read_learned(ids)
    return WordBatch.joined([learned, _imported(table, ids, learned)])


def count_after(table: Residency, changes: Iterable[WordBatch], *, whole: bool) -> int:
    """How many learned words the table would have after these changes. It changes nothing."""
    count = 0 if whole else table.state.learned
    for batch in changes:
        count += batch.size - batch.words.null_count
        count -= 0 if whole else table.read_learned(batch.ids).size
    return count


def _imported(table: Residency, ids: Ints, learned: WordBatch) -> WordBatch:
    if not table.state.words:
        return NO_WORDS
    return table.disk.read_words(ids[learned.positions_of(ids) < 0])


def _require_equal(ids: Ints, ours: pa.Array, theirs: pa.Array) -> None:
    if not ours.equals(theirs):
        at = pc.index(pc.equal(ours, theirs), False).as_py()
        first, second = (checks.show(as_text(words[at].as_py())) for words in (ours, theirs))
        raise ValueError(
            f"the words {first} and {second} both have the id {ids[at]}, so they would share a "
            "row; nothing was changed. Spell one of them differently, or use another salt"
        )
