"""Users' vector files, streamed as Arrow record batches. See docs/vector-files.md.

Each format opens as a `Source` of raw columns, and `VectorReader` alone turns those into checked
ids and numbers, so that every format follows the same rules.
"""

from .errors import VectorFileError
from .formats import FORMATS, WRITABLE_FORMATS, format_for
from .reader import VectorReader, read_vectors
from .writer import write_vectors

__all__ = [
    "FORMATS",
    "WRITABLE_FORMATS",
    "VectorFileError",
    "VectorReader",
    "format_for",
    "read_vectors",
    "write_vectors",
]
