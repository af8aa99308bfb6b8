"""Which of a table's columns are the key, the vector, the counters and the optimizer state."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from .errors import Fault, shown
from .source import COUNTERS, Layout, Options, Values

_ID_NAMES = ("id", "ids", "key", "keys")
_WORD_NAMES = ("word", "words", "token", "tokens", "vocab")
_VECTOR_NAMES = ("vector", "vectors", "embedding", "embeddings")
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")  # what pandas and R call the row labels
KEY_NAMES = (*_ID_NAMES, *_WORD_NAMES, *_INDEX_NAMES)
RESERVED_NAMES = ("position", "id", "word", "vector", *COUNTERS)

Kind = Literal["integer", "float", "text", "list", "other"]


class Column(NamedTuple):
    name: str
    kind: Kind
    width: int = 1

    @property
    def label(self) -> str:
        return self.name.strip().lower()


def choose_layout(columns: Sequence[Column], options: Options) -> tuple[Layout, list[str]]:
    """The layout, and a note on the columns that it leaves out."""
    free = {column.name: column for column in columns}
    if len(free) < len(columns):
        [(name, _)] = Counter(column.name for column in columns).most_common(1)
        raise Fault(f"two columns are called {shown(name)}; rename one")

    chosen = _take_chosen_vector(free, options.vector_columns)
    id_column, word = _take_named_keys(free, options)
    counters = {name: found.name for name in COUNTERS if (found := _take(free, [name]))}
    index = _take(free, _INDEX_NAMES)
    vector, state = (chosen, {}) if chosen else _take_values(free, has_id=id_column is not None)
    if not (id_column or word or options.keys == "row"):
        leading = next((column for column in columns if column is not index), None)
        id_column = _take_unnamed_key(free, index, leading, values_known=vector is not None)
    vector = vector or _as_values(list(free.values()))

    for key in filter(None, (id_column, word)):
        if key.kind not in ("integer", "text"):
            raise Fault(
                f"the keys in column {shown(key.name)} are neither integers nor text; "
                "save them as one of those, or pass key_column="
            )
    layout = Layout(
        vector, id_column.name if id_column else None, word.name if word else None, counters, state
    )
    used = set(layout.columns)
    unused = [column.name for column in columns if column.name not in used]
    return layout, [f"columns not read: {_listed(unused)}"] if unused else []


def _take(free: dict[str, Column], labels: Sequence[str]) -> Column | None:
    """Remove and return the plain column with the earliest of `labels`."""
    plain = {c.label: c for c in free.values() if c.kind not in ("list", "other")}
    return next((free.pop(plain[label].name) for label in labels if label in plain), None)


def _take_exactly(free: dict[str, Column], name: str) -> Column:
    if name not in free:
        raise Fault(f"there is no column {shown(name)}; choose among {_listed(list(free))}")
    return free.pop(name)


def _take_named_keys(
    free: dict[str, Column], options: Options
) -> tuple[Column | None, Column | None]:
    if options.key_column is not None:
        key = _take_exactly(free, options.key_column)
        return (None, key) if key.label in _WORD_NAMES else (key, None)
    id_column, word = _take(free, _ID_NAMES), _take(free, _WORD_NAMES)
    if options.keys == "row":
        return None, None
    if id_column and word and options.keys != "auto":
        return (id_column, None) if options.keys == "integer" else (None, word)
    return id_column, word


def _take_unnamed_key(
    free: dict[str, Column], index: Column | None, leading: Column | None, values_known: bool
) -> Column:
    # Until the values are known, any column but the first may be one of them.
    others = list(free.values()) if values_known else list(free.values())[:1]
    candidates = [column for column in others if column.kind in ("integer", "text")]
    # An integer index only counts the rows if the table opens with a key of its own.
    opens_with_key = leading in candidates and (values_known or candidates[0].kind == "text")
    if index and not (index.kind == "integer" and opens_with_key):
        candidates.insert(0, index)
    if not candidates:
        raise Fault('no column holds keys; pass key_column=, or keys="row" to number the rows')
    if len(candidates) > 1:
        names = _listed([column.name for column in candidates])
        raise Fault(f"the key could be any of the columns {names}; pass key_column=")
    return free.pop(candidates[0].name, candidates[0])


def _take_chosen_vector(free: dict[str, Column], names: Sequence[str]) -> Values | None:
    series = _series(free)
    columns: list[Column] = []
    for name in names:
        is_series = name not in free and name in series
        members = _in_order(name, series[name]) if is_series else [name]
        columns += [_take_exactly(free, member) for member in members]
    return _as_values(columns) if columns else None


def _take_values(free: dict[str, Column], has_id: bool) -> tuple[Values | None, dict[str, Values]]:
    """The vector and the state, if list columns or numbered names mark them out."""
    parts = {name: [name] for name, column in free.items() if column.kind == "list"}
    if not parts:
        series = _series(free)
        shortest = 1 if any(stem.lower() in ("", *_VECTOR_NAMES) for stem in series) else 2
        parts = {s: _in_order(s, found) for s, found in series.items() if len(found) >= shortest}
    if not parts:
        return None, {}
    vectors = [name for name in parts if name.strip().lower() in _VECTOR_NAMES] or list(parts)
    if len(vectors) > 1:
        raise Fault(f"the vector could be any of {_listed(vectors)}; pass vector_columns=")
    values = {name: _as_values([free.pop(n) for n in names]) for name, names in parts.items()}
    vector = values.pop(vectors[0])
    # Only a file shaped like an export has state: elsewhere a second list is some other feature.
    is_export = has_id and vectors[0].lower() == "vector"
    return vector, {k: v for k, v in values.items() if is_export and k not in RESERVED_NAMES}


def _series(free: Mapping[str, Column]) -> dict[str, list[tuple[int, str]]]:
    """Columns with names such as dim_0 and dim_1, as (number, name) under their stem."""
    series = defaultdict(list)
    for name in free:
        if match := re.fullmatch(r"(.*?)[_ -]?([0-9]{1,9})", name.strip()):
            series[match[1]].append((int(match[2]), name))
    return series


def _in_order(stem: str, members: list[tuple[int, str]]) -> list[str]:
    members = sorted(members)
    for expected, (number, _) in enumerate(members, start=members[0][0]):
        if number != expected:
            raise Fault(
                f"the numbered columns {shown(stem)} skip or repeat a number at {number}; "
                "correct the header, or list them in vector_columns="
            )
    return [name for _, name in members]


def _as_values(columns: Sequence[Column]) -> Values:
    if not columns:
        raise Fault("no column holds values; check format= and delimiter=")
    for column in columns:
        if column.kind == "other" or (column.kind == "list" and len(columns) > 1):
            raise Fault(f"column {shown(column.name)} cannot be a value; pass vector_columns=")
    return Values([column.name for column in columns], sum(column.width for column in columns))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:8])) + (", ..." if len(names) > 8 else "")
