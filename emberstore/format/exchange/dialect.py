"""How the lines of a text file are cut into cells."""

import json
import re
from collections import Counter
from statistics import mode
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .convert import NUMBER, OPENING, count_numbers, is_fraction, is_number
from .errors import Fault, shown
from .source import Options

QUOTED = '"(?:[^"]|"")*"'
_DELIMITERS = "\t;,|"  # the comma comes late because it may be a decimal mark
# Arrow splits at one character, so this one stands in for separators that take a pattern.
_STAND_IN = "\x1f"
_UNCOMMAED = NUMBER.replace("[.,]", r"\.")
_RUNS = "|".join(f"{NUMBER}(?:{gap}{NUMBER})+" for gap in (" +", "\t", ":", " *; *", r" *\| *"))
_BRACKETED = rf"{OPENING}[-+.0-9](?:.*[\])}}>]|[^\])}}]*)"
_VECTOR = rf"(?P<vector>{_BRACKETED}|{_RUNS}|{_UNCOMMAED}(?: *, *{_UNCOMMAED})*)[\t;,|]?$"
_TIME = "[0-9]:[0-9]{2}:[0-9]{2}"  # Its colons are part of the key.
_MARKS = r"[-=]>|::|[\t :;,|=\x01]"  # Hive parts its columns by \x01.
# This is a key as Python prints it, or with it a bracket, a label, a row's number or a value.
_MORE_THAN_A_KEY = (
    r"b?'.*'|tensor\(.*\)|[(\[{].*[^)\]}]|\w+[:=].* \w+|[0-9]+ .*|.* \W+|.*[:=]-?[0-9]*\.[0-9].*"
)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = False
    rewrite: tuple[str, str] | None = None  # a pattern and its replacement, for each record
    padded: bool = False  # spaces follow each delimiter
    wrapped: bool = False  # a vector in brackets may run over several lines, as NumPy prints it

    def split(self, record: str) -> list[str]:
        """For the top of the file and for messages: Arrow splits the rest."""
        mark, quoted = re.escape(self.delimiter), f"{QUOTED}|" * self.quoted
        cells = re.findall(f"{mark}({quoted})([^{mark}]*)", self.delimiter + record)
        return [inside[1:-1].replace('""', '"') + after for inside, after in cells]


def find_dialect(lines: list[str], options: Options) -> Dialect:
    # An export's words may look like anything, but its header leaves no doubt.
    if exported := re.match(r"id([,\t])word\1vector_0", lines[0]):
        return Dialect(options.delimiter or exported[1], options.quoted)
    if declared := re.match(r"sep=([\t -~])$", lines[0]):
        mark = options.delimiter or declared[1]
    elif has_quotes_between_spaces(lines, options):
        return Dialect(" ", quoted=True)
    elif isinstance(found := after_key(lines, options), Dialect):
        return found
    else:
        mark = options.delimiter or found or _likeliest(_masked(lines, options), options)
    if mark == "::":
        return Dialect(_STAND_IN, rewrite=("::", _STAND_IN))
    if mark == " " and (options.is_trace or not options.delimiter):
        # Spaces align columns, except where pandas leaves its index unnamed.
        is_even = len({line.count(" ") for line in lines}) == 1
        has_index = is_even and lines[0][0] == " " and all(line[0] != " " for line in lines[1:])
        if not has_index:
            # numpy.savetxt starts a header with "# ", which in a trace starts a comment.
            gaps = "() +" if options.is_trace else r"^# +([^-+.0-9 ]\S*) +| +"
            return Dialect(_STAND_IN, rewrite=(gaps, rf"\1{_STAND_IN}"))
    # A space before a word may be part of the word, but one before a number is padding.
    cells = _masked(lines, options)[-1].split(mark)[1:]
    if cells and all(cell.startswith(" ") for cell in cells):
        return Dialect(mark, options.quoted, (f"({QUOTED})| *({re.escape(mark)}) *", r"\1\2"), True)
    return Dialect(mark, options.quoted)


def has_quotes_between_spaces(lines: list[str], options: Options) -> bool:
    """Whether spaces part cells in quotes, as pandas and R write. In GloVe, quotes are words."""
    cell, text = r'(?<!\S)"(?! -?[0-9])(?:[^"]|"")*+(?:"(?!\S)|\Z)', "\n".join(lines)
    cells, rest = re.findall(cell, text), re.sub(cell, "x", text).split("\n")
    is_needed = len(cells) >= len(rest) or any(re.search('.(?:\\s|"").', cell) for cell in cells)
    widths = {line.count(" ") for line in rest[: -1 if len(rest) > 2 else None]}
    is_table = len(widths) == 1 and 0 not in widths and not re.search('[\t,;] |\t|"', "".join(rest))
    return is_needed and is_table and options.quoted and options.delimiter in (None, " ")


def _masked(lines: list[str], options: Options) -> list[str]:
    """The records, with what is in quotes replaced by a 0 or an x, so that it parts nothing."""
    text = "\n".join(lines)
    if options.quoted:
        cell = r'(?<![^\n\t;,|])( *)"((?:[^"]|"")*+)(?:"|\Z)'
        text = re.sub(cell, lambda m: m[1] + ('"0"' if count_numbers(m[2]) else '"x"'), text)
    return text.split("\n")


def _likeliest(lines: list[str], options: Options) -> str:
    """The delimiter that cuts the most lines alike, and then leaves the most text as numbers."""

    def score(mark: str) -> tuple[int, int]:
        rows = [line.split(mark) for line in lines]
        if mark == " ":  # Spaces part only numbers, since they are common inside words.
            rows = [row for row in map(str.split, lines) if all(map(is_number, row))]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # A key such as "7,5" is not taken for a list.
        values = [cell for row in rows if row for cell in row[not is_number(row[0]) :]]
        numeric = sum(len(cell) + 1 for cell in values if count_numbers(cell.strip(' "')))
        return max(widths.values(), default=0), numeric

    if all(re.match(OPENING + "[-+.0-9]", line) and count_numbers(line) for line in lines):
        return "\t"
    scores = {mark: score(mark) for mark in (*_DELIMITERS, "::", " ")}
    best = max(scores, key=scores.__getitem__)
    return best if not options.is_trace or 2 * scores[best][0] >= len(lines) else "\t"


def after_key(lines: list[str], options: Options) -> Dialect | str | None:
    """How most lines part a key from a vector that ends them: by a pattern, or by a delimiter.

    The delimiter is "" if the lines are a table that does not show which it has.
    """
    if options.is_trace or options.keys == "row":
        return None
    text = "\n".join(_masked(lines, options))
    joined = re.sub(
        r"\[[-+.0-9eE,\s]++(\](,\s+dtype)?|\Z)", lambda m: m[0].replace("\n", " "), text
    )
    lines = joined.split("\n")
    marks = f"{_MARKS}|{re.escape(options.delimiter or ' ')}"
    pattern = rf"^(?P<key>.+?) *(?P<mark>{marks})[ \t]*{_VECTOR}"
    found = pc.extract_regex(pa.array(lines), pattern).to_pylist()
    mark: str = mode(row["mark"] if row else "" for row in reversed(found))
    rows = [row for row in found if row and row["mark"] == mark]
    if not rows or options.delimiter not in (None, mark):
        return None
    keys, vector = [row["key"] for row in rows], rows[-1]["vector"]
    is_single = is_number(vector) and not (mark in ":=" and "," in vector)
    is_bare = not (is_single or re.match(OPENING, vector))
    spaced = [" "] if re.search("[0-9.] +[-+.0-9]", vector) else []
    inner = [*re.findall("[\t;|:]", vector), *spaced, ","][0] if is_bare else None
    if mark == ":" and all(re.search(_TIME, f"{row['key']}:{row['vector']:.5}") for row in rows):
        return None
    # These are two cells, as in "Heat (1995),[0.5]".
    if between := re.search(r'[\])] *([\t,;|]) *"?[\[(]', vector):
        return between[1]
    # With delimiters in every key, this is the last column of a table, unless it is GloVe.
    in_keys = [gap for gap in (*_DELIMITERS, "::") if all(gap in key for key in keys)]
    if in_keys and (mark not in " \t" or not inner or {inner, mark} & {*in_keys}):
        return None if mark == " " else ""
    if inner == mark or (is_single and mark in _DELIMITERS + " "):
        return mark if mark in " :" else None
    if inner and not options.delimiter:
        # A header has the table's delimiter as often as a row has, and no other.
        is_table = mark not in lines[0] and lines[0].count(inner) == lines[-1].count(inner)
        is_tight = not re.search(rf"{re.escape(keys[-1] + mark)}\s", lines[-1])
        if is_table or (mark in " ::|=" and is_tight and _is_inside_keys(mark, inner, rows)):
            return inner
    if mark in _DELIMITERS and joined == text and mark not in vector:
        return mark
    if all(re.fullmatch(_MORE_THAN_A_KEY, key) for key in keys):
        raise Fault(f"{shown(keys[0])} is more than a key; save a key and a vector to a line")
    start = rf"{NUMBER} *{re.escape(inner)}" if inner else rf"{OPENING}[-+.0-9]|{NUMBER}$"
    pattern = rf"^(?:(.+?) *{re.escape(mark)}[ \t]*({start})|(.+?) *{re.escape(mark)} *)"
    is_quoted = options.quoted and any(re.fullmatch('".*"', key) for key in keys)
    return Dialect(_STAND_IN, is_quoted, (pattern, rf"\1\3{_STAND_IN}\2"), wrapped=not inner)


def _is_inside_keys(mark: str, inner: str, rows: list[dict[str, str]]) -> bool:
    """Whether the number after the mark belongs to the key, as in "item 7,0.5,2"."""
    keys, heads = [row["key"] for row in rows], [row["vector"].partition(inner)[0] for row in rows]
    distinct, is_word = len(set(keys)), not is_number(keys[0])
    if mark == "=" and all(key[-1] in "=<>~" for key in keys):  # as in "numpy==2.1"
        return True
    if any(map(is_fraction, heads)):
        # Only a label that repeats, as in "arXiv:1706.03762", has a fraction after it.
        if not is_word or (2 * distinct > len(keys) and (distinct > 1 or mark == " ")):
            return False
        if distinct == 1 < len(keys):
            return True
    elif is_word or mark != " ":
        has_fractions = any(re.search("[.eE]", row["vector"]) for row in rows)
        if distinct < len(keys) or (has_fractions and len(set(heads)) >= min(3, len(keys))):
            return True
    raise Fault(
        f"the key could be {shown(keys[0])} or {shown(keys[0] + mark + heads[0])}; pass delimiter="
        f"{json.dumps(mark)} for the first, or delimiter={json.dumps(inner)} for the second"
    )
