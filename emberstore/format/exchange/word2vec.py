"""word2vec text and binary, and GloVe: a key and its values to a line, with no column names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore.format.streams import MAX_WORD_BYTES

from .convert import NOT_FINITE, NUMBER, first, matches, split
from .csv import check_key_is_first
from .errors import Fault, damaged, decoding, shown
from .lines import Lines, read_lines, sample
from .source import (
    CHUNK_BYTES,
    Chunk,
    Column,
    Frame,
    Options,
    check_dim,
    open_bytes,
    positions_after,
)

HEADER = re.compile(r"\s*([0-9]{1,19})[ \t]+([0-9]{1,19})\s*")


def open_text(path: Path, options: Options, *, has_header: bool = True) -> Frame:
    head = sample(read_lines(path, options))
    has_keys = options.keys != "row"
    if has_header:
        header_line, text = next(iter(head.items()))
        declared_rows, dim = _parse_header(text, header_line)
    else:
        header_line, declared_rows = 0, None
        dim = mode(len(text.encode().split()) for text in head.values()) - has_keys
        check_dim(dim, min(head))
        check_key_is_first([text.split() for text in head.values()], options)

    def chunks() -> Iterator[Chunk]:
        rows = 0
        for lines in read_lines(path, options):
            lines = lines.where(lines.numbers > header_line).filled()
            rows += len(lines.numbers)
            if has_keys:
                columns = _split_keys_from_values(lines, dim, options.spaced_words)
            else:
                columns = {"vector": split(lines.text)}
            yield Chunk(lines.numbers, columns, lines.progress)
        if declared_rows not in (None, rows):
            raise Fault(
                f"the header declares {declared_rows} rows and the file has {rows}; copy the file "
                f"again, or pass skip_lines={header_line} to take the rows that are there",
                header_line,
            )

    return _frame(dim, chunks, options)


def _frame(dim: int, chunks: Callable[[], Iterator[Chunk]], options: Options) -> Frame:
    columns = [Column("key", "text", 0)] * (options.keys != "row") + [Column("vector", "list", dim)]
    return Frame(columns, lambda _: chunks(), replace(options, key_column=None, vector_columns=()))


def _parse_header(text: str, position: int | None) -> tuple[int, int]:
    match = HEADER.fullmatch(text)
    if not match:
        raise Fault(
            f"a word2vec file starts with its row count and dim, not {shown(text)}; "
            'pass format="glove" if it has no header, or skip_lines=',
            position,
        )
    check_dim(int(match[2]), position)
    return int(match[1]), int(match[2])


def _split_keys_from_values(lines: Lines, dim: int, spaced_words: bool) -> dict[str, pa.Array]:
    # Splitting from the right leaves the spaces inside a word alone.
    fields = split(lines.text, max_splits=dim, reverse=True)
    lengths = pc.list_value_length(fields).to_numpy()
    if (row := first(lengths <= dim)) is not None:
        raise Fault(
            f"the line has {lengths[row] - 1} values after its key, not {dim}; "
            "correct or remove it, or pass skip_lines= if it is a title",
            lines.numbers[row],
        )
    flat = fields.flatten()
    is_key = np.arange(len(flat)) % (dim + 1) == 0
    keys = flat.filter(is_key)
    row = first(matches(keys, rf".*\s(?:{NUMBER}|{NOT_FINITE})"))
    if row is not None and not spaced_words:
        raise Fault(
            f"either the line has more than {dim} values or its word is "
            f"{shown(keys[row].as_py())}; correct it, or pass spaced_words=True",
            lines.numbers[row],
        )
    if not spaced_words and (row := first(matches(keys, '".* .*"'))) is not None:
        advice = 'pass delimiter=" " if they are not, or spaced_words=True if they are'
        raise Fault(f"the quotes may be part of the word; {advice}", lines.numbers[row])
    return {"key": keys, "vector": pa.FixedSizeListArray.from_arrays(flat.filter(~is_key), dim)}


def open_binary(path: Path, options: Options) -> Frame:
    with open_bytes(path) as (stream, _), decoding():
        header = stream.readline(256)
    rows, dim = _parse_header(header.decode(errors="replace"), None)
    return _frame(dim, partial(_binary_chunks, path, rows, dim), options)


def _binary_chunks(path: Path, rows: int, dim: int) -> Iterator[Chunk]:
    # Only its length says where a vector ends, so rows are found one after another. The second
    # branch takes all that is left, so that the search never starts again in mid-row.
    record = re.compile(rb"\n?([^ ]{0,%d}) (.{%d})|(.+)" % (MAX_WORD_BYTES, 4 * dim), re.DOTALL)
    done, rest = 0, b""
    with open_bytes(path) as (stream, progress):
        stream.readline()
        while True:
            with decoding(done + 1):
                block = stream.read(CHUNK_BYTES)
            if not block:
                break
            found = record.findall(rest + block)
            rest = found.pop()[2] if found[-1][2] else b""
            if found:
                words, vectors, _ = zip(*found, strict=True)
                values = np.frombuffer(b"".join(vectors), "<f4").astype(np.float32, copy=False)
                columns = {
                    "key": pa.array(words, pa.binary()),
                    "vector": pa.FixedSizeListArray.from_arrays(pa.array(values), dim),
                }
                yield Chunk(positions_after(done, len(found)), columns, progress())
                done += len(found)
            if len(rest) > MAX_WORD_BYTES + 4 * dim + 2:
                raise damaged("a word has no end", done + 1)
    if rest.strip() or done != rows:
        found_rows = f"{done} and part of another" if rest.strip() else done
        detail = f"the header declares {rows} rows and the file has {found_rows}"
        raise damaged(detail, min(done, rows) + 1)
