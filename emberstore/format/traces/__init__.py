"""Users' logs of ids, streamed as batches. See docs/capacity.md."""

from .reader import TraceOptions, TraceReader

__all__ = ["TraceOptions", "TraceReader"]
