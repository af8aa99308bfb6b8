"""Power cuts: the victim dies, and its filesystem goes on from a copy of the device, unsynced.

ext4 writes all pending names and sizes at any sync, so a cut cannot show a folder's missing sync
that another sync follows. tests/tiers/test_syncs.py checks each of those.
"""

import os
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from emberstore.tiers.disk import live_files
from torture import trials
from torture.crashing import mounts, victims
from torture.crashing.ledger import Auditor
from torture.crashing.reference import Reference
from torture.crashing.sniper import Death, Sniper
from torture.trials import Broken

# Of the stages that follow a store's creation. Those that publish something come more often.
_AIMS = (
    *("open", "train", "rollback", "restore", "restore", "release", "import_by_path", "export"),
    *("commit", "commit_kept", "close", "snapshot", "snapshot_delta") * 2,
    *("snapshot_background", "commit_beside_snapshot", "evict_background", "compact", "migrate")
    * 2,
)


def _is_new_manifest(path: Path) -> bool:
    """The release's own, which is copied in first, must reach the disk."""
    return path.name.startswith("MANIFEST") and path.parts[-3] > "000000000005"


# A sync to leave out: what it is of, the stage that needs it, and the paths that go without.
_NEEDED_SYNCS = (
    ("a new store's head", "create", lambda path: path.name == "emberstore.head.next"),
    ("a commit's manifest", "commit", lambda path: path.name == "manifest.msgpack"),
    ("a commit's extra", "commit_kept", lambda path: path.name == "extra.msgpack"),
    ("the store's folder", "commit", lambda path: path.name == "store"),
    ("a snapshot's rows", "snapshot", lambda path: path.suffix == ".arrow"),
    ("the folders above a snapshot", "snapshot", lambda path: path.name in ("snapshots", "site")),
    ("the table files", "compact", lambda path: path.suffix == ".sst"),
    ("a migrated store's MANIFEST", "migrate", _is_new_manifest),
)
_TRIES_TO_MISS_A_SYNC = 5  # A merge may happen to sync just then.


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Cut the power under a writer, and check that its store opens at exactly a commit."""
    if reason := mounts.why_no_image(folder):
        raise SystemExit(f"power cuts need to mount an ext4 image, as root: {reason}")
    return victims.in_new_process("torture.power:cut_repeatedly", folder, count, seed)


def cut_repeatedly(folder: Path, count: int, seed: int) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter()
    machine, sniper, aims = _Machine(folder, Reference.make()), Sniper(rng), []
    for trial in range(count):
        if not aims:
            machine.format()
            aims = [*rng.sample(_AIMS, len(_AIMS)), "create"]
        aim = aims.pop()
        # A missing sync tells just after a call returns, which a random moment seldom is.
        harm = sniper.kill_at_end if rng.random() < 1 / 3 else sniper.kill
        with victims.noting(f"trial {trial}, aimed at {aim}"):
            death = machine.cut(harm, aim)
        outcomes[death.describe(machine.auditor.ledger)] += 1
    for what, stage, skips in _NEEDED_SYNCS:
        caught = any(_misses(machine, sniper, stage, skips) for _ in range(_TRIES_TO_MISS_A_SYNC))
        trials.require(caught, f"the check passes without the sync of {what}, so it shows nothing")
        outcomes[f"(control) failed as it should without the sync of {what}"] += 1
    return outcomes


class _Machine:
    auditor: Auditor

    def __init__(self, folder: Path, reference: Reference) -> None:
        self._site, self._image, self._copy = folder / "site", folder / "disk", folder / "cut"
        self._reference = reference

    def format(self) -> None:
        mounts.make_image(self._image)
        self.auditor = Auditor(self._site, self._reference)

    def cut(self, harm: Callable[[Auditor, str], Death], stage: str) -> Death:
        with mounts.mounted_image(self._image, self._site):
            death = harm(self.auditor, stage)
            mounts.copy_image(self._image, self._copy)
        self._copy.replace(self._image)
        with mounts.mounted_image(self._image, self._site):
            self.auditor.settle(death.before, death.after)
        return death


def _misses(machine: _Machine, sniper: Sniper, stage: str, skips: Callable[[Path], bool]) -> bool:
    """Whether a cut is found to do damage, if the victim leaves out some syncs."""

    def leave_out() -> None:
        def fsync(descriptor: int, real: Callable[[int], None] = os.fsync) -> None:
            if not skips(Path(f"/proc/self/fd/{descriptor}").readlink()):
                real(descriptor)

        os.fsync = fsync
        # Data that was sent to the disk early is made durable on ext4 by any other file's sync.
        live_files.start_writing_back = lambda file: None

    machine.format()
    try:
        machine.cut(partial(sniper.kill_at_end, first=leave_out), stage)
    except Broken:
        return True
    return False


if __name__ == "__main__":
    trials.main(run, count=100, unit="power cuts")
