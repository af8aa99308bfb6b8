"""What a disk, a copy or a person can do to one file or folder."""

import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from emberstore.tiers.disk.sst.file import SstFile
from emberstore.tiers.disk.sst.format import SIZE_BITS, TRAILER_BYTES

_FOOTER_BYTES = 53
_NAMED_BLOCKS = {
    b"partitionedfilter.rocksdb.BuiltinBloomFilter": "top-level filter index",
    b"rocksdb.index": "top-level index",
    b"rocksdb.properties": "properties",
    b"emberstore.times": "list of time blocks",
}


class Harm(NamedTuple):
    kind: str  # of what was harmed
    story: str
    paths: tuple[Path, ...]


def kind_of(path: Path) -> str:
    if path.is_dir():
        return "folder"
    if path.suffix == ".arrow":
        return path.name.split("-")[2]
    return "SST" if path.suffix == ".sst" else re.sub(r"-\d+$|\.msgpack$", "", path.name)


def inflict(rng: random.Random, victims: list[Path], donors: list[Path]) -> Harm:
    """Harm one of `victims`, each kind as often, but SSTs most. `donors` are older valid files."""
    by_kind: dict[str, list[Path]] = {}
    for path in victims:
        by_kind.setdefault(kind_of(path), []).append(path)
    weights = [len(by_kind) if kind == "SST" else 1 for kind in by_kind]
    (kind,) = rng.choices(list(by_kind), weights)
    path = rng.choice(by_kind[kind])
    if kind == "folder":
        shutil.rmtree(path)
        return Harm(kind, f"{path} removed", (path,))

    data = path.read_bytes()
    (way,) = rng.choices(["flip", "cut", "remove", "swap", "older"], [6, 2, 1, 1, 1])
    others = by_kind[kind] if way == "swap" else [p for p in donors if kind_of(p) == kind]
    other = _lookalike(rng, data, others) if way in ("swap", "older") else None
    # Bit rot shows through every link to a file, and a bad copy takes only one name.
    in_place = rng.random() < 0.5
    how = "in place" if in_place else "as a new file"
    if way == "remove" or not data:
        path.unlink()
        return Harm(kind, f"{path} removed", (path,))
    if way == "cut":
        size = rng.choice([0, len(data) - 1, rng.randrange(len(data)), rng.randrange(len(data))])
        overwrite(path, data[:size], in_place=in_place)
        return Harm(kind, f"{path} cut to {size} bytes, {how}", (path,))
    if other:
        overwrite(path, other.read_bytes(), in_place=in_place)
        if way == "older":
            return Harm(kind, f"{path} replaced by {other}, {how}", (path,))
        overwrite(other, data, in_place=in_place)
        return Harm(kind, f"{path} swapped with {other}, {how}", (path, other))

    places = range(len(data))
    if kind == "SST":
        region, spans = rng.choice(list(regions_of(path).items()))
        kind, places = f"SST {region}", rng.choice(spans)
    at, bit = rng.choice(places), rng.randrange(8)
    overwrite(path, flipped(data, at, bit), in_place=in_place)
    return Harm(kind, f"{path} with bit {bit} of byte {at} flipped, {how}", (path,))


def flipped(data: bytes, at: int, bit: int = 0) -> bytes:
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def overwrite(path: Path, data: bytes, *, in_place: bool) -> None:
    if not in_place:
        path.unlink()
    path.write_bytes(data)


def regions_of(path: Path) -> dict[str, list[range]]:
    """Every byte of a table file, by what it is for."""

    def span(handle: int) -> range:
        start, size = divmod(int(handle), 1 << SIZE_BITS)
        return range(start, start + size + TRAILER_BYTES)

    size = path.stat().st_size
    file = SstFile(path)
    file.load_index()
    assert file.index is not None
    named = {_NAMED_BLOCKS[name]: [span(handle)] for name, handle in file.named_blocks.items()}
    end = max(spans[0].stop for spans in named.values())
    if file.has_times and (blocks := file.time_blocks()):
        named["time block"] = [span(handle) for _, handle in blocks]
    return named | {
        "data": list(map(span, file.index[:, 1])),
        "filter partition": list(map(span, file.filter_blocks[:, 1])),
        "index partition": list(map(span, file.index_blocks[:, 1])),
        "metaindex": [range(end, size - _FOOTER_BYTES)],
        "footer": [range(size - _FOOTER_BYTES, size)],
    }


def _lookalike(rng: random.Random, data: bytes, others: list[Path]) -> Path | None:
    """A file with other bytes, and the same size if there is one."""
    same_size = [p for p in others if p.stat().st_size == len(data) and p.read_bytes() != data]
    choices = same_size or [p for p in others if p.stat().st_size != len(data)]
    return rng.choice(choices) if choices else None
