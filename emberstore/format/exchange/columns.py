"""Which of a table's columns are the key, the vector, the counters and the optimizer state."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .convert import count_numbers, is_fraction, is_number
from .errors import Fault, listed, shown
from .source import COUNTERS, MAX_STATE_VALUES, Column, Options, check_dim

_ID_NAMES = ("id", "ids", "key", "keys")
_WORD_NAMES = ("word", "words", "token", "tokens", "vocab")
_VECTOR_NAMES = ("vector", "vectors", "embedding", "embeddings")
KEY_NAMES = (*_ID_NAMES, *_WORD_NAMES, "", "unnamed: 0", "index")
RESERVED_NAMES = ("position", "id", "word", "vector", *COUNTERS)
# pandas, Polars and R give these names to row labels, once they are saved, reset or read back.
_INDEX = re.compile(r"|unnamed: 0(\.\d+)*|__index_level_\d+__|index|level_0|row_nr|\.\.\.1")
_SOME_ID = re.compile(r".*([_ .](id|ID|Id|key)|[a-z]I[dD])s?")
_LIKE_AN_ID = re.compile(
    rf"{_SOME_ID.pattern}|(?i:user|item|sku|node|(u|user|item|movie|product|node|doc)ids?)"
)
_SOME_KEY = re.compile("id|key|name|word|item|user|sku")
_SOME_VECTOR = re.compile(r"(.*[_ .])?((vec|vector|emb|embed|embedding)s?|features|factors)")
_ANOTHER_KEY = 'key_column=, keys_file=, or keys="row" to number the rows'

Free = dict[str, Column]  # the columns that have no part yet, by name


class Layout(NamedTuple):
    """The part that each of a file's columns plays. With neither key, rows are numbered."""

    values: dict[str, list[Column]]  # the vector's, and then those of each piece of state
    id: Column | None  # If it is text, the reader may yet find that it holds words.
    word: Column | None
    counters: dict[str, Column]

    @property
    def columns(self) -> list[Column]:
        values = [column for part in self.values.values() for column in part]
        return [*filter(None, (self.id, self.word)), *values, *self.counters.values()]


def is_key_name(name: str) -> bool:
    return name.lower() in KEY_NAMES or _SOME_ID.fullmatch(name) is not None


def is_like_a_key(name: str) -> bool:
    """Also true of names such as "item", which do not show a line to be a header."""
    return is_key_name(name) or _LIKE_AN_ID.fullmatch(name) is not None


def describe_text(name: str, cells: Sequence[str]) -> Column:
    """What a column of text holds, by its first cells."""
    if all(re.fullmatch("[+-]?[0-9]+", cell) for cell in cells):
        starts = (0, 1) if not name else (0,)  # R counts from 1, under no name.
        counts = any(cells == [str(n + start) for n in range(len(cells))] for start in starts)
        return Column(name, "integer", counts_rows=counts)
    if name and name.lower() in KEY_NAMES:
        return Column(name, "text", 0)
    if all(map(is_number, cells)):
        return Column(name, "float", fractions=True)
    width = count_numbers(next(cell for cell in cells if not is_number(cell)))
    fractions = bool(width) and any(map(is_fraction, cells))
    # With no brackets, integers such as "2024 12 31" are a vector only if nothing else is.
    if fractions or (width and cells[0].lstrip()[:1] == "["):
        return Column(name, "list", width, fractions)
    return Column(name, "text", width or any(map(is_number, cells)))


def pick(
    names: Sequence[str], wanted: Sequence[str], examples: Sequence[str] = (), trace: bool = False
) -> list[int]:
    """The places of the columns `wanted`: names in any case, numbers from 1, lists and ranges."""
    labels = (f"{n} ({shown(label)})" for n, label in enumerate((examples or names)[:12], 1))
    choices = ", ".join(labels) + f" and so on to {len(names)}" * (len(names) > 12)
    if not wanted and len(names) > 1:
        raise Fault(f"say with columns= which hold the ids; the columns are {choices}")
    folded = [name.removesuffix(f"#{n}").lower() for n, name in enumerate(names, 1)]

    def one(item: str) -> int | None:
        found = [n for n, name in enumerate(names) if name == item]
        found = found or [n for n, name in enumerate(folded) if name == item.lower()]
        if len(found) > 1:
            raise Fault(f"several columns are named {shown(item)}; choose by number from {choices}")
        is_place = re.fullmatch("[0-9]{1,9}", item) and 1 <= int(item) <= len(names)
        return found[0] if found else int(item) - 1 if is_place else None

    def many(item: str) -> Sequence[int]:
        if (place := one(item)) is not None:
            return [place]
        if "," in item:
            return [place for part in item.split(",") for place in many(part.strip())]
        for dash in re.finditer("-", item):
            ends = item[: dash.start()], item[dash.end() :]
            # Two numbers are places, unless they both name columns of a file of vectors.
            by_place = all(map(str.isdecimal, ends)) and (trace or not {*ends} <= {*names})
            low, high = (int(end) - 1 if by_place else one(end) for end in ends)
            if low is not None and high is not None and 0 <= low <= high < len(names):
                return range(low, high + 1)
        raise Fault(f"there is no column {shown(item)}; the columns are {choices}")

    return list(dict.fromkeys(place for item in wanted or ["1"] for place in many(item)))


def choose_layout(columns: Sequence[Column], options: Options) -> tuple[Layout, list[str]]:
    """The layout, and notes on what it leaves out or may have taken wrongly."""
    free = {column.name: column for column in columns}
    if len(free) < len(columns):
        [(name, _)] = Counter(column.name for column in columns).most_common(1)
        raise Fault(f"two columns are called {shown(name)}; rename one")
    key = None if options.key_column is None else _only(_picked(columns, options.key_column))
    chosen = _take_chosen(free, options.vector_columns)
    if key and not free.pop(key.name, None):
        raise Fault(f"column {shown(key.name)} is both key and value; correct vector_columns=")
    empty = _take(free, lambda c: c.kind == "empty")
    id_column, word = _take_named_keys(free, key, options)
    counters = {c.label: c for c in _take(free, lambda c: c.label in COUNTERS and _is_plain(c))}
    indexes = _take(
        free, lambda c: c.is_index or (_is_plain(c) and bool(_INDEX.fullmatch(c.label)))
    )
    leading = next((column for column in columns if column not in indexes + empty), None)
    values = {"vector": chosen} if chosen else _take_values(free, has_id=id_column is not None)
    if not (id_column or word or options.keys == "row"):
        id_column = _take_unnamed_key(free, indexes, leading, values_known=bool(values))
        if id_column.label in _WORD_NAMES:
            id_column, word = None, id_column
    _take(free, lambda c: c.kind != "float" and bool(_LIKE_AN_ID.fullmatch(c.name)))
    layout = Layout(values or {"vector": list(free.values())}, id_column, word, counters)
    _check(layout, options)
    used, vector = {*layout.columns, *empty}, layout.values["vector"]
    unused = [column.name for column in columns if column not in used]
    notes = [f"columns not read: {listed(unused)}"] if unused else []
    # A name such as e1 leaves no doubt that its column is a value.
    whole = [c for c in vector if c.kind == "integer" and not (values and c.label[:1].isalpha())]
    if not chosen and 0 < len(whole) < len(vector):
        is_apart = len(whole) == 1 and (whole[0] == vector[0] or not whole[0].name.isdecimal())
        if id_column in indexes and id_column.counts_rows and is_apart:
            _only([id_column, *whole])  # The index may only count the rows before their ids.
        names = listed([column.name for column in whole])
        notes.append(f"integers are taken for values in {names}; see vector_columns=")
    return layout, notes


def _is_plain(column: Column) -> bool:
    return column.kind not in ("list", "other", "empty")


def _take(free: Free, test: Callable[[Column], bool]) -> list[Column]:
    return [free.pop(column.name) for column in list(free.values()) if test(column)]


def _take_chosen(free: Free, names: Sequence[str]) -> list[Column]:
    """Take columns by what `pick` accepts, or by the stem of their numbered names."""
    series, columns, found = _series(free), list(free.values()), []
    for name in [names] if isinstance(names, str) else names:
        if name in free or name in series:
            found += [free[name]] if name in free else _in_order(name, series[name])
        else:
            found += _picked(columns, name)
    return [free.pop(column.name) for column in dict.fromkeys(found) if column.kind != "empty"]


def _picked(columns: Sequence[Column], item: str) -> list[Column]:
    return [columns[place] for place in pick([column.name for column in columns], [item])]


def _take_named_keys(
    free: Free, key: Column | None, options: Options
) -> tuple[Column | None, Column | None]:
    named = _take(free, lambda c: c.label in _ID_NAMES + _WORD_NAMES and not (key and c.width > 1))
    # A list such as "tokens" is some other feature, but only beside a key that can be used.
    named = [key] if key else [column for column in named if column.kind != "list"] or named
    ids = [column for column in named if column.label not in _WORD_NAMES]
    words = [column for column in named if column.label in _WORD_NAMES]
    if options.keys == "row":
        return None, None
    if ids and words and options.keys != "auto":
        ids, words = (ids, []) if options.keys == "integer" else ([], words)
    return _only(ids) if ids else None, _only(words) if words else None


def _only(keys: list[Column]) -> Column:
    if not keys:
        raise Fault(f"no column holds keys; pass {_ANOTHER_KEY}")
    if len(keys) > 1:
        names = listed([column.name for column in keys])
        raise Fault(f"the key could be any of the columns {names}; pass key_column=")
    return keys[0]


def _take_unnamed_key(
    free: Free, indexes: list[Column], leading: Column | None, values_known: bool
) -> Column:
    if named := [c for c in indexes if c.is_index and not _INDEX.fullmatch(c.label)]:
        rivals = [c for c in free.values() if _SOME_ID.fullmatch(c.name)]
        return _only(named if _LIKE_AN_ID.fullmatch(named[0].name) else named + rivals)
    has_values = values_known or any(column.kind == "float" for column in free.values())
    # Until the values are known, any column but the first may be one of them.
    keys = [
        column
        for place, column in enumerate(free.values())
        if _LIKE_AN_ID.fullmatch(column.name)
        or (column.kind in ("integer", "text") and column.width < 2 and (values_known or not place))
        or (column == leading and column.kind in ("other", "text" if has_values else None))
    ]
    # Each time that a frame is saved and read back, a count of its rows goes before its index.
    indexes = [column for column in indexes if not column.counts_rows] or indexes[-1:]
    # Beside a key that opens the table, an integer index is only the rows' numbers.
    if leading and leading in keys and (values_known or leading.kind == "text"):
        is_key = _SOME_KEY.search(leading.label)
        indexes = [c for c in indexes if not (c.counts_rows or (is_key and c.kind == "integer"))]
    key = _only(indexes + keys)
    return free.pop(key.name, key)


def _take_values(free: Free, has_id: bool) -> dict[str, list[Column]]:
    """The vector and the state, if names, lists or numbered columns mark them out."""
    lists = {name: [column] for name, column in free.items() if column.kind == "list"}
    series = _series({name: column for name, column in free.items() if name not in lists})
    shortest = 1 if any(stem.lower() in ("", *_VECTOR_NAMES) for stem in series) else 2
    parts = {s: list(found.values()) for s, found in series.items() if len(found) >= shortest}
    parts |= lists | {c.name: [c] for c in free.values() if c.label in _VECTOR_NAMES}
    vectors = [name for name in parts if name.strip().lower() in _VECTOR_NAMES]
    if not vectors and lists:
        # A short list beside more numbers, or one of integers, may be only a place or some tags.
        best = next(iter(lists.values()))[0]
        floats = [c.name for c in free.values() if c.kind == "float"]
        others = [c.name for c in free.values() if c.width > 1 and c.fractions > best.fractions]
        outnumbered = len(floats) > (best.width if best.fractions else 1)
        vectors = list(dict.fromkeys([*lists, *others, *floats[:1] * outnumbered]))
    vectors = vectors or list(parts)
    # A column such as "emb" that cannot be read must not leave its part to another.
    if vectors and not any(_SOME_VECTOR.fullmatch(name.strip().lower()) for name in vectors):
        unread = [c for c in free.values() if c.kind in ("text", "other") and c.name not in vectors]
        vectors += [column.name for column in unread if _SOME_VECTOR.fullmatch(column.label)]
    if len(vectors) > 1:
        raise Fault(f"the vector could be any of {listed(vectors)}; pass vector_columns=")
    if not vectors:
        return {}
    # Only a file shaped like an export has state: elsewhere a second list is some other feature.
    [vector] = vectors
    kin = [n for n in lists if free[n].fractions] if vector in free else [*parts.keys() - lists]
    is_export = has_id and vector.lower() == "vector"
    state = [n for n in parts if is_export and n in kin and n.lower() not in RESERVED_NAMES]
    values = {n: parts[n] if n in free else _in_order(n, series[n]) for n in (vector, *state)}
    for column in (column for part in values.values() for column in part):
        del free[column.name]
    return {"vector": values.pop(vector)} | values


def _series(free: Free) -> dict[str, dict[tuple[int, str], Column]]:
    """Columns with names such as dim_0 and dim_1, by their number and name, under their stem."""
    series: dict[str, dict[tuple[int, str], Column]] = defaultdict(dict)
    for name, column in free.items():
        if match := re.fullmatch(r"(?:# )?(.*?)[_ -]?([0-9]{1,9})", name.strip()):
            series[match[1]][int(match[2]), name] = column
    return series


def _in_order(stem: str, members: dict[tuple[int, str], Column]) -> list[Column]:
    for expected, (number, _) in enumerate(sorted(members), start=min(members)[0]):
        if number != expected:
            raise Fault(
                f"the numbered columns {shown(stem)} skip or repeat a number at {number}; "
                "correct the header, or list them in vector_columns="
            )
    return [members[key] for key in sorted(members)]


def _check(layout: Layout, options: Options) -> None:
    for key in filter(None, (layout.id, layout.word)):
        # Numbers in a column with no name are left for the reader, which can name their line.
        if not _is_plain(key) or (
            key.kind == "float" and options.keys == "auto" and key.label != "1"
        ):
            advice = 'keys="integer" if they are whole' if _is_plain(key) else _ANOTHER_KEY
            raise Fault(
                f"the keys in column {shown(key.name)} are neither integers nor text; "
                f"save them as one of those, or pass {advice}"
            )
    for part in layout.values.values():
        if not part:
            raise Fault("no column holds values; check format= and delimiter=")
        for column in part:
            if column.kind == "other" or (column.kind == "text" and not column.width):
                advice = "name the vector in vector_columns=, or the key in key_column="
                raise Fault(f"column {shown(column.name)} does not hold numbers; {advice}")
            if len(part) > 1 and (column.kind == "list" or column.width > 1):
                raise Fault(f"column {shown(column.name)} cannot be a value; pass vector_columns=")
    dim, *widths = (sum(column.width for column in part) for part in layout.values.values())
    check_dim(dim)
    if 0 in widths or sum(widths) > MAX_STATE_VALUES:
        raise Fault(
            f"state columns must hold 1 to {MAX_STATE_VALUES} values a row; "
            "leave them out by naming the vector in vector_columns="
        )
