"""The standard workload, and what every benchmark says about the machine."""

import contextlib
import os
import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    positions: np.ndarray | None  # row numbers, for peers that cannot take 64-bit ids
    ids: np.ndarray


@dataclass
class Workload:
    """Random 64-bit ids, drawn by a Zipf law truncated to the rows, with ranks permuted."""

    rows: int = 4_000_000
    dim: int = 64
    batch: int = 53_248
    exponent: float = 1.05
    lr: float = 0.05
    seed: int = 0
    bag: int = 1  # ids that are summed into one vector
    tables: int = 1  # that each have `rows` rows, and an equal share of the batch
    dtype: str = "float32"
    state_dtype: str = "float32"

    @cached_property
    def ids(self) -> np.ndarray:
        ids = np.random.default_rng(self.seed).integers(-(2**63), 2**63, self.rows)
        assert len(np.unique(ids)) == self.rows
        return ids

    @cached_property
    def grads(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed + 1)
        return rng.standard_normal((self.batch // self.bag, self.dim), np.float32)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(0, self.batch + 1, self.bag)

    def steps(self, count: int) -> list[Step]:
        return [Step(rows, self.ids[rows]) for rows in self._positions(count)]

    def batches(self, count: int) -> list[Step]:
        """As `steps`, in half the memory, for contenders that take ids."""
        return [Step(None, self.ids[rows]) for rows in self._positions(count)]

    def first_vectors(self, positions: np.ndarray) -> np.ndarray:
        """The same start for every contender, so that their results can be compared."""
        return ((positions[:, None] + np.arange(self.dim)) % 101 / 1000).astype(np.float32)

    def parts(self, size: int = 50_000) -> list[np.ndarray]:
        return [np.arange(at, min(at + size, self.rows)) for at in range(0, self.rows, size)]

    @property
    def record_bytes(self) -> int:
        """Of a row with its header and Adagrad's state."""
        return 32 + 8 * self.dim

    def _positions(self, count: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(self.seed + 2)
        cumulative = np.cumsum(np.arange(1.0, self.rows + 1) ** -self.exponent)
        by_rank = rng.permutation(self.rows)
        draws = (rng.random(self.batch) * cumulative[-1] for _ in range(count))
        return (by_rank[cumulative.searchsorted(draw)] for draw in draws)


def machine() -> str:
    cpu = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), cpu)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}"


def warm_page_cache(folder: Path) -> None:
    """Read every file, since a system may drop pages that lay unused while a peer ran."""
    buffer = bytearray(1 << 20)
    for path in _data_files(folder):
        with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            # The end of LMDB's file is a hole, which is many times as large as its data.
            while file.readinto(buffer) and file.tell() < 512 * os.fstat(file.fileno()).st_blocks:
                pass


def empty_page_cache(folder: Path) -> None:
    """As if the table were far larger than the machine's memory."""
    for path in _data_files(folder):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _data_files(folder: Path) -> list[Path]:
    # Unlike `rglob`, `os.walk` passes over a folder that the store removes meanwhile.
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.suffix in (".sst", ".arrow", ".mdb", ".rows")]


def wait_until_idle() -> None:
    """Let background compaction finish, so that one contender is not charged for another's."""
    while True:
        before = time.process_time()
        time.sleep(0.25)
        if time.process_time() - before < 0.02:
            return
