"""The formats, and how a file's name or content picks one."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from . import arrow, csv, jsonl, npy, word2vec
from .columns import KEY_NAMES
from .convert import is_fraction, is_number
from .dialect import after_key, has_quotes_between_spaces
from .errors import Fault, VectorFileError, decoding, naming
from .lines import read_lines, sample
from .safetensors import open_safetensors
from .source import Frame, Options, is_gzipped, open_bytes


class Format(NamedTuple):
    open: Callable[[Path, Options], Frame]
    access: Literal["lines", "stream", "seeks"]  # gzip cannot seek
    suffixes: str = ""
    signature: bytes = b""  # a pattern for its first bytes


FORMATS = {
    "parquet": Format(arrow.open_parquet, "seeks", ".parquet .pq", rb"PAR1\x15"),
    "arrow": Format(arrow.open_ipc, "seeks", ".arrow .feather .ipc", rb"ARROW1\0|\xff{4}"),
    "npz": Format(npy.open_npz, "seeks", ".npz", rb"PK\x03\x04"),
    "npy": Format(npy.open_npy, "stream", ".npy", rb"\x93NUMPY"),
    "csv": Format(csv.open_csv, "lines", ".csv"),
    "tsv": Format(csv.open_csv, "lines", ".tsv"),
    "word2vec": Format(word2vec.open_text, "lines", ".txt .vec .emb .w2v"),
    "word2vec-binary": Format(word2vec.open_binary, "stream", ".bin"),
    "glove": Format(partial(word2vec.open_text, has_header=False), "lines"),
    "jsonl": Format(jsonl.open_jsonl, "lines", ".jsonl .ndjson .json"),
    "safetensors": Format(open_safetensors, "seeks", ".safetensors", rb'(?s).{4}\0{4}\{"'),
}
WRITABLE_FORMATS = ("parquet", "arrow", "npz", "csv", "tsv", "word2vec", "safetensors")
TEXT_FORMATS = [name for name, format in FORMATS.items() if format.access == "lines"]
_SUFFIXES = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes.split()}
_SIGNATURES = {format.signature: name for name, format in FORMATS.items() if format.signature}
_REFUSED = {
    rb"\xba\x16\x4f\x2f": "a fastText model; import the .vec file that fastText saves beside it",
    rb"\x80[\x02-\x05]": "a pickle, and loading it could run code; save the vectors with "
    "numpy.save, or with gensim's save_word2vec_format",
    rb"BZh91AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not by gzip; unpack it",
}


def format_for(path: str | os.PathLike[str], format: str | None = None) -> str:
    """`format` if given, or else the format that the suffix of `path` stands for."""
    if format is None and (format := _by_suffix(Path(path))) is None:
        usable = ", ".join(suffix for suffix, name in _SUFFIXES.items() if name in WRITABLE_FORMATS)
        raise VectorFileError(
            f"{path}: the suffix names no format; use one of {usable}, or pass format="
        )
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    return format


class Part(NamedTuple):
    """A file that has been opened."""

    path: Path
    format: str
    unit: str  # what its positions count
    frame: Frame


def open_part(path: Path, options: Options) -> Part:
    with naming(path):
        format = detect_format(path, options)
    with naming(path, unit := "line" if format in TEXT_FORMATS else "row"):
        return Part(path, format, unit, FORMATS[format].open(path, options))


def detect_format(path: Path, options: Options) -> str:
    """The format to read `path` in: the one given, or the one that its content or name shows."""
    with open_bytes(path) as (stream, _), decoding():
        head = stream.read(1 << 18)
    signed = next((name for mark, name in _SIGNATURES.items() if re.match(mark, head)), None)
    for mark, what in _REFUSED.items():
        if not signed and re.match(mark, head):
            raise Fault(f"this is {what}")
    format = options.format or signed or (None if options.is_trace else _by_suffix(path))
    if not (format and (options.format or "word2vec" not in format)):
        format = _by_content(path, head, options)
    if FORMATS[format_for(path, format)].access == "seeks" and is_gzipped(path):
        raise Fault(f"a gzipped {format} file cannot be read in parts; run gunzip on it")
    return format


def _by_suffix(path: Path) -> str | None:
    return _SUFFIXES.get(os.path.splitext(path.name.lower().removesuffix(".gz"))[1])


def _by_content(path: Path, head: bytes, options: Options) -> str:
    text = head.decode(encoding := json.detect_encoding(head), "replace")
    binary = "\0" if "utf-8" in encoding else "[\0-\x08]"
    if match := word2vec.HEADER.fullmatch(text.partition("\n")[0]):
        is_bytes = head.startswith(match[0].encode()) and not (options.encoding or options.is_trace)
        if is_bytes and _is_binary(head.partition(b"\n")[2], dim=int(match[2])):
            return "word2vec-binary"
    elif len(re.findall(binary, text)) > len(text) // 100 and not options.encoding:
        raise Fault(f"the format is none of {', '.join(FORMATS)}; save it as one of those")
    if options.is_trace:
        return "csv"
    lines = list(sample(read_lines(path, options)).values())
    if match := word2vec.HEADER.fullmatch(lines[0]):
        # Two integers are also a GloVe row of dim 1.
        is_row = int(match[2]) != 1 and {len(line.split()) for line in lines[1:]} == {2}
        return "glove" if is_row else "word2vec"
    if re.fullmatch(r'\s*\{\s*".*\}', lines[0]):
        return "jsonl"
    is_plain = options.delimiter is None and options.key_column in (None, "1")
    is_plain &= not re.match("[0-9]", "".join(options.vector_columns))
    if not is_plain or has_quotes_between_spaces(lines, options) or _has_header(lines):
        return "tsv" if "\t" in lines[-1] else "csv"
    mark = after_key(lines, options)
    if mark in (" ", None) or (mark == "\t" and re.fullmatch(r"\S+\t[-+.0-9eE ]+", lines[-1])):
        ends = [line.rpartition(" ") for line in lines]
        spaced = sum(is_number(last) and not re.search(".[,;|]$", rest) for rest, _, last in ends)
        if 2 * spaced >= len(lines):
            return "glove"
    return "tsv" if "\t" in lines[-1] else "csv"


def _has_header(lines: list[str]) -> bool:
    """Whether the first line names columns or has a list in quotes, as GloVe never does."""
    key, *names = lines[0].removeprefix("# ").split(" ")
    if re.search("[\t;,|]", lines[0]) and (
        '"[' in lines[0] or not any(map(is_number, lines[0].split()[1:]))
    ):
        return True
    if not names or len(names) != lines[-1].count(" "):
        return False
    is_numbered = names == [str(n) for n in range(len(names))]
    is_likely = key.lower() in KEY_NAMES or (
        len(names) > 2 and any(map(is_fraction, lines[-1].split()))
    )
    return (is_numbered and is_likely) or not any(map(is_number, lines[0].split()))


def _is_binary(body: bytes, dim: int) -> bool:
    """Whether what follows a word2vec header is packed floats."""
    fields = body.lstrip().partition(b"\n")[0].split()
    if len(fields) > dim and all(is_number(field.decode("latin-1")) for field in fields[-dim:]):
        return False
    vector = body.partition(b" ")[2][: 4 * dim]
    return (
        bool(re.search(rb"[\x00-\x08\x0e-\x1f]", body)) or not vector.partition(b"\n")[0].isascii()
    )
