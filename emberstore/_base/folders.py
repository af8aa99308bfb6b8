"""Locks on folders, and temporary folders that do not pile up.

A lock between processes is taken on a folder, so that it needs no file and no write permission.
NFS and FUSE keep such a lock within one machine, so a writer also makes a `Claim`.

A draft is a temporary folder whose owner holds its lock. Whoever makes one removes those whose
owners died. On shared storage another machine may not see that lock, so each name begins with a
tag of the machine that made it.
"""

import contextlib
import errno
import fcntl
import os
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from emberstore._base import machine
from emberstore._base.files import new_id, remove_tree, storage_errors
from emberstore.errors import LockedError

_LOCKS: "weakref.WeakSet[FolderLock]" = weakref.WeakSet()
_no_forks = threading.RLock()  # A child must find each descriptor that it inherits in `_LOCKS`.
_STALE_SECS = 86_400  # Another machine's draft is abandoned after this long without a write.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
CLAIM_PREFIX = "emberstore.writer."
_UNSEEN = ".local-"  # It marks a claim whose lock other machines do not see.


class FolderLock:
    """A lock on a folder. The system frees it when its process ends, however it ends."""

    _descriptor: int | None = None

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor

    def __del__(self) -> None:
        self.abandon()  # Ctrl-C can come between taking a lock and arranging its release.

    @classmethod
    def try_take(cls, folder: Path, *, shared: bool = False) -> "FolderLock | None":
        lock, descriptor = cls._open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            lock.abandon()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return lock

    @classmethod
    def _open(cls, path: Path, flags: int) -> tuple[Self, int]:
        with _no_forks:
            _LOCKS.add(lock := cls(descriptor := os.open(path, flags, 0o666)))
        return lock, descriptor

    def holds(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):  # Another thread may close the descriptor meanwhile.
            if (descriptor := self._descriptor) is not None:
                return os.path.samestat(os.fstat(descriptor), folder.stat())
        return False

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # A new child may still hold a copy open.
        self.abandon()

    def abandon(self) -> None:
        """Close without unlocking, as a forked child must so that its parent keeps the lock."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Claim(FolderLock):
    """A writer's empty, locked file in a folder, which keeps out the writers of other machines.

    Each makes its own before it looks for others, so of any two at least one finds the other. A
    claim that is not locked was left by a dead writer, provided that its lock would show here.
    """

    _file: Path

    @classmethod
    def take(cls, folder: Path) -> Self:
        """Raises `LockedError` if another may be alive. The caller holds the folder's own lock."""
        file = folder / _new_name(CLAIM_PREFIX, "")
        claim, descriptor = cls._open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        claim._file = file
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)  # Others hold it only for a look.
                unseen = machine.lock_stays_here(descriptor)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                unseen = True
            if unseen:
                claim._file = file.rename(f"{file}{_mount_mark(folder)}")
            for other in set(folder.glob(f"{CLAIM_PREFIX}*")) - {claim._file}:
                _remove_if_dead(other, locks_show=not unseen and _UNSEEN not in other.name)
            claim._file.stat()
        except BaseException as error:
            claim.release()
            # Another writer took it for dead in the moment before it was locked.
            if isinstance(error, FileNotFoundError):
                raise open_elsewhere(folder) from None
            raise
        return claim

    def release(self) -> None:
        if self._descriptor is not None:  # A forked child leaves its parent's file alone.
            with contextlib.suppress(OSError):
                super().release()
            with contextlib.suppress(OSError):
                self.abandon()  # NFS would keep a file that is open under another name.
                self._file.unlink()


def held_already(folder: Path) -> LockedError:
    """The error for a folder whose own lock could not be taken."""
    with _no_forks:
        locks = list(_LOCKS)
    if not any(lock.holds(folder) for lock in locks):
        return open_elsewhere(folder)
    return LockedError(
        f"{folder} is open in another writer, which this process holds, as after a notebook's "
        "cell is run twice. Go on with that Store, which each of its tables has as table.store, "
        "or call its close() first. To only read, open with read_only=True"
    )


def open_elsewhere(folder: Path) -> LockedError:
    return LockedError(
        f"{folder} is open in another writer; close that one, or open with read_only=True. To "
        "train on several ranks, open it with emberstore.distributed.ShardedStore"
    )


def _remove_if_dead(claim: Path, *, locks_show: bool) -> None:
    try:
        look, descriptor = FolderLock._open(claim, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            look.abandon()
    except FileNotFoundError:
        return
    except BlockingIOError:
        raise open_elsewhere(claim.parent) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    # A live writer of this machine would hold the folder's lock.
    ours = claim.name.startswith(CLAIM_PREFIX + _machine_tag())
    if not (locks_show or ours or claim.name.endswith(_mount_mark(claim.parent))):
        raise LockedError(
            f"{claim.parent} was opened by a writer on another machine, and this filesystem's "
            "locks cannot tell whether it still runs. Close it there; if it has died, remove "
            f"{claim}"
        )
    with contextlib.suppress(OSError):
        claim.unlink()


def _mount_mark(folder: Path) -> str:
    """Those who have the same mark see each other's locks, even under other host names."""
    return f"{_UNSEEN}{zlib.crc32(os.fsencode(f'{machine.boot_id()} {folder.stat().st_dev}')):08x}"


def _abandon_all() -> None:
    _no_forks.release()
    for lock in list(_LOCKS):
        lock.abandon()


os.register_at_fork(
    before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_abandon_all
)


@contextlib.contextmanager
def draft_folder(parent: Path, prefix: str, suffix: str) -> Iterator[Path]:
    """A draft for files that are written without a pause. Unless renamed, it is then removed."""
    _remove_abandoned(parent, prefix, suffix, stale_before=time.time() - _STALE_SECS)
    draft, lock = _new_draft(parent, prefix, suffix, 0o777)
    try:
        yield draft
    finally:
        remove_tree(draft, ignore_errors=True)
        lock.release()


def private_folder(parent: Path, prefix: str) -> tuple[Path, FolderLock]:
    """A new folder, which is left alone for as long as its lock is held, however idle it is."""
    _remove_abandoned(parent, prefix, "", stale_before=None)
    return _new_draft(parent, prefix, "", 0o700)


def _machine_tag() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _new_name(prefix: str, suffix: str) -> str:
    tag = _machine_tag()
    return f"{prefix}{tag}{new_id()[len(tag) :]}{suffix}"


def _new_draft(parent: Path, prefix: str, suffix: str, mode: int) -> tuple[Path, FolderLock]:
    while True:
        draft = parent / _new_name(prefix, suffix)
        draft.mkdir(mode)
        try:
            if (lock := FolderLock.try_take(draft)) and draft.exists():
                return draft, lock
        except FileNotFoundError:
            pass  # Another process took it for abandoned before it was locked, so try again.
        except OSError as error:
            if error.errno in _NO_LOCKS:  # Without locks, nobody can remove it as abandoned.
                return draft, FolderLock(None)
            draft.rmdir()
            raise


def _remove_abandoned(parent: Path, prefix: str, suffix: str, stale_before: float | None) -> None:
    for draft in list(parent.glob(f"{prefix}{'[0-9a-f]' * len(new_id())}{suffix}")):
        with contextlib.suppress(OSError):
            ours = draft.name.startswith(prefix + _machine_tag())
            stale = not ours and stale_before is not None and _last_write(draft) < stale_before
            if (ours or stale) and (lock := FolderLock.try_take(draft)):
                # It is renamed first, so an owner that is still alive cannot publish half of it.
                doomed = draft.rename(parent / _new_name(prefix, suffix))
                remove_tree(doomed, ignore_errors=True)
                lock.release()


def _last_write(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))


class Scratch:
    """The folder of a store that has no path. If its process dies, the next one removes it."""

    def __init__(self, parent: Path | None = None) -> None:
        with storage_errors("make a scratch store"):
            parent = (parent or Path(tempfile.gettempdir())).absolute()
            self._draft, self._lock = private_folder(parent, "emberstore-scratch-")
        self.folder = self._draft / "store"  # The store's writer needs a folder of its own to lock.

    def remove(self) -> None:
        remove_tree(self._draft, ignore_errors=True)
        self._lock.release()
