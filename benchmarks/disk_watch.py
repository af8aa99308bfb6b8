"""The peak disk use of a folder. Another process samples it, so that the GIL delays nothing."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Self

_SAMPLE_SECS = 0.01


def allocated_bytes(folder: Path | str) -> int:
    """A file with several links counts once."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A merge may have just removed it.
                status = os.lstat(f"{parent}/{name}")
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


class Watch:
    def __init__(self, folder: Path) -> None:
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self._process = subprocess.Popen([sys.executable, __file__, folder], text=True, **pipes)
        self.take_peak()

    def take_peak(self) -> int:
        """The most bytes since the last call."""
        print(file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error) -> None:
        self._process.communicate()


def _serve(folder: str) -> None:
    peak = 0
    while True:
        asked = select.select([0], [], [], _SAMPLE_SECS)[0]
        peak = max(peak, allocated_bytes(folder))
        if asked and not os.read(0, 1):
            return
        if asked:
            print(peak, flush=True)
            peak = 0


if __name__ == "__main__":
    _serve(sys.argv[1])
