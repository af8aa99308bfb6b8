"""The files that a folder or a pattern stands for, as Spark, Dask and Polars write them."""

import glob
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from emberstore.format.streams import Progress

from .columns import Layout, choose_layout, is_like_a_key
from .errors import Fault, decoding, listed, naming, shown
from .formats import Part, open_part
from .source import Chunk, Column, Options, open_bytes

_NOT_ALL_ROWS = {
    "_temporary": "the job that writes it has not finished; wait for it, or run it again",
    "_delta_log": "a Delta table keeps files of rows that were deleted; save it as plain Parquet",
}


def open_parts(path: Path, options: Options) -> tuple[list[Part], Layout, list[str]]:
    """Parts that are alike, their layout, and notes on what is passed over."""
    with naming(path):
        parts = [open_part(file, options) for file in _find(path)]
    # Only rows show what a column holds, so the first part must have some.
    while len(parts) > 1 and not _has_rows(parts[0]):
        del parts[0]
    first = parts[0]
    for part in parts[1:]:
        differing = _shapes(first) ^ _shapes(part)
        if (differing or part.unit != first.unit) and _has_rows(part):
            with naming(part.path):
                raise Fault(
                    f"its format or its columns differ from those of {first.path.name} "
                    f"({listed(sorted({name for name, *_ in differing}))}); "
                    "name the parts, as in *.parquet"
                )
    with naming(first.path):
        layout, notes = choose_layout(first.frame.columns, first.frame.options)
    parts = [part for part in parts if _shapes(part) == _shapes(first)]
    usual = first.frame.notes
    others = [f"in {p.path.name}, {n}" for p in parts for n in p.frame.notes if n not in usual]
    return parts, layout, [*usual, *others, *notes]


def read_parts(
    parts: Sequence[Part], wanted: Sequence[Column], progress: Progress | None
) -> Iterator[tuple[Path, Chunk]]:
    """The chunks that have rows, each with the file that it is from."""
    for place, part in enumerate(parts):
        with naming(part.path, part.unit):
            for chunk in part.frame.chunks(wanted):
                if len(chunk.positions):
                    yield part.path, chunk
                if progress:
                    done, total = chunk.progress
                    progress(place * total + done, len(parts) * total)


def _shapes(part: Part) -> set[tuple[str, bool, bool]]:
    """Any text may yet hold numbers, but a type that is stored in a file stays what it is."""
    is_typed = part.format not in ("csv", "tsv")
    return {(c.name, c.kind == "other", is_typed and c.kind == "list") for c in part.frame.columns}


def _has_rows(part: Part) -> bool:
    return any(read_parts([part], part.frame.columns[:1], None))


def _is_empty(path: Path) -> bool:
    if not path.stat().st_size:
        return True
    with naming(path), open_bytes(path) as (stream, _), decoding():
        return not stream.read(1)


def _find(path: Path) -> list[Path]:
    """The path itself if it is a file. Parts are in the order of the numbers in their names."""
    if path.is_dir():
        for name, cause in _NOT_ALL_ROWS.items():
            if (path / name).exists():
                raise Fault(f"the folder has {name}: {cause}")
        root, found = path, glob.glob(f"{glob.escape(str(path))}/**", recursive=True)
    elif not path.exists() and re.search(r"[*?\[]", str(path)):
        fixed = next(n for n, part in enumerate(path.parts) if re.search(r"[*?\[]", part))
        root, found = Path(*path.parts[:fixed]), glob.glob(str(path), recursive=True)
    elif stat.S_ISREG(path.stat().st_mode):
        return [path]
    else:
        raise Fault("this is a pipe or a device; name a file or a folder")
    parts = []
    for file in map(Path, found):
        names = file.relative_to(root).parts
        # Markers such as _SUCCESS hold no rows, and nor do the empty parts of a CSV.
        if not file.is_dir() and all(name[0] not in "_." for name in names) and not _is_empty(file):
            parts.append(file)
            for name, equals, _ in (folder.partition("=") for folder in names[:-1]):
                if not equals and root == path:
                    raise Fault(
                        f"the folder {shown(name)} in it may hold another table; "
                        "name that folder, or a pattern such as */*.parquet"
                    )
                if equals and is_like_a_key(name):
                    raise Fault(
                        f"column {shown(name)} may be the key, and is only in the names of "
                        "folders; save the table without partitioning by it"
                    )
    if not parts:
        raise Fault("there is no file with rows here; check the name")
    return sorted(parts, key=lambda part: re.sub("[0-9]+", lambda n: n[0].zfill(20), str(part)))
