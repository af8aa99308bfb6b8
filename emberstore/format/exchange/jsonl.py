"""JSON lines: an object to a row. The first rows give the types, and Arrow parses them all."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from . import spark
from .arrow import plain
from .columns import describe_text
from .errors import Fault
from .lines import Lines, join_lines, read_lines, sample
from .source import Chunk, Column, Frame, Options

_INTEGER = pa.decimal128(38, 0)  # Left to itself, Arrow would round ids from 2**63 up to floats.
_NESTED = ("list", "other")
_ONE_TO_A_LINE = "save a row to a line, as pandas does with to_json(orient='records', lines=True)"


def open_jsonl(path: Path, options: Options) -> Frame:
    rows = [_parse(text, line) for line, text in sample(read_lines(path, options)).items()]
    # Text is parsed straight to the dtype: by way of float64 it would be rounded twice.
    number = pa.type_for_alias(options.dtype or "float32")
    described = [
        _describe(name, [row[name] for row in rows if row.get(name) is not None], number)
        for name in dict.fromkeys(name for row in rows for name in row)
    ]
    if len(rows) == 1 and options.keys != "row" and all(c.kind in _NESTED for c, _ in described):
        raise Fault(f"this one object has no key beside a vector; {_ONE_TO_A_LINE}")
    types = {column.name: stored for column, stored in described}

    def chunks(wanted: Sequence[Column]) -> Iterator[Chunk]:
        schema = pa.schema({column.name: types[column.name] for column in wanted})
        for lines in map(Lines.filled, read_lines(path, options)):
            if len(lines.numbers):
                table = _read(lines, schema)
                cells = {c.name: plain(table[c.name].combine_chunks(), c.width) for c in wanted}
                yield Chunk(lines.numbers, cells, lines.progress)

    return Frame([column for column, _ in described], chunks, options)


def _parse(text: str, line: int) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(text), dict):
            json.dumps(row, ensure_ascii=False).encode()  # This refuses half a surrogate pair.
            return row
    except (ValueError, RecursionError):
        pass
    raise Fault(f"the line is not one JSON object; {_ONE_TO_A_LINE}", line)


def _describe(name: str, values: list[Any], number: pa.DataType) -> tuple[Column, pa.DataType]:
    kinds = set(map(type, values))
    if kinds == {int}:
        return describe_text(name, list(map(str, values)))._replace(stores_integers=True), _INTEGER
    if kinds and kinds <= {int, float}:
        # As a float32, an id such as 123456789.0 would lose digits.
        is_whole = all(type(value) is int or value.is_integer() for value in values)
        return Column(name, "float", fractions=True), pa.float64() if is_whole else number
    if str in kinds:
        found = describe_text(name, [str(value).strip() or "?" for value in values])
        return Column(name, "text") if found.kind == "float" else found, pa.string()
    if kinds == {dict} and {"type", "values"} <= values[0].keys() <= {*spark.FIELDS}:
        size, numbers = values[0].get("size"), values[0]["values"]
        if isinstance(numbers, list) and isinstance(size, int | None):
            types = [pa.int64(), pa.int64(), pa.list_(pa.int64()), pa.list_(number)]
            stored = pa.struct(list(zip(spark.FIELDS, types, strict=True)))
            return Column(name, "list", size or len(numbers), fractions=True), stored
    items = {type(item) for value in values if isinstance(value, list) for item in value}
    if kinds == {list} and items - {type(None)} <= {int, float}:
        return Column(name, "list", len(values[0]), float in items), pa.list_(number)
    return Column(name, "other", 1 + (list in kinds), list in items), pa.null()


def _read(lines: Lines, schema: pa.Schema) -> pa.Table:
    block, count = join_lines(lines.text), len(lines.numbers)
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=block.size + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        if len(table) == count:
            return table
        cause = "it is not one object"
    except pa.ArrowException as error:
        cause = str(error).removesuffix(" in row 0")
    # Arrow does not always say where, so the faulty half is looked into until one line is left.
    for half in (slice(count // 2), slice(count // 2, None)) if count > 1 else ():
        _read(Lines(lines.numbers[half], lines.text[half], lines.progress), schema)
    raise Fault(f"the line is not JSON like the first ({cause}); correct it", lines.numbers[0])
