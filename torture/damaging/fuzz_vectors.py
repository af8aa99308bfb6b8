"""Fuzz targets for users' vector files."""

import gzip
import io
import json
import uuid
import zipfile
import zlib
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from emberstore.format.exchange import VectorFileError, VectorReader
from emberstore.format.layout import values_of
from torture.damaging.fuzz_stores import Target
from torture.trials import require

_MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3) / 8
_WORDS = ["cat", "dog", "7", "été"]
_TEXT_ROWS = b"cat 0.5 -1 2e3\ndog 1 2 3\n007 1.5 0 0\n"
_DENSE = {"type": 1, "size": None, "indices": None, "values": [0.5, 1, 2]}
_SPARSE = {"type": 0, "size": 3, "indices": [2], "values": [0.5]}
_TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(_MATRIX)
_INDEX = json.dumps({"index_columns": [{"name": "item", "start": 1, "stop": 5, "step": 1}]})
# The input's checksum picks one, so that inputs are plain files.
_OPTIONS: list[dict[str, Any]] = [
    *({}, {}, {}, {"keys": "word"}, {"keys": "integer"}, {"keys": "row"}, {"dtype": "float64"}),
    *({"header": False}, {"quoted": False}, {"spaced_words": True}, {"encoding": "cp1252"}),
]


def read_all(path: Path, **options: Any) -> None:
    reader = VectorReader(path, **options)
    for batch in reader.batches():
        batch.validate(full=True)
        vectors = values_of(batch["vector"])
        require(vectors.shape == (len(batch), reader.dim), "a batch has the wrong shape")
        require(np.isfinite(vectors).all(), "a vector is not finite")


def ipc_bytes(table: pa.Table, new: Any = pa.ipc.new_file, **options: Any) -> bytes:
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def parquet_bytes(table: pa.Table, **options: Any) -> bytes:
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def npy_bytes(array: Any) -> bytes:
    np.save(sink := io.BytesIO(), array)
    return sink.getvalue()


def npz_bytes(members: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data, method)
    return sink.getvalue()


def _tables() -> list[pa.Table]:
    fixed = pa.FixedSizeListArray.from_arrays(_MATRIX.ravel(), 3)
    return [
        pa.table({"id": range(4), "vector": fixed, "count": range(4), "m": fixed}),
        pa.table({"word": pa.array(_WORDS).dictionary_encode(), "embedding": _MATRIX.tolist()}),
        pa.table({"name": _WORDS, "x0": _MATRIX[:, 0], "x1": _MATRIX[:, 1].astype(np.float64)}),
        pa.table({"id": list(map(Decimal, range(4))), "features": [_DENSE, _SPARSE] * 2}),
        pa.table({"id": pa.array([uuid.UUID(int=7).bytes] * 4, pa.uuid()), "v": _TENSORS}),
        pa.table({"embedding": list(map(str, _MATRIX.tolist()))}, metadata={"pandas": _INDEX}),
    ]


def _arrow_seeds() -> list[bytes]:
    ways = [{}, {"new": pa.ipc.new_stream}, {"compression": "zstd"}]
    return [ipc_bytes(table, **way) for table in _tables() for way in ways]


def _parquet_seeds() -> list[bytes]:
    # A table's metadata is kept only with its schema.
    bare = [
        parquet_bytes(table, compression="none", store_schema=bool(table.schema.metadata))
        for table in _tables()
    ]
    return [*bare, *(parquet_bytes(table, data_page_version="2.0") for table in _tables())]


def _npy_seeds() -> list[bytes]:
    return [npy_bytes(a) for a in (_MATRIX, np.asfortranarray(_MATRIX), _MATRIX.astype(">i2"))]


def _npz_seeds() -> list[bytes]:
    arrays = {"word": np.array(_WORDS), "vector": _MATRIX, "emberstore": np.zeros(2, np.uint8)}
    members = {name: npy_bytes(array) for name, array in arrays.items()}
    return [npz_bytes(members, method) for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)]


def _key_seeds() -> list[bytes]:
    return [npy_bytes(np.array(keys)) for keys in (_WORDS, [b"a", b"", b"c", b"d"], range(4))]


def _beside_vectors(keys: bytes) -> bytes:
    """Zipped after it is mutated, so that the archive's checksums are right."""
    return npz_bytes({"id": keys, "vector": npy_bytes(_MATRIX)})


def _csv_seeds(mark: bytes = b",") -> list[bytes]:
    files = [
        b'id,word,vector_0,vector_1,count\n1,"a\nb",0.5,1,3\n2,"\'=x",2,3,4\n',
        b'Title\n\nkey, embedding\r\n5, "[0.5, 2]"\r\n6, "[1, 2]"\r\n',
        b"\xef\xbb\xbfsep=;\n;0;1\n1;0.5;2\n2;1;3\n",
        b"1,0.5,2,\n2,3,4,\n",
        b',Unnamed: 0,v\n0,7,"0.5 2"\n1,9,"[np.float32(1), np.float32(2)]"\n',
    ]
    files = [file.replace(b",", mark) for file in files] + [b"id;x;y\n1;0,5;2\n"]
    return [*files, files[0].decode().encode("utf-16")]


def _binary_seeds() -> list[bytes]:
    rows = [f"{word} ".encode() + row.tobytes() for word, row in zip(_WORDS, _MATRIX, strict=True)]
    return [b"4 3\n" + end.join(rows) for end in (b"", b"\n")]


def _printed_seeds() -> list[bytes]:
    return [b"7:0.5 2\n9:1.5 3\n", b"a b [0.5, 2]\nc [1, 3]\n", b"id,v\n7,(0.5, 2)\n9,(1, 3)\n"]


def _jsonl_seeds() -> list[bytes]:
    rows = [{"id": n, "word": w, "v": _MATRIX[n].tolist(), "x": {}} for n, w in enumerate(_WORDS)]
    return [b'{"n":"a","e0":0.5,"e1":1}\n', "\n".join(map(json.dumps, rows)).encode()]


def safetensors_bytes(header: dict[str, Any], body: bytes) -> bytes:
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def _safetensors_seeds() -> list[bytes]:
    words = {"dtype": "U8", "shape": [4, 2], "data_offsets": [48, 56]}
    return [
        safetensors_bytes(
            {"v": {"dtype": dtype, "shape": [4, dim], "data_offsets": [0, 48]}, "word": words},
            _MATRIX.tobytes() + b"a\0bcdef\0",
        )
        for dtype, dim in (("F32", 3), ("BF16", 6))
    ]


def _keys_file_target(folder: Path) -> Target:
    seeds = [b"cat\ndog\n7\n,\n", b"word\tn\na\t1\nb\t2\nc\t3\nd\t4\n", *_key_seeds()[::2]]
    np.save(folder / "matrix.npy", _MATRIX)

    def feed(data: bytes) -> None:
        (folder / "keys").write_bytes(data)
        read_all(folder / "matrix.npy", keys_file=folder / "keys")

    return Target(seeds, feed, (VectorFileError,))


def _target(
    name: str, seeds: Callable[[], list[bytes]], wrap: Callable[[bytes], bytes], folder: Path
) -> Target:
    valid = seeds()

    def feed(data: bytes) -> None:
        options = {} if data in valid else _OPTIONS[zlib.crc32(data) % len(_OPTIONS)]
        (folder / name).write_bytes(wrap(data))
        read_all(folder / name, **options)

    return Target(valid, feed, (VectorFileError,))


def _gzip_seeds() -> list[bytes]:
    return [gzip.compress(data, mtime=0) for data in (_TEXT_ROWS, *_npy_seeds(), *_binary_seeds())]


TARGETS = {
    "parquet": partial(_target, "file.parquet", _parquet_seeds, bytes),
    "arrow": partial(_target, "file.arrow", _arrow_seeds, bytes),
    "npy": partial(_target, "file.npy", _npy_seeds, bytes),
    "npz": partial(_target, "file.npz", _npz_seeds, bytes),
    "npz keys": partial(_target, "file.npz", _key_seeds, _beside_vectors),
    "csv": partial(_target, "file.csv", _csv_seeds, bytes),
    "tsv": partial(_target, "file.tsv", partial(_csv_seeds, b"\t"), bytes),
    "word2vec": partial(_target, "file.vec", lambda: [b"3 3\n" + _TEXT_ROWS], bytes),
    "word2vec-binary": partial(_target, "file.bin", _binary_seeds, bytes),
    "glove": partial(_target, "file.txt", lambda: [_TEXT_ROWS], bytes),
    "printed": partial(_target, "file.txt", _printed_seeds, bytes),
    "jsonl": partial(_target, "file.jsonl", _jsonl_seeds, bytes),
    "safetensors": partial(_target, "file.safetensors", _safetensors_seeds, bytes),
    "keys file": _keys_file_target,
    "gzip": partial(_target, "file.gz", _gzip_seeds, bytes),
}
