"""Raw columns to ids, words and floats. Each function names the first row that it cannot take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from emberstore.format.streams import MAX_WORD_BYTES

from .errors import Fault, shown
from .source import Positions

NUMBER = r"[+-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?)"
NOT_FINITE = r"[+-]?(?i:nan|inf|infinity)"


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
    if pa.types.is_integer(column.type):
        column = column.cast(pa.string())
    words = column.cast(pa.binary())
    too_long = pc.greater(pc.binary_length(words), MAX_WORD_BYTES).fill_null(False)
    if (row := first(too_long)) is not None:
        raise Fault(f"the word is over {MAX_WORD_BYTES} bytes long; shorten it", positions[row])
    return words


def to_integers(column: pa.Array, what: str, positions: Positions) -> pa.Array:
    """int64 values. Those from 2**63 up keep their 64 bits, and so come out negative."""
    require_present(column, what, positions)
    if pa.types.is_integer(column.type):
        return column.cast(pa.int64(), safe=False)
    if pa.types.is_floating(column.type):
        column = column.cast(pa.string())
    text = trim(column.cast(pa.binary()))
    if (row := first(~fits_64_bits(text))) is not None:
        raise Fault(
            f"{what} {shown(text[row].as_py())} is not a 64-bit integer; correct it"
            + (', or pass keys="word"' if what == "the key" else ""),
            positions[row],
        )
    magnitudes = _digits(text).cast(pa.uint64()).to_numpy()
    negative = pc.starts_with(text, "-").to_numpy(zero_copy_only=False)
    return pa.array(np.where(negative, -magnitudes, magnitudes).view(np.int64))


def fits_64_bits(text: pa.Array) -> NDArray[np.bool_]:
    """Which values spell an integer from -2**63 to 2**64 - 1."""
    # Digits padded to one length compare as the numbers do.
    digits = pc.ascii_lpad(_digits(text), 20, "0")
    limit = pc.if_else(pc.starts_with(text, "-"), f"{2**63:020}", str(2**64 - 1))
    in_range = pc.less_equal(digits, limit).to_numpy(zero_copy_only=False)
    return np.asarray(matches(text, r"[+-]?0*[0-9]{1,20}(\.0*)?") & in_range)


def _digits(text: pa.Array) -> pa.Array:
    if not matches(text, "0|[+-]?[1-9][0-9]*").all():
        text = pc.replace_substring_regex(text, r"^[+-]?0*([0-9]+)(\.0*)?$", r"\1")
    return pc.ascii_ltrim(text.view(pa.string()), "+-")


def to_vectors(
    columns: Sequence[pa.Array], width: int, dtype: str, what: str, positions: Positions
) -> pa.Array:
    """Finite vectors, from one column of lists or from a column for each value."""
    if pa.types.is_nested(columns[0].type):
        columns, order = [_flatten(columns[0], width, what, positions)], "C"
    else:
        order = "F"
        if pa.types.is_binary(columns[0].type):
            columns = [pa.concat_arrays(columns)]  # one parse, however wide the file

    floats = [_to_floats(column, dtype) for column in columns]
    flat = floats[0] if len(floats) == 1 else np.concatenate(floats)
    matrix = flat.reshape(-1, width) if order == "C" else flat.reshape(width, -1).T
    if (bad := first(~np.isfinite(matrix).ravel())) is not None:
        row, place = divmod(bad, width)
        column, index = divmod(bad if order == "C" else place * len(matrix) + row, len(columns[0]))
        cause = _why_not_finite(columns[column].slice(index, 1), dtype)
        raise Fault(f"value {place + 1} of {what} {cause}", positions[row])
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), width)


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
    if np.isfinite(_to_floats(single, "float64")[0]):
        if np.isfinite(_to_floats(single, dtype)[0]):
            return f"is {shown(value)}, among decimal points; use one decimal mark throughout"
        return f'is {shown(value)}, too large for {dtype}; pass dtype="float64"'
    return f"is {shown(value)}, not a finite number; correct or remove the row"
