"""Reading: from any source's raw chunks to checked record batches."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa

from . import arrow, convert, delimited, npy, word2vec
from .errors import Fault, VectorFileError, naming, shown
from .formats import TEXT_FORMATS, detect_format
from .source import Chunk, Keys, Layout, Options, Source

Progress = Callable[[int, int], object]

# Keys that do not show a file to be keyed by words: numbers, and what spreadsheets make of them.
_THOUSANDS = r"-?[0-9]{1,3}(([ ,.']|\xc2\xa0|\xe2\x80\xaf)[0-9]{3})+"  # no-break spaces, in UTF-8
_NOT_A_WORD = f"{convert.NUMBER}|{_THOUSANDS}|(?i:total|sum|#?n/?a|nan|null|none)"

_OPENERS: dict[str, Callable[[Path, Options], Source]] = {
    "parquet": arrow.open_parquet,
    "arrow": arrow.open_ipc,
    "npz": npy.open_npz,
    "npy": npy.open_npy,
    "csv": delimited.open_delimited,
    "tsv": delimited.open_delimited,
    "word2vec": partial(word2vec.open_text, has_header=True),
    "word2vec-binary": word2vec.open_binary,
    "glove": partial(word2vec.open_text, has_header=False),
}


class VectorReader:
    """A vector file whose shape is known. It holds no file open between passes.

    Attributes:
        format: one of `FORMATS`.
        dim, dtype: the length and the type of each vector.
        state: values per row of each optimizer-state column, in file order.
        has_words: whether batches have a `word` column.
        metadata: what `write_vectors` was given under b"emberstore", where the format keeps it.
        position_unit: "line" or "row": what the `position` column counts, from 1.
        notes: a sentence for each part of the file that is passed over, to show the user.
        schema: the schema of the batches.
    """

    def __init__(self, path: Path, format: str, source: Source, dtype: str | None) -> None:
        layout = source.layout
        self._path, self._source = path, source
        self.format = format
        self.dim = layout.vector.width
        self.dtype = dtype or ("float64" if source.holds_float64 else "float32")
        self.state = {name: values.width for name, values in layout.state.items()}
        self.has_words = layout.word is not None
        self.metadata = source.metadata
        self.position_unit = _position_unit(format)
        self.notes = list(source.notes)

        value_type = pa.type_for_alias(self.dtype)
        fields = {"position": pa.int64()}
        if layout.id is not None or not self.has_words:
            fields["id"] = pa.int64()
        if self.has_words:
            fields["word"] = pa.binary()
        fields["vector"] = pa.list_(value_type, self.dim)
        fields |= dict.fromkeys(layout.counters, pa.int64())
        fields |= {name: pa.list_(value_type, width) for name, width in self.state.items()}
        self.schema = pa.schema(fields)

    def batches(self, progress: Progress | None = None) -> Iterator[pa.RecordBatch]:
        """The rows, in file order. Some faults show only after the last batch.

        `progress` is called with (done, total) as the batches are taken.
        """
        rows = 0
        with naming(self._path, self.position_unit):
            for chunk in _chunks(self._source, progress):
                yield self._convert(chunk, rows)
                rows += len(chunk.positions)

    def _convert(self, chunk: Chunk, rows_before: int) -> pa.RecordBatch:
        layout, (positions, raw, _) = self._source.layout, chunk
        columns = {"position": pa.array(positions)}
        if layout.id is not None:
            columns["id"] = convert.to_integers(raw[layout.id], "the key", positions)
        elif layout.word is not None:
            convert.require_present(raw[layout.word], "the key", positions)
        else:
            columns["id"] = pa.array(np.arange(rows_before, rows_before + len(positions)))
        if layout.word is not None:
            columns["word"] = convert.to_words(raw[layout.word], positions)
        for name, column in layout.counters.items():
            columns[name] = convert.to_integers(raw[column], name, positions)
        for name, (names, width) in layout.values.items():
            what = "the vector" if name == "vector" else shown(name)
            parts = [raw[column] for column in names]
            columns[name] = convert.to_vectors(parts, width, self.dtype, what, positions)
        return pa.record_batch(columns, self.schema)


def read_vectors(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: str | None = None,
    keys: Keys = "auto",
    key_column: str | None = None,
    vector_columns: Sequence[str] = (),
    delimiter: str | None = None,
    header: bool | None = None,
    quoted: bool = True,
    spaced_words: bool = False,
    encoding: str | None = None,
    skip_lines: int = 0,
    progress: Progress | None = None,
) -> VectorReader:
    """Open a vector file. Raises `VectorFileError` if it is wrong or ambiguous.

    Args:
        format: one of `FORMATS`. By default the content and the suffix decide.
        dtype: "float32" or "float64". By default float64 only if the file stores that in binary.
        keys: "integer", "word", or "row" to number the rows from 0. "auto" takes text keys for
            integers if all of them are, which costs such a file one more pass.
        key_column: the key's column: its name, or its number from 1 where there is no header.
        vector_columns: the vector's columns. "dim" also stands for dim_0, dim_1 and so on.
        delimiter, header: of a CSV or TSV file. By default they are detected.
        quoted: False if quotes in a CSV or TSV file are ordinary characters.
        spaced_words: True if words in word2vec or GloVe text may end in a number: "route 66".
        encoding: of a text file that has no byte-order mark and is not UTF-8.
        skip_lines: how many lines to pass over at the top of a text file.
        progress: called with (done, total) during the pass that `keys="auto"` may need.
    """
    if dtype not in (None, "float32", "float64"):
        raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
    if keys not in get_args(Keys):
        raise ValueError(f"keys must be one of {', '.join(get_args(Keys))}, not {keys!r}")
    if keys == "row" and key_column is not None:
        raise ValueError('keys="row" reads no key column, so key_column cannot go with it')
    if delimiter is not None and not re.fullmatch("[\t !#-~]", delimiter):
        raise ValueError(f"delimiter must be one ASCII character or a tab, not {delimiter!r}")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"there is no text encoding {encoding!r}") from None

    path = Path(path)
    if not stat.S_ISREG(path.stat().st_mode):
        raise VectorFileError(f"{path}: this is a folder or a pipe; name a file")
    options = Options(
        keys=keys,
        key_column=key_column,
        vector_columns=[vector_columns] if isinstance(vector_columns, str) else vector_columns,
        delimiter=delimiter,
        header=header,
        quoted=quoted,
        spaced_words=spaced_words,
        encoding=encoding,
        skip_lines=skip_lines,
    )
    with naming(path):
        format = detect_format(path, format, options)
    with naming(path, _position_unit(format)):
        source = _OPENERS[format](path, options)
        source = source._replace(layout=_settle_keys(source, keys, progress))
    return VectorReader(path, format, source, dtype)


def _position_unit(format: str) -> str:
    return "line" if format in TEXT_FORMATS else "row"


def _chunks(source: Source, progress: Progress | None) -> Iterator[Chunk]:
    for chunk in source.chunks():
        if len(chunk.positions):
            yield chunk
        if progress:
            progress(*chunk.progress)


def _settle_keys(source: Source, keys: Keys, progress: Progress | None) -> Layout:
    """Decide for the whole file whether its one key column holds ids or words."""
    layout = source.layout
    if (layout.id is None) == (layout.word is None):
        return layout
    if layout.id is None:
        return replace(layout, id=layout.word, word=None) if keys == "integer" else layout
    if keys == "word" or (keys == "auto" and _has_words(_chunks(source, progress), layout.id)):
        return replace(layout, id=None, word=layout.id)
    return layout


def _has_words(chunks: Iterator[Chunk], column: str) -> bool:
    """True if any key is a word, False if all are plain integers, and otherwise a fault."""
    doubt = None
    for positions, columns, _ in chunks:
        if pa.types.is_integer(columns[column].type):
            return False
        convert.require_present(columns[column], "the key", positions)
        text = convert.trim(columns[column].cast(pa.binary()))
        if not convert.matches(text, _NOT_A_WORD).all():
            return True
        plain = convert.matches(text, "0|-?[1-9][0-9]*") & convert.fits_64_bits(text)
        if doubt is None and (row := convert.first(~plain)) is not None:
            doubt = Fault(
                f"the keys are numbers, but {shown(text[row].as_py())} is not a plain 64-bit "
                'integer; correct it, or pass keys="integer", keys="word" or keys="row"',
                positions[row],
            )
    if doubt:
        raise doubt
    return False
