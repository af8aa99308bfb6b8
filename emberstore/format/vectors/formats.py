"""The formats, and how a file's name or content picks one."""

import os
import re
from pathlib import Path

from .errors import Fault, VectorFileError, decoding
from .lines import is_number, read_lines, sample, wide_encoding
from .source import Options, is_gzipped, open_bytes
from .word2vec import HEADER

WRITABLE_FORMATS = ("parquet", "arrow", "npz", "csv", "tsv", "word2vec")
FORMATS = ("parquet", "arrow", "npz", "npy", "csv", "tsv", "word2vec", "word2vec-binary", "glove")
TEXT_FORMATS = ("csv", "tsv", "word2vec", "glove")
SEEKING_FORMATS = ("parquet", "arrow", "npz")  # read by jumping about, which gzip cannot do

_SUFFIXES = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".vec", ".emb", ".w2v"), "word2vec"),
    **{f".{name}": name for name in ("npz", "npy", "csv", "tsv")},
    ".bin": "word2vec-binary",
}
SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "npz",
    b"\x93NUMPY": "npy",
}
_REFUSED = {
    b"\xba\x16\x4f\x2f": "a fastText model; import the .vec file that fastText saves beside it",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "a pickle, and loading it could run code; save the vectors with numpy.save, or with "
        "gensim's save_word2vec_format",
    ),
    **dict.fromkeys(
        (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "compressed, but not by gzip; unpack it"
    ),
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def format_for(path: str | os.PathLike[str], format: str | None = None) -> str:
    """`format` if given, or else the format that the suffix of `path` stands for."""
    if format is None:
        format = _by_suffix(Path(path))
        if format is None:
            usable = [suffix for suffix, name in _SUFFIXES.items() if name in WRITABLE_FORMATS]
            raise VectorFileError(
                f"{path}: the suffix names no format; use one of {', '.join(usable)}, "
                "or pass format="
            )
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    return format


def detect_format(path: Path, format: str | None, options: Options) -> str:
    """The format to read `path` in: the one given, or the one that its content or name shows."""
    with open_bytes(path) as (stream, _), decoding():
        head = stream.read(1 << 18)
    for signature, what in _REFUSED.items():
        if head.startswith(signature):
            raise Fault(f"this is {what}")
    if format is None:
        format = next((name for mark, name in SIGNATURES.items() if head.startswith(mark)), None)
    if format is None:
        format = _by_suffix(path)
        if format in (None, "word2vec", "word2vec-binary"):
            format = _by_content(path, head, options)
    if format in SEEKING_FORMATS and is_gzipped(path):
        raise Fault(f"a gzipped {format} file cannot be read in parts; run gunzip on it")
    return format_for(path, format)


def _by_suffix(path: Path) -> str | None:
    return _SUFFIXES.get(os.path.splitext(path.name.lower().removesuffix(".gz"))[1])


def _by_content(path: Path, head: bytes, options: Options) -> str:
    if not (wide_encoding(head) or options.encoding):
        header, _, body = head.partition(b"\n")
        if match := HEADER.fullmatch(header.decode(errors="replace")):
            if _is_binary(body, dim=int(match[2])):
                return "word2vec-binary"
        elif head.count(0) > len(head) // 100:
            raise Fault(f"the format is none of {', '.join(FORMATS)}; save it as one of those")

    lines = [text for _, text in sample(read_lines(path, options))]
    if match := HEADER.fullmatch(lines[0]):
        # Two integers are also a GloVe row of dim 1.
        is_row = int(match[2]) != 1 and {len(line.split()) for line in lines[1:]} == {2}
        return "glove" if is_row else "word2vec"
    last_cells = [line.rpartition(" ") for line in lines]
    spaced = sum(is_number(last) and not re.search(".[,;|]$", rest) for rest, _, last in last_cells)
    if 2 * spaced >= len(lines) and options.delimiter is None:
        return "glove"
    return "tsv" if "\t" in lines[-1] else "csv"


def _is_binary(body: bytes, dim: int) -> bool:
    """Whether what follows a word2vec header is packed floats."""
    fields = body.lstrip().partition(b"\n")[0].split()
    if len(fields) > dim and all(is_number(field.decode("latin-1")) for field in fields[-dim:]):
        return False
    vector = body.partition(b" ")[2][: 4 * dim]
    return bool(_CONTROL_BYTE.search(body)) or not vector.partition(b"\n")[0].isascii()
