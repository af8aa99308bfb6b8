"""Reading vectors: from any format's raw chunks to checked record batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore.format.layout import values_of
from emberstore.format.streams import Progress

from . import convert
from .columns import Layout
from .errors import Fault, VectorFileError, naming, shown
from .keys_file import open_with_keys
from .parts import open_parts, read_parts
from .source import Chunk, Column, Options

# Keys that do not show a file to be keyed by words: numbers, and what spreadsheets make of them.
_THOUSANDS = r"-?[0-9]{1,3}(([ ,.']|\xc2\xa0|\xe2\x80\xaf)[0-9]{3})+"  # no-break spaces, in UTF-8
_NOT_A_WORD = f"{convert.NUMBER}|{_THOUSANDS}|(?i:total|sum|#?n/?a|nan|null|none)"
# A separator that is not known stays in the key, and so does the value after it.
_RUNS_ON = r"^(?P<stem>.*?[^=<>~])(?::|[\x00-\x1f!-,/:-@\\^-`|~]-?[0-9]+\.[0-9]+(?:[eE].?[0-9]+)?)$"


class VectorReader:
    """A file, a folder or a pattern, read by the options of docs/vector-files.md.

    It holds no file open between passes. `progress` is for the one that `keys="auto"` may need.

    Attributes:
        state: values per row of each optimizer-state column, in file order.
        has_words: whether batches have a `word` column.
        guessed_integers: whether the keys are text that was taken for integers unasked.
        metadata: what `write_vectors` was given under b"emberstore", where the format keeps it.
        file: the part that the latest batch came from.
        position_unit: "line" or "row": what the `position` column counts, from 1.
        parts, layout, notes: the files, the columns that are read, and what is passed over.
    """

    def __init__(self, path: Path, *, progress: Progress | None = None, **given: Any) -> None:
        options = Options(**given)
        opener = open_with_keys if options.keys_file else open_parts
        self.parts, layout, self.notes = opener(Path(path), options)
        self.file, self.format, self.position_unit, frame = self.parts[0]
        is_told = options.key_column or options.keys_file or options.vector_columns
        self._is_guessed = options.keys == "auto" and not is_told
        self.metadata, self.guessed_integers = frame.metadata, False
        self.layout = layout = self._settle_keys(layout, options.keys, progress)

        names = {column.name for part in layout.values.values() for column in part}
        is_wide = any(c.float64 for p in self.parts for c in p.frame.columns if c.name in names)
        self.dtype = options.dtype or ("float64" if is_wide else "float32")
        self.state = {name: sum(c.width for c in part) for name, part in layout.values.items()}
        self.dim, self.has_words = self.state.pop("vector"), layout.word is not None

        fields = {"position": pa.int64()}
        fields |= {"id": pa.int64()} if layout.id or not layout.word else {}
        fields |= {"word": pa.binary()} if layout.word else {}
        fields["vector"] = pa.list_(pa.type_for_alias(self.dtype), self.dim)
        fields |= dict.fromkeys(layout.counters, pa.int64())
        fields |= {n: pa.list_(pa.type_for_alias(self.dtype), w) for n, w in self.state.items()}
        self.schema = pa.schema(fields)

    def batches(self, progress: Progress | None = None) -> Iterator[pa.RecordBatch]:
        """The rows, in file order. Some faults show only after the last batch."""
        rows = 0
        for file, chunk in read_parts(self.parts, self.layout.columns, progress):
            self.file = file
            with naming(file, self.position_unit):
                batch = self._convert(chunk, rows)
                if not rows and self._is_guessed:
                    _check_key(batch, self.layout.id or self.layout.word, self.format)
            yield batch
            rows += len(batch)

    def _convert(self, chunk: Chunk, rows_before: int) -> pa.RecordBatch:
        layout, (positions, raw, _) = self.layout, chunk
        columns = {"position": pa.array(positions)}
        if layout.id:
            columns["id"] = convert.to_integers(raw[layout.id.name], "the key", positions)
        elif layout.word:
            convert.require_present(raw[layout.word.name], "the key", positions)
        else:
            columns["id"] = pa.array(np.arange(rows_before, rows_before + len(positions)))
        if layout.word:
            columns["word"] = convert.to_words(raw[layout.word.name], positions)
        for name, column in layout.counters.items():
            columns[name] = convert.to_integers(raw[column.name], name, positions)
        for name, part in layout.values.items():
            what = "the vector" if name == "vector" else shown(name)
            cells = [convert.to_lists(raw[column.name], column, positions) for column in part]
            width = self.state.get(name, self.dim)
            columns[name] = convert.to_vectors(cells, width, self.dtype, what, positions)
        return pa.record_batch(columns, self.schema)

    def _settle_keys(self, layout: Layout, keys: str, progress: Progress | None) -> Layout:
        """Decide for all the rows whether their one key column holds ids or words."""
        if layout.word and not layout.id and keys == "integer":
            return layout._replace(id=layout.word, word=None)
        if not layout.id or layout.word or keys == "integer":
            return layout
        if keys == "word" or self._has_words(layout.id, progress):
            return layout._replace(id=None, word=layout.id)
        self.guessed_integers = not layout.id.stores_integers
        return layout

    def _has_words(self, column: Column, progress: Progress | None) -> bool:
        """True if any key is a word, False if all are plain integers, and otherwise a fault."""
        doubt, parts = None, [] if column.stores_integers else self.parts
        for file, (positions, cells, _) in read_parts(parts, [column], progress):
            with naming(file, self.position_unit):
                convert.require_present(keys := cells[column.name], "the key", positions)
                text = convert.trim(convert.to_words(keys, positions))
            if convert.matches(text, "0|-?[1-9][0-9]{0,17}").all():
                continue
            if not convert.matches(text, _NOT_A_WORD).all():
                return True
            plain = convert.matches(text, "0|-?[1-9][0-9]*") & convert.parse_integers(text)[1]
            if not doubt and (row := convert.first(~plain)) is not None:
                doubt = VectorFileError(
                    f"{file}, {self.position_unit} {positions[row]}: the keys are numbers, but "
                    f"{shown(text[row].as_py())} is not a plain 64-bit integer; correct it, or "
                    'pass keys="integer", keys="word", keys="row" or keys_file='
                )
        if doubt:
            raise doubt
        return False


def _check_key(top: pa.RecordBatch, key: Column | None, format: str) -> None:
    """Refuse the first rows if they show that a key with no name may end sooner or later."""
    is_unnamed = not key or key.name == "1" or format in ("glove", "word2vec")
    if "id" not in top.schema.names:
        stems = pc.struct_field(pc.extract_regex(top["word"], _RUNS_ON), "stem")
        if is_unnamed and 2 * pc.count_distinct(stems).as_py() > len(top) > (format == "word2vec"):
            raise Fault(
                f"keys such as {shown(top['word'].filter(stems.is_valid())[0].as_py())} end in a "
                'separator or a value; pass the separator as delimiter=, or keys="word" if not'
            )
    elif format != "word2vec" and (is_unnamed or (key and key.counts_rows)):
        ids, rest = np.hsplit(values_of(top["vector"]), [1])
        # Ids are whole and distinct, and stand out from learned values, which lie around 0.
        is_learned = ((rest.min(0) < 0) & (rest.max(0) > 0)).any() and (rest[:64] % 1).any()
        is_apart = is_learned and not (ids % 1).any() and ids.max() / 2 > abs(rest).max()
        if is_apart and len(ids) == len(np.unique(ids)):
            way = (
                "name it in key_column= and the rest in vector_columns="
                if key
                else "save the ids apart for keys_file="
            )
            raise Fault(
                f"the first value of each vector, such as {ids[0, 0]:.0f}, may be its id; if so, "
                f'{way}, and if not, pass keys="{"integer" if key else "row"}"'
            )
