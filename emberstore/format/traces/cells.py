"""A column's cells to ids. Each cell is judged alone, so one pass over a file is enough."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emberstore._base.hashing import hash_ids
from emberstore._base.record import Ints
from emberstore.format.vectors import convert
from emberstore.format.vectors.errors import Fault, shown
from emberstore.format.vectors.source import Positions

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_FRACTION = r"[+-]?[0-9]*[.,][0-9]+(?:[eE][+-]?[0-9]+)?"
_MISSING = r"(?i:nan|null)|NA|\\N|"  # as NumPy, R and databases write it; or nothing at all


def to_ids(
    name: str, cells: pa.Array, positions: Positions, keys: str, *, salted: bool
) -> tuple[Ints, Ints]:
    """The ids in a column, and the row that each is in. An empty cell has none, a list several."""
    rows = np.arange(len(cells))
    while isinstance(cells.type, _LISTS):
        rows = rows.repeat(pc.list_value_length(cells).fill_null(0).to_numpy())
        cells = cells.flatten()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    is_text = any(kind in str(cells.type).split("<")[0] for kind in ("string", "binary"))
    if is_text:
        cells = convert.trim(cells.cast(pa.binary()))
        missing = convert.matches(cells, "" if keys == "word" else _MISSING)
        filled = pc.and_(cells.is_valid(), ~missing)
    elif pa.types.is_integer(cells.type) or pa.types.is_null(cells.type):
        filled = cells.is_valid()
    elif pa.types.is_floating(cells.type):  # as pandas saves integers with gaps
        filled = pc.invert(pc.is_nan(cells.cast(pa.float64()))).fill_null(False)
    else:
        raise Fault(f"column {shown(name)} holds {cells.type}, not integers or words")
    cells, rows = cells.filter(filled), rows[filled.to_numpy(zero_copy_only=False)]
    salt = name if salted else 0
    if is_text:
        return _from_text(name, cells, positions[rows], keys, salt), rows
    numbers = _from_numbers(name, cells, positions[rows])
    return hash_ids(numbers, salt) if salted else numbers, rows


def _from_numbers(name: str, cells: pa.Array, positions: Positions) -> Ints:
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy()
        exact_to = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if (
            row := convert.first((abs(values) > exact_to) | (values != values.round()))
        ) is not None:
            raise Fault(
                f"{values[row]} in column {shown(name)} is not an id, or has lost digits as a "
                "float; choose another column, or save the ids as integers",
                positions[row],
            )
        return np.asarray(values.astype(np.int64))
    return np.asarray(cells.cast(pa.int64(), safe=False).to_numpy())


def _from_text(
    name: str, cells: pa.Array, positions: Positions, keys: str, salt: int | str
) -> Ints:
    ids = hash_ids(cells, salt)
    if keys == "word":
        return ids
    is_integer = convert.matches(cells, "-?[0-9]{1,18}")
    if is_integer.all():  # several times faster than what follows
        numbers = cells.cast(pa.int64()).to_numpy()
    else:
        is_integer = convert.matches(cells, r"[+-]?[0-9]+(\.0*)?")
        is_integer[is_integer] = convert.fits_64_bits(cells.filter(is_integer))
        refused = ~is_integer & (keys == "integer" or convert.matches(cells, _FRACTION))
        if (row := convert.first(refused)) is not None:
            raise Fault(
                f"{shown(cells[row].as_py())} in column {shown(name)} is not a 64-bit integer; "
                'correct it, choose another column, or pass keys="word"',
                positions[row],
            )
        integers = convert.to_integers(cells.filter(is_integer), "the id", positions[is_integer])
        numbers = integers.to_numpy()
    ids[is_integer] = hash_ids(numbers, salt) if salt else numbers
    return ids
