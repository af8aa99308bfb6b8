"""Random tables, saved by the real libraries in their usual options, are never misread."""

import csv
import random
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from emberstore.format.exchange import VectorFileError

from .support import lists, matrix, read

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

TABLES = 150
WORDS = ["cat", "new york", "it's", "a,b", 'say "hi"', "été", "x;y", "u:1", "猫", "-", "1st", "[a]"]


class Table(NamedTuple):
    keys: list
    vectors: np.ndarray
    key: str
    vector: str | None  # None for a column to each value
    columns: dict


def draw(rng):
    count, dim = rng.choice([2, 3, 5, 40]), rng.choice([2, 3, 4, 9, 40])
    keys = rng.choice(
        [
            list(range(count)),
            list(range(1, count + 1)),
            rng.sample(range(1000), count),
            [rng.getrandbits(63) for _ in range(count)],
            [f"Heat {n} (19{n % 90 + 10})" for n in rng.sample(range(1000), count)],
            [f"user:{n}" for n in rng.sample(range(1000), count)],
            [f"w{n}" for n in range(count)],
            [f"item {n}" for n in rng.sample(range(1000), count)],
            [WORDS[n % 12] + "s" * (n // 12) for n in rng.sample(range(48), count)],
        ]
    )
    # Even NumPy's str() and pandas' JSON, which round, keep every digit of these.
    vectors = np.float32([[rng.randint(-200, 200) / 16 for _ in range(dim)] for _ in keys])
    vectors = vectors.astype(rng.choice(["float32", "float64"]))
    key = rng.choice(["id", "ID", "key", "item_id", "userId", "name", "sku"])
    vector = rng.choice([None, None, "vector", "embedding", "emb", "features"])
    stem = rng.choice(["", "e", "dim_", "embedding_"])
    columns = {f"{stem}{n}": vectors[:, n] for n in range(dim)}
    columns = {key: keys, **({vector: vectors} if vector else columns)}
    others = {
        "title": [rng.choice(WORDS) for _ in keys],
        "label": [rng.randrange(3) for _ in keys],
        "price": [rng.randrange(999) / 4 for _ in keys],
    }
    columns |= dict(rng.sample(sorted(others.items()), rng.choice([0, 0, 1, 2])))
    if rng.random() < 0.2:
        columns[key] = columns.pop(key)
    return Table(keys, vectors, key, vector, columns)


def is_bare(table):
    """With no header, only a key and then its values can be told apart."""
    return next(iter(table.columns)) == table.key and not {"title", "label", "price"} & {
        *table.columns
    }


def with_pandas(table, path, rng):
    columns, format = (
        dict(table.columns),
        rng.choice(["csv", "csv", "csv", "parquet", "feather", "json"]),
    )
    if table.vector:
        cell = rng.choice([np.ndarray.tolist, np.array, list, lambda v: " ".join(map(str, v))])
        columns[table.vector] = list(map(cell, table.vectors))
    frame, index = pd.DataFrame(columns), rng.choice(["none", "count", "reset", "named", "unnamed"])
    if index == "unnamed" and not is_bare(table):
        index = "named"
    if index in ("named", "unnamed"):
        frame = frame.set_index(table.key).rename_axis(table.key if index == "named" else None)
    elif index == "reset":
        frame = frame.reset_index()
    if format == "json":
        frame = frame.reset_index() if index in ("named", "unnamed") else frame
        frame.to_json(path, orient="records", lines=True)
    elif format == "csv":
        options = rng.choice([{}, {}, {"sep": "\t"}, {"sep": " "}, {"sep": ";", "decimal": ","}])
        options["quoting"] = rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
        options["encoding"] = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        # Twice the same count, with no names, is also a key and a first value.
        is_plain = is_bare(table) and index != "reset" and table.keys[:2] != [0, 1]
        header = not is_plain or rng.random() < 0.7
        frame.to_csv(path, index=index != "none", header=header, **options)
        if header and rng.random() < 0.3:
            again = pd.read_csv(
                path, sep=options.get("sep", ","), encoding=options["encoding"], dtype=str
            )
            again.to_csv(path, **options)
    else:
        getattr(frame, f"to_{format}")(path)


def with_polars(table, path, rng):
    frame = pl.DataFrame(table.columns)
    if isinstance(table.keys[0], str) and rng.random() < 0.5:
        frame = frame.cast({table.key: pl.Categorical})
    if table.vector and rng.random() < 0.5:
        frame = frame.with_columns(pl.col(table.vector).arr.to_list())
    frame = frame.with_row_index() if rng.random() < 0.3 else frame
    formats = ["parquet", "ipc", "ipc_stream", "ndjson", *["csv"] * 2 * (not table.vector)]
    getattr(frame, f"write_{rng.choice(formats)}")(path)


def with_pyarrow(table, path, rng):
    columns = dict(table.columns)
    types = [pa.int64(), pa.uint64(), pa.decimal128(20)]
    types = (
        [pa.string(), pa.large_string(), pa.binary()] if isinstance(table.keys[0], str) else types
    )
    columns[table.key] = pa.array(table.keys).cast(rng.choice(types))
    if rng.random() < 0.3:
        columns[table.key] = columns[table.key].dictionary_encode()
    if table.vector:
        cells = [lists, np.ndarray.tolist, pa.FixedShapeTensorArray.from_numpy_ndarray]
        columns[table.vector] = rng.choice(cells)(table.vectors)
    saved, format = (
        pa.table(columns),
        rng.choice(["parquet", "ipc", "csv"][: 3 - bool(table.vector)]),
    )
    if format == "csv":
        pyarrow.csv.write_csv(saved, path)
    elif format == "parquet":
        pq.write_table(saved, path, row_group_size=rng.choice([2, 1000]))
    else:
        options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, "lz4", "zstd"]))
        with pa.ipc.new_file(path, saved.schema, options=options) as writer:
            writer.write_table(saved)


def with_numpy(table, path, rng):
    """Its text has no quotes, so it holds only keys that need none."""
    is_plain = all(re.fullmatch(r"\w+", str(key)) for key in table.keys)
    with path.open("wb") as file:
        if not is_plain or rng.random() < 0.4:
            vectors = np.asarray(table.vectors, order=rng.choice("CF"))
            arrays = {table.key: table.keys, table.vector or "arr_1": vectors}
            rng.choice([np.savez, np.savez_compressed])(file, **arrays)
        elif rng.random() < 0.5:
            mark, cell = (
                rng.choice(["\t", " ", ": ", ","]),
                rng.choice([str, repr, np.ndarray.tolist]),
            )
            for key, vector in zip(table.keys, table.vectors, strict=True):
                file.write(f"{key}{mark}{cell(vector)}\n".encode())
        else:
            mark, dim = rng.choice(" ,\t"), table.vectors.shape[1]
            header = rng.choice(["", mark.join([table.key, *(f"e{n}" for n in range(dim))])])
            formats = ["%s", *[rng.choice(["%.18e", "%f", "%g"])] * dim]
            cells = np.column_stack([np.array(table.keys, object), table.vectors])
            np.savetxt(
                file,
                cells,
                formats,
                mark,
                header=header,
                comments=rng.choice(["# ", ""]),
                encoding="utf-8",
            )


def attempt(path, **options):
    try:
        return read(path, **options)
    except VectorFileError as error:
        return str(error)


def outcome(writer, seed, folder):
    table = draw(rng := random.Random(seed))
    writer(table, path := folder / str(seed), rng)
    found = attempt(path)
    if isinstance(found, str) and re.search(f"the key could be any of .*'{table.key}'", found):
        found = attempt(path, key_column=table.key)
    if isinstance(found, str):
        assert re.fullmatch(rf"{re.escape(str(path))}(, (line|row) \d+)?: .+; .+", found)
        return "refused"
    keys = found["word" if "word" in found.column_names else "id"].to_pylist()
    assert keys == [key.encode() if isinstance(key, str) else key for key in table.keys], path
    assert np.array_equal(matrix(found["vector"]), table.vectors), path
    return "exact"


@pytest.mark.parametrize("writer", [with_pandas, with_polars, with_pyarrow, with_numpy])
def test_a_table_is_read_exactly_or_refused_with_a_cause(tmp_path, writer):
    outcomes = Counter(outcome(writer, seed, tmp_path) for seed in range(TABLES))
    assert outcomes["exact"] > 0.8 * TABLES
