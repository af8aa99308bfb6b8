"""Raw columns to ids, words and floats. Each function names the first row that it cannot take."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from emberstore.format.streams import MAX_WORD_BYTES

from .errors import Fault, shown
from .source import Column, Positions

NUMBER = r"[+-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?)"
NOT_FINITE = r"[+-]?(?i:nan|inf|infinity)"
# What NumPy and PyTorch print around numbers: np.float32(0.5), or tensor([0.5], dtype=...).
_CALL = r"\b(?:np\.[a-z]+[0-9]+|[aA]rray|tensor|DenseVector|WrappedArray)\("
_SCALAR = r"(?:np\.[a-z]+[0-9]+|tensor)\(([^()\[,]*)\)"
_KEYWORD = r",\s*(?:dtype|device|grad_fn|requires_grad|shape)=.*"
OPENING = rf"(?:(?:{_CALL}|[\[({{<])\s*)+"
_BRACKETS = "[](){}<>"
_NUMBER = re.compile(rf"\s*(?:\N{{MINUS SIGN}}?{NUMBER}|{NOT_FINITE})\s*")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_fraction(text: str) -> bool:
    """Whether a number or a list of them is written with a decimal mark or an exponent."""
    return bool(re.search("[.eE]|^[^,]*[0-9],[0-9]+(?:$|[ ;|])", text)) and count_numbers(text) > 0


def count_numbers(text: str) -> int:
    """How many numbers a cell spells, or 0 if it is other text."""
    if is_number(text):
        return 1
    is_opened = re.match(rf"\s*{OPENING}", text)
    if not (is_opened or re.match(r"\s*[-+.0-9\N{MINUS SIGN}]", text)):
        return 0
    parts = split_vectors(pa.array([text.encode(errors="replace")])).flatten().to_pylist()
    # A fault further inside brackets is left for the reader, which can name its line.
    known = [
        is_number(part.decode()) or part == b"..." for part in parts[: 1 if is_opened else None]
    ]
    is_list = len(parts) > 1 or (is_opened and "." in text)  # "[7]" may be a word
    return len(parts) if is_list and parts != [b"..."] and all(known) else 0


def first(mask: Any) -> int | None:
    """The index of the first true value of an Arrow or NumPy mask."""
    flags = mask if isinstance(mask, np.ndarray) else mask.to_numpy(zero_copy_only=False)
    return int(flags.argmax()) if flags.any() else None


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Which values match `pattern` from end to end. Nulls do not."""
    found = pc.match_substring_regex(text, f"^(?s:{pattern})$").fill_null(False)
    return np.asarray(found.to_numpy(zero_copy_only=False))


def trim(text: pa.Array) -> pa.Array:
    # The ASCII kernels exist for strings only, but never decode them: any bytes are safe.
    return pc.ascii_trim_whitespace(text.view(pa.string())).view(pa.binary())


def split(text: pa.Array, **options: Any) -> pa.Array:
    """Lists of the parts between runs of ASCII white space."""
    parts = pc.ascii_split_whitespace(trim(text).view(pa.string()), **options)
    return parts.view(pa.list_(pa.binary()))


def split_vectors(cells: pa.Array) -> pa.Array:
    """Lists of the values in cells such as "[0.5, 2]", "0.5;2" or "0,5 2,0"."""
    text = pc.ascii_trim(cells.view(pa.string()), " \t\r\n,").view(pa.binary())
    present = text.buffers()[2].to_pybytes() if len(text) else b""
    if b"(" in present:
        text = pc.replace_substring_regex(text, rf"(?s){_KEYWORD}|{_SCALAR}|^{_CALL}", r"\1")
    if b"." not in present and matches(text, r".*[0-9],[0-9]+(?:[eE].[0-9]+)?[\s;|].*").any():
        text = pc.replace_substring_regex(text, "([0-9]),([0-9])", r"\1.\2")
    for gap in (b",", b";", b"|"):
        text = pc.replace_substring(text, gap, " ") if gap in present else text
    return split(pc.ascii_trim(text.view(pa.string()), _BRACKETS + " ").view(pa.binary()))


def is_utf8(words: pa.Array) -> bool:
    try:
        words.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def first_not_utf8(words: pa.Array) -> int | None:
    if is_utf8(words):
        return None
    return next(row for row in range(len(words)) if not is_utf8(words.take([row])))


def require_present(column: pa.Array, what: str, positions: Positions) -> None:
    if (row := first(column.is_null())) is not None:
        raise Fault(f"{what} is missing; fill it in or remove the row", positions[row])


def to_words(column: pa.Array, positions: Positions) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = to_integers(column, "the key", positions)
    words = (column.cast(pa.string()) if pa.types.is_integer(column.type) else column).cast(
        "binary"
    )
    too_long = pc.greater(pc.binary_length(words), MAX_WORD_BYTES).fill_null(False)
    if (row := first(too_long)) is not None:
        raise Fault(f"the word is over {MAX_WORD_BYTES} bytes long; shorten it", positions[row])
    return words


def are_short_integers(text: pa.Array) -> bool:
    """Whether Arrow can cast them all, which is several times faster than `parse_integers`."""
    return bool(matches(text, "-?[0-9]{1,18}").all())


def to_integers(column: pa.Array, what: str, positions: Positions) -> pa.Array:
    """int64 values. Those from 2**63 up keep their 64 bits, and so come out negative."""
    require_present(column, what, positions)
    if pa.types.is_integer(column.type):
        return column.cast(pa.int64(), safe=False)
    if pa.types.is_floating(column.type):
        values = column.to_numpy()
        exact_to = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if (row := first((abs(values) > exact_to) | (values != values.round()))) is not None:
            cause = "is not an integer, or has lost digits as a float; save it as an integer"
            raise Fault(f"{values[row]} in {what.replace('key', 'keys')} {cause}", positions[row])
        return pa.array(values.astype(np.int64))
    text = trim(column.cast(pa.binary()))
    if are_short_integers(text):
        return text.cast(pa.int64())
    ids, fits = parse_integers(_without_exponents(text))
    if (row := first(~fits)) is not None:
        advice = "correct it" + ', or pass keys="word"' * (what == "the key")
        cause = f"{what} {shown(text[row].as_py())} is not a 64-bit integer"
        raise Fault(f"{cause}; {advice}", positions[row])
    return pa.array(ids)


def _without_exponents(text: pa.Array) -> pa.Array:
    """Respell numpy.savetxt's 1.0100e+02, but not a spreadsheet's 1.2E+11, which lacks digits."""
    is_spelled = matches(text, r"-?[0-9]\.[0-9]{16,}e\+[0-9]+|0E-[0-9]+")
    values = pc.if_else(is_spelled, text, b"0.5").cast(pa.float64()).to_numpy()
    is_whole = (abs(values) < 2**53) & (values == values.round())
    digits = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(is_whole, digits.cast(pa.binary()), text)


def parse_integers(text: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The low 64 bits of each value, and which spell an integer from -2**63 to 2**64 - 1."""
    is_whole = matches(text, r"[+-]?0*[0-9]{1,20}(\.0{0,18})?")
    wide = pc.if_else(is_whole, text, b"0").view(pa.string()).cast(pa.decimal128(38, 0))
    low, high = np.frombuffer(wide.buffers()[1], np.int64, 2 * len(text)).reshape(-1, 2).T
    return low.copy(), is_whole & ((high == 0) | ((high == -1) & (low < 0)))


def to_vectors(
    columns: Sequence[pa.Array], width: int, dtype: str, what: str, positions: Positions
) -> pa.Array:
    """Finite vectors, from one column of lists or from a column for each value."""
    if pa.types.is_nested(columns[0].type):
        columns, order = [_flatten(columns[0], width, what, positions)], "C"
    else:
        order = "F"
        if all(column.type == pa.binary() for column in columns):
            columns = [pa.concat_arrays(columns)]  # Then there is one parse, however wide.

    floats = [_to_floats(column, dtype) for column in columns]
    flat = floats[0] if len(floats) == 1 else np.concatenate(floats)
    matrix = flat.reshape(-1, width) if order == "C" else flat.reshape(width, -1).T
    if (bad := first(~np.isfinite(matrix).ravel())) is not None:
        row, place = divmod(bad, width)
        column, index = divmod(bad if order == "C" else place * len(matrix) + row, len(columns[0]))
        cause = _why_not_finite(columns[column].slice(index, 1), dtype)
        raise Fault(f"value {place + 1} of {what} {cause}", positions[row])
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), width)


def to_lists(cells: pa.Array, column: Column, positions: Positions) -> pa.Array:
    """A column of values, split up if each cell is the text of a whole vector."""
    if cells.type != pa.binary() or not (column.kind == "list" or column.width > 1):
        return cells
    # A vector is cut short by a spreadsheet's limit on a cell, or where NumPy wraps its lines.
    if (row := first(matches(cells, r"\s*[\[({][^\])}]*"))) is not None:
        raise Fault("a bracket is never closed; save each vector whole", positions[row])
    return split_vectors(cells)


def _flatten(lists: pa.Array, width: int, what: str, positions: Positions) -> pa.Array:
    require_present(lists, what, positions)
    lengths = pc.list_value_length(lists).to_numpy()
    if (row := first(lengths != width)) is not None:
        raise Fault(
            f"{what} has {lengths[row]} values, not {width}; correct or remove the row",
            positions[row],
        )
    return lists.flatten()


def _to_floats(column: pa.Array, dtype: str) -> NDArray[np.floating[Any]]:
    """NaN stands for whatever is missing or is not a number."""
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.binary())
    if pa.types.is_binary(column.type):
        # Text goes straight to dtype: by way of float64 it would be rounded twice.
        try:
            column = column.cast(dtype)
        except pa.ArrowInvalid:
            column = _respell(column).cast(dtype)
    return np.asarray(column.cast(dtype, safe=False).to_numpy(zero_copy_only=False))


def _respell(text: pa.Array) -> pa.Array:
    """Numbers as Arrow spells them, and null for what is not one."""
    text = pc.replace_substring(trim(text), "\N{MINUS SIGN}", "-")
    # Beside decimal points, a comma may separate thousands.
    if not pc.any(pc.match_substring(text, ".")).as_py():
        text = pc.replace_substring(text, ",", ".")
    return pc.if_else(matches(text, NUMBER.replace("[.,]", r"\.")), text, None)


def _why_not_finite(single: pa.Array, dtype: str) -> str:
    value = single[0].as_py()
    if value is None:
        return "is missing; fill it in or remove the row"
    if value == b"...":
        return "is '...': NumPy shortened the arrays when they were saved; save lists, or Parquet"
    if np.isfinite(_to_floats(single, "float64")[0]):
        if np.isfinite(_to_floats(single, dtype)[0]):
            return f"is {shown(value)}, among decimal points; use one decimal mark throughout"
        return f'is {shown(value)}, too large for {dtype}; pass dtype="float64"'
    return f"is {shown(value)}, not a finite number; correct or remove the row"
