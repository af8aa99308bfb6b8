"""A store's folder: its head, its commits and the working copies made from them.

    emberstore.head          names the live commits; replaced atomically
    commits/000000000012/    one commit: manifest.msgpack, extra.msgpack, db/ (a checkpoint),
                             and the empty file `published` once a head has named it
    work/                    the writer's disk tier, rebuilt from a commit at each open
    emberstore.writer.*      the open writer's claim

A commit has two phases. `prepare` makes all of it durable, with the next head beside the current
one, and `publish` renames that head into place. Nothing that the head does not name is ever read.
"""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from emberstore._base import machine
from emberstore._base.files import (
    FileEntry,
    link_or_copy,
    make_folders,
    new_id,
    remove_tree,
    sync,
    sync_way_to,
    write_synced,
)
from emberstore._base.folders import CLAIM_PREFIX, Claim, FolderLock, held_already, private_folder
from emberstore.errors import CorruptionError, NotAStoreError
from emberstore.format import envelope
from emberstore.format.manifest import Commit, Head
from emberstore.tiers.disk import Checkpoint

HEAD = "emberstore.head"
_NEXT_HEAD = "emberstore.head.next"
_MANIFEST = "manifest.msgpack"
_EXTRA = "extra.msgpack"
_CHECKPOINT = "db"
_PUBLISHED = "published"
_COMMIT_NAME = re.compile(r"[0-9]{12,}")
_NOT_CONTENT = {_NEXT_HEAD, "lost+found", ".DS_Store"}


class StoreFolder:
    head: Head

    def __init__(self, path: Path, *, create: bool, read_only: bool) -> None:
        self.path = path
        self.read_only = read_only
        self.wanted: int | str | None = None  # what `choose` was asked for
        self.locks: dict[str, FolderLock] = {}
        if not self._holds_store(may_create=create and not read_only):
            path.mkdir(parents=True, exist_ok=True)
        if not read_only:
            lock = FolderLock.try_take(path)
            if lock is None:
                raise held_already(path)
            self.locks["writer"] = lock

    def read_head(self, first: Head | None = None) -> None:
        """`first` is the head to begin with, if the store is new."""
        to_claim = not self.read_only and "claim" not in self.locks
        if to_claim and machine.is_shared(self.path):
            self.locks["claim"], to_claim = Claim.take(self.path), False
        if not self.read_only and not self._holds_store(may_create=True):
            sync_way_to(self.path / HEAD)
            self.publish(self.prepare_head(first or Head()))
        elif not self.read_only:
            # The last writer may have died between renaming the head and syncing it. A power cut
            # could then bring back the head before, whose commit is about to be removed.
            sync(self.path)
        if to_claim:
            # A local disk may be exported to other machines. Its claim follows the first head,
            # without which release 0.1 refuses a folder, and is spared if the disk is too full.
            with contextlib.suppress(OSError):
                self.locks["claim"] = Claim.take(self.path)
        # The commits are listed before the head is read, since a writer may publish meanwhile.
        published = [int(p.name) for p in self._commit_folders() if (p / _PUBLISHED).exists()]
        head = envelope.read(self.path / HEAD, Head.KIND, Head.from_data)
        if (newest := max(published, default=0)) > head.latest:
            raise CorruptionError(
                f"{self.path / HEAD} is older than commit {newest}; put the right one back, or "
                f"remove the commits after {head.latest} to go on from that"
            )
        self.head = head

    def read_prepared_head(self) -> Head | None:
        """The next head, if all of one was written and it is not yet published."""
        try:
            return envelope.read(self.path / _NEXT_HEAD, Head.KIND, Head.from_data)
        except (CorruptionError, FileNotFoundError):
            return None

    def require_unsharded(self) -> None:
        if self.head.world_size > 1:
            raise NotAStoreError(
                f"{self.path} is only one of the {self.head.world_size} shards of a store. "
                + advice_for_shards(self.path.parent)
            )

    def number_of(self, wanted: int | str | None) -> int:
        """A kept commit by its name, a live one by its number, or else the latest."""
        if not isinstance(wanted, str):
            return wanted if wanted in self.head.live_commits else self.head.latest
        if wanted not in self.head.kept:
            raise ValueError(f"no commit is kept as {wanted!r}; there are {list(self.head.kept)}")
        return self.head.kept[wanted]

    def choose(self, wanted: int | str | None) -> int:
        """Read the head and find a commit in it. A reader also takes hold of that commit."""
        self.wanted, missing = wanted, None
        while True:
            self.read_head()
            number = self.number_of(wanted)
            if not self.read_only or self.try_hold(number):
                return number
            if number == missing:  # the head still names it, so this is no race with clean-up
                raise CorruptionError(f"{self.commit_folder(number) / _MANIFEST} is missing")
            missing = number

    def try_hold(self, number: int) -> bool:
        """Make the writer leave a reader's commit alone, unless it has just removed it."""
        if number == 0:
            return True
        self.close()
        with contextlib.suppress(FileNotFoundError):
            if lock := FolderLock.try_take(self.commit_folder(number), shared=True):
                self.locks["reader"] = lock
                return (self.commit_folder(number) / _MANIFEST).exists()
        return False

    def read_commit(self, number: int) -> Commit:
        """A commit's manifest, once its files are known to be there and whole."""
        if number == 0:
            return Commit(self.head.store_id)
        folder = self.commit_folder(number)
        commit = envelope.read(folder / _MANIFEST, Commit.KIND, Commit.from_data)
        if (commit.store_id, commit.number) != (self.head.store_id, number):
            raise CorruptionError(f"{folder} holds another commit, or one of another store")
        self.checkpoint(commit).check()
        if commit.extra:
            commit.extra.check_size(folder)
        return commit

    def checkpoint(self, commit: Commit) -> Checkpoint:
        return Checkpoint(self.commit_folder(commit.number) / _CHECKPOINT, commit.files)

    def read_extra(self, commit: Commit) -> bytes | None:
        return commit.extra.read_bytes(self.commit_folder(commit.number)) if commit.extra else None

    def check_out(self) -> Path:
        """A private folder in which the disk tier can open a commit without touching it."""
        if self.read_only:
            parent = Path(tempfile.gettempdir())
            target, self.locks["private"] = private_folder(parent, "emberstore-reader-")
        else:
            # The name is new each time, so a handle that outlives its close can harm nothing.
            target = self.path / "work" / new_id()[:8]
            target.mkdir(parents=True)
        return target

    def prepare(
        self, commit: Commit, write_checkpoint: Callable[[Path], Checkpoint], extra: bytes | Commit
    ) -> Commit:
        """Write a commit's folder. `extra` is a new value, or the commit to take it from."""
        folder = self.commit_folder(commit.number)
        remove_tree(folder, ignore_errors=True)
        make_folders(folder)
        try:
            files = write_checkpoint(folder / _CHECKPOINT).files
            commit = dataclasses.replace(commit, files=files, extra=self._put_extra(folder, extra))
            write_synced(folder / _MANIFEST, envelope.seal(Commit.KIND, commit.to_data()))
            sync(folder)
        except BaseException:
            remove_tree(folder, ignore_errors=True)
            raise
        return commit

    def prepare_head(self, head: Head) -> Head:
        write_synced(self.path / _NEXT_HEAD, envelope.seal(Head.KIND, head.to_data()))
        sync(self.path)
        return head

    def publish(self, prepared: Head) -> None:
        os.replace(self.path / _NEXT_HEAD, self.path / HEAD)
        sync(self.path)
        self.head = prepared
        # Without this, a head put back from a backup would pass for a commit that was cut short.
        with contextlib.suppress(OSError):
            (self.commit_folder(prepared.latest) / _PUBLISHED).touch()

    def remove_unused(self, origin: int, work: Path | None) -> None:
        """Remove old or unfinished commits and working copies. What resists waits for next time."""
        live = {self.commit_folder(number) for number in {*self.head.live_commits, origin}}
        for folder in self._commit_folders():
            with contextlib.suppress(OSError):
                lock = None if folder in live else FolderLock.try_take(folder)
                if lock:
                    try:
                        # The manifest goes first, so that a late reader sees no part of a commit.
                        (folder / _MANIFEST).unlink(missing_ok=True)
                        remove_tree(folder)
                    finally:
                        lock.release()
        for folder in (self.path / "work").glob("*"):
            if folder != work:
                remove_tree(folder, ignore_errors=True)

    def close(self) -> None:
        for lock in reversed(self.locks.values()):  # whoever gets the folder finds no claim
            lock.release()

    def commit_folder(self, number: int) -> Path:
        return self.path / "commits" / f"{number:012}"

    def _commit_folders(self) -> list[Path]:
        return [p for p in (self.path / "commits").glob("*") if _COMMIT_NAME.fullmatch(p.name)]

    def _put_extra(self, folder: Path, extra: bytes | Commit) -> FileEntry | None:
        if isinstance(extra, bytes):
            write_synced(folder / _EXTRA, extra)
            return FileEntry.of(_EXTRA, extra)
        if extra.extra:
            extra.extra.check_size(self.commit_folder(extra.number))
            link_or_copy(self.commit_folder(extra.number) / _EXTRA, folder / _EXTRA)
        return extra.extra

    def _holds_store(self, *, may_create: bool) -> bool:
        """True for a store, False for a place where one may be made. Anything else raises."""
        if self.path.exists() and not self.path.is_dir():
            raise NotAStoreError(f"{self.path} is a file, and a store is a folder")
        names = contents_of(self.path)
        if HEAD in names or (self.path / HEAD).exists():
            return True
        if any((folder / _MANIFEST).exists() for folder in self._commit_folders()):
            raise CorruptionError(f"{self.path / HEAD} is missing")
        refuse_shards(self.path)
        if names:
            raise NotAStoreError(
                f"{self.path} is not an emberstore store: it holds other files, such as "
                f"{min(names)!r}. Choose a new or empty folder"
            )
        if not may_create:
            raise NotAStoreError(f"there is no store at {self.path}")
        return False


def unmake(path: Path, *, keep_folder: bool) -> None:
    """Remove a store that has no commit. One that has a commit is left as it is."""
    with contextlib.suppress(OSError):
        if not any(path.glob("commits/*")):
            # The head goes last, since a folder that holds only the rest could not be opened.
            for part in {"commits", "work"} & contents_of(path):
                remove_tree(path / part)
            (path / HEAD).unlink()
            if not keep_folder:
                remove_tree(path)


def contents_of(path: Path) -> set[str]:
    names = os.listdir(path) if path.exists() else []
    return {name for name in names if not name.startswith(CLAIM_PREFIX)} - _NOT_CONTENT


def shard_folder(path: Path, rank: int) -> Path:
    return path / f"shard-{rank:05}"


def advice_for_shards(path: Path) -> str:
    return (
        f"Open {path} with emberstore.distributed.ShardedStore on as many ranks as wrote it. For "
        "another number of ranks, or a plain Store, write a snapshot there and restore it"
    )


def refuse_shards(path: Path) -> None:
    if any(path.glob(f"shard-*/{HEAD}")):
        raise NotAStoreError(f"{path} is a sharded store. {advice_for_shards(path)}")
