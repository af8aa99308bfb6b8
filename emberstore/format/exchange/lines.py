"""Any text file as blocks of numbered lines, in UTF-8 or in the bytes that it had."""

import codecs
import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .convert import trim
from .errors import Fault, decoding
from .source import CHUNK_BYTES, Options, Positions, open_bytes, positions_after

MAX_LINE_BYTES = 1 << 22
_SAMPLE_LINES = 30
_SAMPLE_BYTES = 1 << 18


class Lines(NamedTuple):
    numbers: Positions
    text: pa.Array  # binary; a line may still end in a carriage return
    progress: tuple[int, int]

    def where(self, keep: NDArray[np.bool_]) -> "Lines":
        if keep.all():
            return self
        return Lines(self.numbers[keep], self.text.filter(keep), self.progress)

    def filled(self) -> "Lines":
        return self.where(pc.binary_length(trim(self.text)).to_numpy() > 0)


def join_lines(lines: pa.Array) -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), b"\n")[0].as_buffer()


def read_lines(path: Path, options: Options) -> Generator[Lines, None, None]:
    """Every line after the first `options.skip_lines`, blank ones too."""
    with open_bytes(path) as (stream, progress):
        with decoding(1):
            block = stream.read(CHUNK_BYTES)
        # UTF-8 is not decoded, since the words of word2vec may be any bytes.
        encoding = {"utf-8": options.encoding, "utf-8-sig": None}.get(
            found := json.detect_encoding(block), found
        )
        block = block.removeprefix(codecs.BOM_UTF8)
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        newline = b"\r" if b"\r" in block and b"\n" not in block else b"\n"
        done, unfinished = 0, b""
        while True:
            try:
                text = decoder.decode(block, final=not block).encode() if decoder else block
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    done += error.object.count(b"\n", 0, error.start)
                raise Fault(f"{error}; pass the right encoding=", done + 1) from error
            lines = pc.split_pattern(pa.array([unfinished + text], pa.binary()), newline).flatten()
            if block:
                lines, unfinished = lines[:-1], lines[-1].as_py()
            numbers = positions_after(done, len(lines))
            yield Lines(numbers, lines, progress()).where(numbers > options.skip_lines)
            done += len(lines)
            if not block:
                return
            if len(unfinished) > MAX_LINE_BYTES:
                raise Fault(f"the line is over {MAX_LINE_BYTES} bytes; check format=", done + 1)
            with decoding(done + 1):
                block = stream.read(CHUNK_BYTES)


def sample(blocks: Generator[Lines, None, None]) -> dict[int, str]:
    """The first few lines that are not blank, by their numbers, to tell a file's shape from."""
    found: dict[int, str] = {}
    size = 0
    with closing(blocks):
        for lines in map(Lines.filled, blocks):
            for number, line in zip(lines.numbers, lines.text, strict=True):
                found[int(number)] = text = line.as_py().rstrip(b" \r").decode(errors="replace")
                size += len(text)
                if len(found) == _SAMPLE_LINES or (len(found) > 3 and size > _SAMPLE_BYTES):
                    return found
    if not found:
        raise Fault("the file is empty; copy or save it again")
    return found
