"""A separate file of keys for a bare matrix, such as the TensorBoard projector's metadata.tsv."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Layout, choose_layout, is_like_a_key
from .convert import first, first_not_utf8, require_present
from .errors import Fault, VectorFileError, naming, shown
from .formats import TEXT_FORMATS, Part, detect_format, open_part
from .lines import read_lines, sample
from .parts import open_parts
from .source import Chunk, Column, Frame, Options

_VECTOR = Column("vector", "list")


def open_with_keys(path: Path, options: Options) -> tuple[list[Part], Layout, list[str]]:
    """One part that has the columns of both files, its layout, and notes."""
    bare = replace(options, keys="row", key_column=None, keys_file=None)
    (part, *others), layout, notes = open_parts(path, bare)
    if others:
        raise VectorFileError(f"{path}: keys_file= goes with one file of vectors; name one")
    frame, layout = _with_keys(part.frame._replace(notes=notes), layout, options)
    return [part._replace(frame=frame)], layout, list(frame.notes)


def _with_keys(matrix: Frame, layout: Layout, options: Options) -> tuple[Frame, Layout]:
    """The matrix, whose own layout has no key, with the columns of `options.keys_file` added."""
    path = Path(options.keys_file or "")
    own = Options(key_column=options.key_column, encoding=options.encoding, quoted=options.quoted)
    with naming(path):
        is_json = {".jsonl", ".ndjson", ".json"} & {*path.suffixes}
        format = "jsonl" if is_json else detect_format(path, replace(own, id_columns=()))
    unit = "line" if format in TEXT_FORMATS else "row"
    with naming(path, unit):
        frame = _open(path, format, own)
        [top, *others] = frame.columns
        columns = frame.columns if others else [top._replace(name="key")]
        choices = replace(options, vector_columns=(), key_column=frame.options.key_column)
        keys, notes = choose_layout(
            [*columns, _VECTOR], choices if others else replace(choices, key_column=None)
        )
    stored = {c.name: c if others else top for c in (keys.id, keys.word) if c}
    # The prefix keeps the names apart from the matrix's, and shows where they are from.
    names = {name: f"{name} of {path.name}" for name in stored}
    id_column, word = (c and c._replace(name=names[c.name]) for c in (keys.id, keys.word))

    def key_rows() -> Iterator[pa.Table]:
        with naming(path, unit):
            for positions, cells, _ in frame.chunks(list(stored.values())):
                table = pa.table({names[name]: cells[c.name] for name, c in stored.items()})
                require_present(table[0].combine_chunks(), "the key", positions)
                if len(table):
                    yield table

    # Only the count can tell a lone column's name from a key such as "word".
    has_header = False
    if format == "csv" and not others:
        name = next(iter(sample(read_lines(path, own)).values())).strip('"')
        if name == "0" or (name and is_like_a_key(name)):
            rows = sum(len(chunk.positions) for chunk in matrix.chunks(layout.columns))
            has_header = sum(map(len, key_rows())) == rows + 1
    if has_header:
        notes.append(f"the first line of {path.name} is taken for a header")

    def chunks(wanted: Sequence[Column]) -> Iterator[Chunk]:
        tables, count, vectors = key_rows(), -has_header, 0
        waiting: list[pa.Table] = []
        parts = matrix.chunks(layout.columns)
        for positions, cells, progress in parts:
            vectors += len(positions)
            while count < vectors and (table := next(tables, None)) is not None:
                waiting.append(table[max(0, -count) :])
                count += len(table)
            if count < vectors:
                break
            if len(positions):
                ready = pa.concat_tables(waiting)
                waiting = [ready[len(positions) :]]
                found = {n: ready[n][: len(positions)].combine_chunks() for n in names.values()}
                yield Chunk(positions, {**cells, **found}, progress)
        count += sum(map(len, tables))
        vectors += sum(len(chunk.positions) for chunk in parts)
        if count != vectors:
            raise Fault(
                f"there are {vectors} vectors, and {path} has {count} keys; save one key for each "
                "vector, in the same order, under a header only if there are several columns"
            )

    added = [*matrix.columns, *filter(None, (id_column, word))]
    joined = matrix._replace(columns=added, chunks=chunks, notes=[*matrix.notes, *notes])
    return joined, layout._replace(id=id_column, word=word)


def _open(path: Path, format: str, options: Options) -> Frame:
    def open_as(**settled: Any) -> Frame:
        return open_part(path, replace(options, format=format, **settled)).frame

    if format != "csv":
        return open_as(id_columns=() if format == "npy" else None)
    lines = list(sample(read_lines(path, options)).values())
    is_csv = ".csv" in path.suffixes and "," in lines[0]
    if is_csv or all("\t" in line for line in lines):
        # The projector's rule: a file with several columns has a header.
        return open_as(delimiter="," if is_csv else "\t", header=True)
    if ".csv" in path.suffixes:
        return open_as(delimiter=",", header=False, id_columns=())

    def chunks(_: Sequence[Column]) -> Iterator[Chunk]:
        """A key to a line, as it is: a vocabulary has words such as a quote or a comma."""
        gap = None
        for numbers, text, progress in read_lines(path, options):
            words = pc.ascii_rtrim(text.view(pa.string()), "\r").view(pa.binary())
            filled = pc.binary_length(words).to_numpy() > 0
            if gap is None and (row := first(~filled)) is not None:
                gap = numbers[row]
            if gap is not None and np.any(numbers[filled] > gap):
                raise Fault("the key is missing; fill it in, or remove the line", gap)
            if (row := first_not_utf8(words)) is not None:
                raise Fault(
                    f"{shown(words[row].as_py())} is not UTF-8; pass encoding=", numbers[row]
                )
            yield Chunk(numbers[filled], {"key": words.filter(filled)}, progress)

    return Frame([Column("key", "text", 0)], chunks, options)
