"""The files that a folder or a pattern stands for, as Spark, Dask and Polars write them."""

import glob
import re
import stat
from pathlib import Path

from .columns import is_key_name
from .errors import Fault, shown

_NOT_ALL_ROWS = {
    "_temporary": "the job that writes it has not finished; wait for it, or run it again",
    "_delta_log": "a Delta table keeps files of rows that were deleted; save it as plain Parquet",
}


def find_parts(path: Path) -> list[Path]:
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
        if not file.is_dir() and all(name[0] not in "_." for name in names) and file.stat().st_size:
            parts.append(file)
            for name, equals, _ in (folder.partition("=") for folder in names[:-1]):
                if equals and is_key_name(name):
                    raise Fault(
                        f"column {shown(name)} may be the key, and is only in the names of "
                        "folders; save the table without partitioning by it"
                    )
    if not parts:
        raise Fault("there is no file with rows here; check the name")
    return sorted(parts, key=lambda part: re.sub("[0-9]+", lambda n: n[0].zfill(20), str(part)))
