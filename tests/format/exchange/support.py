import numpy as np
import pyarrow as pa
import pytest

from emberstore.format.exchange import VectorFileError, VectorReader


def read(path, **options):
    reader = VectorReader(path, **options)
    return pa.Table.from_batches(reader.batches(), reader.schema)


def rows(path, **options):
    """The file as (key, vector) pairs."""
    table = read(path, **options)
    keys = table["id" if "id" in table.column_names else "word"]
    return list(zip(keys.to_pylist(), table["vector"].to_pylist(), strict=True))


def refusal(path, **options):
    """The message that reading the file raises, after the file's name."""
    with pytest.raises(VectorFileError) as caught:
        read(path, **options)
    assert str(caught.value).startswith(str(path))
    return str(caught.value).removeprefix(str(path))


def lists(matrix):
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def matrix(column):
    return np.asarray(column.combine_chunks().flatten()).reshape(-1, column.type.list_size)
