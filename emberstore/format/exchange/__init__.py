"""Users' files of vectors and logs of ids. See docs/vector-files.md and docs/capacity.md.

Each format opens as a `Frame` of raw columns. `VectorReader` and `TraceReader` alone turn those
into checked ids and numbers, so that every format follows the same rules.
"""

from .errors import VectorFileError
from .formats import FORMATS, WRITABLE_FORMATS, format_for
from .traces import TraceReader
from .vectors import VectorReader
from .writer import write_vectors

__all__ = [
    "FORMATS",
    "WRITABLE_FORMATS",
    "TraceReader",
    "VectorFileError",
    "VectorReader",
    "format_for",
    "write_vectors",
]
