"""CSV, TSV and word2vec text. Floats get the fewest digits that read back as the same bits."""

import gzip
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from .columns import RESERVED_NAMES
from .convert import first, first_not_utf8, matches
from .csv import FORMULA_START
from .errors import Fault, shown, unwritable_word
from .lines import join_lines


def write_delimited(
    path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch], *, delimiter: str
) -> None:
    names = []
    for field in schema:
        if not re.fullmatch(r"[^\W\d][\w.]*", field.name):
            raise Fault(f"{shown(field.name)} cannot head a text column; write Parquet or Arrow")
        if pa.types.is_fixed_size_list(field.type):
            names += [f"{field.name}_{place}" for place in range(field.type.list_size)]
        else:
            names.append(field.name)
    with _create(path) as file:
        file.write(f"{delimiter.join(names)}\n".encode())
        for batch in batches:
            cells = [
                _quoted_words(batch) if name == "word" else _as_text(batch[name], delimiter)
                for name in schema.names
            ]
            _write_lines(file, cells, delimiter)


def write_word2vec(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    if any(name not in RESERVED_NAMES for name in schema.names):
        raise Fault("word2vec text cannot hold optimizer state; leave it out, or write Parquet")
    rows = 0
    body = path.with_stem("body")
    with _create(body) as file:
        for batch in batches:
            keys = _bare_words(batch) if "word" in schema.names else _as_text(batch["id"], " ")
            _write_lines(file, [keys, _as_text(batch["vector"], " ")], " ")
            rows += len(batch)
    # The count comes first but is known last. Gzip streams, like text, can be put end to end.
    with _create(path) as file:
        file.write(b"%d %d\n" % (rows, schema.field("vector").type.list_size))
    with body.open("rb") as source, path.open("ab") as target:
        shutil.copyfileobj(source, target)


@contextmanager
def _create(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("wb") as file:
        if path.suffix != ".gz":
            yield file
            return
        # Digits barely shrink at higher levels. With no name or time, equal rows give equal files.
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as zipped:
            yield zipped


def _as_text(column: pa.Array, delimiter: str) -> pa.Array:
    if not pa.types.is_fixed_size_list(column.type):
        return column.cast(pa.string()).view(pa.binary())
    values = column.flatten()
    if values.type == pa.float16():
        values = values.cast(pa.float32())  # the dtype that it is read back as
    lists = pa.FixedSizeListArray.from_arrays(_as_text(values, delimiter), column.type.list_size)
    return pc.binary_join(lists.cast(pa.list_(pa.binary())), delimiter.encode())


def _write_lines(file: BufferedIOBase, cells: list[pa.Array], delimiter: str) -> None:
    lines = pc.binary_join_element_wise(*cells, delimiter.encode(), null_handling="replace")
    file.write(join_lines(lines))
    file.write(b"\n")


def _quoted_words(batch: pa.RecordBatch) -> pa.Array:
    """Always in quotes, which tells an empty word from none."""
    if (row := first_not_utf8(batch["word"])) is not None:
        raise unwritable_word(batch, row, "is not UTF-8", "Parquet, Arrow or .npz")
    inert = pc.replace_substring_regex(batch["word"], f"^({FORMULA_START})", r"'\1")
    return pc.binary_join_element_wise(b'"', pc.replace_substring(inert, '"', '""'), b'"', b"")


def _bare_words(batch: pa.RecordBatch) -> pa.Array:
    # Other programs split these lines at every space, and an id among words would read as a word.
    if (row := first(~matches(batch["word"], r"[^\s\v]+"))) is not None:
        cause = "cannot be a word2vec key: it is missing or empty, or has white space"
        raise unwritable_word(batch, row, cause, "Parquet, Arrow or CSV")
    return batch["word"]
