"""A disk that fills up in each stage: out of bytes, out of inodes, or by a limit on file size."""

import contextlib
import os
import random
import resource
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import emberstore as es
from torture import trials
from torture.crashing import mounts, victims
from torture.crashing.job import STAGES, Job
from torture.crashing.ledger import Auditor, Ledger
from torture.crashing.reference import Reference
from torture.trials import require

_DISK_BYTES, _DISK_INODES = 48 << 20, 1500
_AIMS = (*STAGES[1:], "merge")  # That is in training which has room for its own files.
# About the most that each stage writes, so that most trials run out, and at any point.
_NEEDED_BYTES = {"create": 1 << 16, "open": 1 << 17, "rollback": 1 << 17, "release": 1 << 12}
_NEEDED_BYTES |= {"migrate": 1 << 17, "compact": 1 << 21, "evict_background": 1 << 20}
Squeeze = Callable[[Path, int], contextlib.AbstractContextManager[None]]


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Fill the disk under a writer: it must say so, keep its last commit, and open again."""
    return victims.in_new_process("torture.full_disk:fill_repeatedly", folder, count, seed)


def fill_repeatedly(folder: Path, count: int, seed: int) -> Counter[str]:
    rng, outcomes, disk = random.Random(seed), Counter(), folder / "disk"
    reference, site, aims = Reference.make(), disk / "site", []
    with contextlib.ExitStack() as stack:
        if reason := mounts.why_no_tmpfs(folder):
            squeezes = [_file_size_limit]
            outcomes[f"(note) only the limit on file size was tried: {reason}"] += 1
        else:
            squeezes = [_few_bytes, _few_bytes, _few_inodes, _file_size_limit]
            stack.enter_context(mounts.mounted_tmpfs(disk, _DISK_BYTES, _DISK_INODES))
        for trial in range(count):
            if not aims:
                shutil.rmtree(site, ignore_errors=True)
                site.mkdir(parents=True)
                auditor, aims = Auditor(site, reference), [*rng.sample(_AIMS, len(_AIMS)), "create"]
            aim, squeeze, seed = aims.pop(), rng.choice(squeezes), rng.getrandbits(32)
            with victims.noting(f"trial {trial}, {squeeze.__name__} in {aim}"):
                ledger, outcome = victims.in_child(_run_out_of_room, auditor, seed, aim, squeeze)
                auditor.settle(ledger, ledger)
            outcomes[outcome] += 1
    with_room = sum(times for outcome, times in outcomes.items() if outcome.endswith("had room"))
    require(with_room < count, "the disk was never full")
    return outcomes


class _SqueezedJob(Job):
    """It has little room from the start of one stage."""

    aim: str | None = None
    squeeze: Callable[[], object]

    @contextlib.contextmanager
    def stage(self, name: str, **changes: Any) -> Iterator[None]:
        if name == self.aim or {name, self.aim} == {"open", "create"}:
            self.aim = None
            self.squeeze()
        try:
            with super().stage(name, **changes):
                yield
        except es.StorageError:
            # A snapshot may be in place when the store fails to take note of it.
            if len(list(self.site.glob("snapshots/[!.]*"))) > len(self.ledger["snapshots"]):
                self.ledger = self.ledger | changes
            raise


def _run_out_of_room(auditor: Auditor, seed: int, aim: str, squeeze: Squeeze) -> tuple[Ledger, str]:
    job, site = _SqueezedJob(auditor, seed, say=lambda said: None), auditor.site
    rng, stage = job.rng, "train" if aim == "merge" else aim
    if aim == "merge":
        job.train(6)
    needed = _NEEDED_BYTES.get(aim, 1 << 19)
    room = rng.randrange(300_000, 1_500_000) if aim == "merge" else int(needed * rng.random() ** 2)
    with contextlib.ExitStack() as tight:
        job.aim, job.squeeze = stage, lambda: tight.enter_context(squeeze(site, room))
        error = _refusal(lambda: job.train(15) if aim == "merge" else job.run(stage))
        if "snapshot" in stage and error:
            require(not any(site.glob("snapshots/.*")), "a failed snapshot left its draft")
        if job.trainer and rng.random() < 0.5:  # as a `finally` would, with the disk still full
            _refusal(lambda: job.close(train=False))
    cause = "had room" if error is None else "merging failed" if "merge" in error else "refused"

    # There is room again. A store that is still open goes on, or refuses until it is rolled back.
    if job.trainer and _refusal(job.commit):
        if job.ledger["explicit"]:
            job.rollback(train=False)
        else:
            job.trainer.store.close(commit=False)
            job.trainer = None
    if rng.random() < 0.5:
        job.close()
    return job.ledger, f"{aim}: {cause}"


def _refusal(call: Callable[[], object]) -> str | None:
    try:
        call()
    except es.StorageError as error:
        require(not isinstance(error, es.NotAStoreError), f"a full disk was taken for {error!r}")
        return str(error)
    return None


@contextlib.contextmanager
def _few_bytes(site: Path, room: int) -> Iterator[None]:
    ballast = site.parent / "ballast"
    with ballast.open("wb") as file, contextlib.suppress(OSError):  # A merge may be writing.
        while (excess := shutil.disk_usage(site).free - room) > 0:
            os.posix_fallocate(file.fileno(), ballast.stat().st_size, min(excess, 1 << 20))
    try:
        yield
    finally:
        ballast.unlink()


@contextlib.contextmanager
def _few_inodes(site: Path, room: int) -> Iterator[None]:
    (ballast := site.parent / "ballast").mkdir()
    with contextlib.suppress(OSError):
        for number in range(os.statvfs(site).f_ffree - room % 12):
            (ballast / str(number)).touch()
    try:
        yield
    finally:
        shutil.rmtree(ballast)


@contextlib.contextmanager
def _file_size_limit(site: Path, room: int) -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room // 2, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


if __name__ == "__main__":
    trials.main(run, count=300, unit="full disks")
