"""Memory, disk and write figures from the operating system. One that it lacks is None."""

import contextlib
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

_PROC = Path("/proc/self")
_SAMPLE_SECS = 0.1
_SLEEP_RATIO = 100  # Sampling a store of many files then takes only a hundredth of a core.
_MAX_SAMPLES = 1000
_NAP_SECS = 0.005  # Shorter naps would take the GIL from the timed calls too often.


class Sample(NamedTuple):
    secs: float
    memory_bytes: int | None
    disk_bytes: int


def memory_bytes() -> int | None:
    kib = _proc_field("status", "VmRSS")
    return kib and kib * 1024


def peak_memory_bytes() -> int:
    # On Linux ru_maxrss can be the parent's, from before exec.
    if kib := _proc_field("status", "VmHWM"):
        return kib * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def written_bytes() -> int | None:
    """The bytes that this process has sent to block devices. Writes to a tmpfs do not count."""
    return _proc_field("io", "write_bytes")


def _proc_field(file: str, name: str) -> int | None:
    with contextlib.suppress(OSError):
        for line in (_PROC / file).read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return int(line.split()[1])
    return None


def disk_bytes(folder: Path, *, without: Path | None = None) -> int:
    """The space that a folder's files take. Commits share files by hard links, which count once."""
    blocks: dict[int, int] = {}
    for entry in _files(str(folder), str(without)):
        if entry.inode() not in blocks:
            with contextlib.suppress(FileNotFoundError):  # Compaction may have just removed it.
                blocks[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks
    return 512 * sum(blocks.values())


def _files(folder: str, without: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                yield entry
            elif entry.path != without:
                yield from _files(entry.path, without)


class Sleeper:
    """A thread that naps in a loop. It wakes late while another holds the GIL, or all cores."""

    def __init__(self) -> None:
        self.longest_stall_secs = 0.0
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(
            target=self._run, args=[time.perf_counter()], name="emberstore-sleeper", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, woke: float) -> None:
        stopped = False
        while not stopped:
            stopped = self._stopped.wait(_NAP_SECS)
            slept, woke = woke, time.perf_counter()
            self.longest_stall_secs = max(self.longest_stall_secs, woke - slept - _NAP_SECS)


class Monitor:
    """Samples memory and disk from a thread, since compaction has its peaks between calls."""

    def __init__(self, folder: Path) -> None:
        self.samples: list[Sample] = []
        self._folder = folder
        self._excluded: Path | None = None
        self._start = time.perf_counter()
        self._peak_bytes = 0  # since the last `take_peak_disk_bytes`
        self._spacing_secs = _SAMPLE_SECS / 10
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="emberstore-stress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    @property
    def secs(self) -> float:
        return time.perf_counter() - self._start

    def exclude(self, folder: Path) -> None:
        with self._lock:
            self._excluded = folder

    def sample(self) -> Sample:
        with self._lock:
            size_bytes = disk_bytes(self._folder, without=self._excluded)
            sample = Sample(self.secs, memory_bytes(), size_bytes)
            self._peak_bytes = max(self._peak_bytes, size_bytes)
            self._keep(sample)
        return sample

    def take_peak_disk_bytes(self) -> int:
        """The peak disk use since the last call."""
        self.sample()
        with self._lock:
            peak, self._peak_bytes = self._peak_bytes, 0
        return peak

    def _keep(self, sample: Sample) -> None:
        """Keep each interval's sample with the most on disk, and widen the intervals when full."""
        if len(self.samples) > _MAX_SAMPLES:
            samples, self.samples = self.samples, []
            self._spacing_secs = 2 * sample.secs / _MAX_SAMPLES
            for earlier in samples:
                self._keep(earlier)
        spacing = self._spacing_secs
        if not self.samples or self.samples[-1].secs // spacing < sample.secs // spacing:
            self.samples.append(sample)
        elif sample.disk_bytes > self.samples[-1].disk_bytes:
            self.samples[-1] = sample

    def _run(self) -> None:
        sleep_secs = _SAMPLE_SECS
        while not self._stopped.wait(sleep_secs):
            start = time.thread_time()
            self.sample()
            sleep_secs = max(_SAMPLE_SECS, _SLEEP_RATIO * (time.thread_time() - start))
