"""Vector files that declare too much."""

import gzip
import io
import os
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format

from emberstore.tools import VectorFileError
from torture.damaging.fuzz_vectors import (
    ipc_bytes,
    npy_bytes,
    npz_bytes,
    parquet_bytes,
    read_all,
    safetensors_bytes,
)
from torture.damaging.oversized_stores import ANY_HUGE, HUGE_INT32, Case, Read, with_unpacked_size

_MIB = 1 << 20
_VALUES = pa.array(np.linspace(0, 1, 768, dtype=np.float32))
_ROWS = pa.table({"id": range(256), "vector": pa.FixedSizeListArray.from_arrays(_VALUES, 3)})


def _case(
    name: str, suffix: str, make: Callable[[int], bytes], cause: str, sizes: Any = ANY_HUGE
) -> Case:
    def forge(folder: Path, size: int) -> Read:
        (folder / f"file{suffix}").write_bytes(make(size))
        return partial(read_all, folder / f"file{suffix}")

    return Case(name, forge, VectorFileError, cause, sizes)


def _endless_line(suffix: str, start: bytes, folder: Path, size: int) -> Read:
    (path := folder / f"file{suffix}").write_bytes(start)
    os.truncate(path, size)
    return partial(read_all, path)


def _gzipped(start: bytes, filler: bytes, size: int) -> bytes:
    """A gzip file may have many members, so a large one need not be compressed whole."""
    return gzip.compress(start) + gzip.compress(filler * (_MIB // len(filler))) * (size // _MIB)


def _npy(shape: tuple[int, ...], dtype: str = "<f4", *, by_column: bool = False) -> bytes:
    header = {"descr": dtype, "fortran_order": by_column, "shape": shape}
    npy_format.write_array_header_2_0(sink := io.BytesIO(), header)
    return sink.getvalue() + bytes(64)


def _npz(method: int = zipfile.ZIP_STORED, **members: bytes) -> bytes:
    return npz_bytes({"vector": npy_bytes(np.ones((2, 3)))} | members, method)


def _safetensors(size: int) -> bytes:
    return struct.pack("<Q", size) + b'{"vector":{"dtype":"F32","shape":[2,3]}}' + bytes(24)


def _long_tensor(rows: int) -> bytes:
    tensor = {"dtype": "F32", "shape": [rows, 3], "data_offsets": [0, 12 * rows]}
    return safetensors_bytes({"vector": tensor}, bytes(24))


def _sparse_vector(size: int) -> bytes:
    vector = {"type": 0, "size": size, "indices": [0], "values": [0.5]}
    return parquet_bytes(pa.table({"id": [1], "features": [vector]}))


def _wide_ipc(width: int) -> bytes:
    return ipc_bytes(
        _ROWS.schema.set(1, pa.field("v", pa.list_(pa.float32(), width))).empty_table()
    )


def _compressed_ipc(new: Any, size: int) -> bytes:
    return with_unpacked_size(ipc_bytes(_ROWS, new, compression="zstd"), size)


def _long_body(new: Any, size: int) -> bytes:
    """The length of the batch's body, wherever it is given."""
    data = ipc_bytes(_ROWS, new)
    words = (data[at : at + 8] for at in range(0, len(data), 8))
    true, forged = struct.pack("<q", _ROWS.nbytes), struct.pack("<q", size // 8 * 8)
    return b"".join(forged if word == true else word for word in words)


def _varint(number: int, length: int) -> bytes:
    """Thrift's form of a number that is not negative, padded to a length."""
    groups = [2 * number >> 7 * i & 0x7F for i in range(length)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _parquet_page(field: str, size: int, **options: Any) -> bytes:
    """Widen one number in the header of the first page, at the cost of the end of its body."""
    data = parquet_bytes(_ROWS, compression="zstd", write_statistics=False, **options)
    # After the magic: the page's type, its two sizes, then its own header with its count.
    places = {"unpacked": 7, "stored": 10, "values": 14}
    stored, at = (data[10] & 0x7F | data[11] << 7) // 2, places[field]
    data = data[:10] + _varint(stored - 3, 2) + data[12:]
    return data[:at] + _varint(size, 5) + data[at + 2 : 100] + data[103:]


def _parquet_footer(size: int) -> bytes:
    return parquet_bytes(_ROWS)[:-8] + struct.pack("<I", size) + b"PAR1"


_DIM, _LINE, _SHORT = "not 1 to 8192", "the line is over", "cut short or damaged"
_ROW = b"cat 1 2\n"
_PLAIN_PAGE = partial(_parquet_page, use_dictionary=False)

CASES = [
    _case("word2vec: dim", ".vec", lambda n: b"1 %d\ncat 1 2\n" % n, _DIM),
    _case("word2vec: rows", ".vec", lambda n: b"%d 2\ncat 1 2\n" % n, "header declares"),
    _case("word2vec binary: dim", ".bin", lambda n: b"1 %d\ncat " % n + bytes(8), _DIM),
    _case("word2vec binary: rows", ".bin", lambda n: b"%d 2\ncat " % n + bytes(8), "declares"),
    _case("glove: dim", ".txt", lambda n: b"cat" + b" 1" * n, _DIM, (8193, _MIB)),
    _case("csv: columns", ".csv", lambda n: b"1," * n, "columns", (80_000, 200_000)),
    Case("csv: line", partial(_endless_line, ".csv", b"1,2,3\n"), VectorFileError, _LINE),
    Case(
        "word2vec binary: word", partial(_endless_line, ".bin", b"1 2\n"), VectorFileError, "no end"
    ),
    _case("gzip: line", ".txt.gz", partial(_gzipped, _ROW, b"x"), _LINE, HUGE_INT32),
    _case(
        "gzip: quote",
        ".csv.gz",
        partial(_gzipped, b'1,2\n"', b"x" * 99 + b"\n"),
        "never closed",
        HUGE_INT32,
    ),
    _case(
        "gzip: npy",
        ".npy.gz",
        partial(_gzipped, _npy((2, 3), by_column=True), b"\0"),
        "goes on",
        HUGE_INT32,
    ),
    _case("npy: dim", ".npy", lambda n: _npy((2, n)), _DIM),
    _case("npy: rows", ".npy", lambda n: _npy((n, 3)), "ends before"),
    _case("npy: rows by column", ".npy", lambda n: _npy((n, 3), by_column=True), "ends before"),
    _case(
        "npy: header", ".npy", lambda n: b"\x93NUMPY\2\0" + struct.pack("<I", n), _SHORT, HUGE_INT32
    ),
    _case("npz: rows", ".npz", lambda n: _npz(vector=_npy((n, 3))), "ends before"),
    _case("npz: word", ".npz", lambda n: _npz(word=_npy((2,), f"S{n}")), "items of", HUGE_INT32),
    _case(
        "npz: state", ".npz", lambda n: _npz(id=_npy((2,), "<i8"), m=_npy((2, n))), "state columns"
    ),
    _case("npz: settings", ".npz", lambda n: _npz(emberstore=_npy((n,), "u1")), "not a short"),
    _case("npz: bzip2", ".npz", lambda _: _npz(zipfile.ZIP_BZIP2), "NumPy does not use"),
    _case("safetensors: header", ".safetensors", _safetensors, "declares a header of"),
    _case("safetensors: rows", ".safetensors", _long_tensor, _SHORT),
    _case("spark: sparse size", ".parquet", _sparse_vector, _DIM, HUGE_INT32),
    Case("jsonl: line", partial(_endless_line, ".jsonl", b'{"v":[1]}\n'), VectorFileError, _LINE),
    _case("arrow: dim", ".arrow", _wide_ipc, _DIM, HUGE_INT32),
    _case("arrow: body", ".arrow", partial(_long_body, pa.ipc.new_file), "a message declares"),
    _case("arrow: compressed", ".arrow", partial(_compressed_ipc, pa.ipc.new_file), "unpacks to"),
    _case(
        "arrow stream: body", ".arrow", partial(_long_body, pa.ipc.new_stream), "a message declares"
    ),
    _case(
        "arrow stream: compressed",
        ".arrow",
        partial(_compressed_ipc, pa.ipc.new_stream),
        "unpacks to",
    ),
    _case("parquet: footer", ".parquet", _parquet_footer, "Parquet footer", HUGE_INT32),
    _case("parquet: page", ".parquet", partial(_PLAIN_PAGE, "stored"), "past the end", HUGE_INT32),
    _case(
        "parquet: page unpacked",
        ".parquet",
        partial(_PLAIN_PAGE, "unpacked"),
        "unpacks to",
        HUGE_INT32,
    ),
    _case(
        "parquet: values", ".parquet", partial(_PLAIN_PAGE, "values"), "values a row", HUGE_INT32
    ),
    _case(
        "parquet: dictionary",
        ".parquet",
        partial(_parquet_page, "values"),
        "unpacks to",
        HUGE_INT32,
    ),
]
