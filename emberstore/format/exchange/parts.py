"""The files that a folder or a pattern stands for, as Spark, Dask and Polars write them."""

import glob
import re
import stat
from pathlib import Path

from .columns import is_like_a_key
from .errors import Fault, decoding, listed, naming, shown
from .formats import Part, open_part
from .source import Options, open_bytes

_NOT_ALL_ROWS = {
    "_temporary": "the job that writes it has not finished; wait for it, or run it again",
    "_delta_log": "a Delta table keeps files of rows that were deleted; save it as plain Parquet",
}


def open_parts(path: Path, options: Options) -> list[Part]:
    """Parts that are alike. Only rows show what a column holds, so the first part has some."""
    with naming(path):
        parts = [open_part(file, options) for file in _find(path)]
    while len(parts) > 1 and not _has_rows(parts[0]):
        del parts[0]
    first = parts[0]
    for part in parts[1:]:
        differing = _shapes(first) ^ _shapes(part)
        if (differing or part.unit != first.unit) and _has_rows(part):
            with naming(part.path):
                raise Fault(
                    f"its format or its columns differ from those of {first.path.name} "
                    f"({listed(sorted({name for name, _ in differing}))}); "
                    "name the parts, as in *.parquet"
                )
    return [first, *(part for part in parts[1:] if _shapes(part) == _shapes(first))]


def notes_on(parts: list[Part]) -> list[str]:
    """What is passed over in the first part, and what else is in any other."""
    notes = parts[0].frame.notes
    others = (f"in {p.path.name}, {n}" for p in parts[1:] for n in p.frame.notes if n not in notes)
    return [*notes, *others]


def _shapes(part: Part) -> set[tuple[str, bool]]:
    return {(column.name, column.kind == "other") for column in part.frame.columns}


def _has_rows(part: Part) -> bool:
    with naming(part.path, part.unit):
        return any(len(chunk.positions) for chunk in part.frame.chunks(part.frame.columns[:1]))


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
