"""A folder of whole files, on this machine or behind an fsspec URL.

It offers only what object storage can do: write a file, read it, list, and remove. Names are
relative to the folder. Retries are left to fsspec's filesystems.
"""

import abc
import contextlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from emberstore._base import checks
from emberstore._base.files import (
    FileEntry,
    make_folders,
    remove_tree,
    storage_errors,
    sync,
    write_synced,
)
from emberstore.errors import CorruptionError, StorageError

MAX_NAME_LENGTH = 4096
_LOCAL = re.compile(r"(?:file|local)://", re.IGNORECASE)


class Place(abc.ABC):
    name: str  # as `name_of` gives it

    @abc.abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Up to so many bytes of a file, or None if it is missing."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes | memoryview) -> None:
        """Make or replace a file, durably. Only on object storage is that atomic."""

    @abc.abstractmethod
    def entries(self) -> list[str]:
        """The names of the files and folders at the top."""

    @abc.abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each file under a folder, at any depth."""

    @abc.abstractmethod
    def remove(self, folders: Iterable[str]) -> None:
        """Remove those of these folders that exist, with all that is in them."""

    def read_listed(self, folder: str, file: FileEntry) -> bytes:
        """A file that is whole, by the size and the checksum that a manifest gives it."""
        name = f"{folder}/{file.name}"
        data = self.read(name, file.size + 1)
        if data is None:
            raise CorruptionError(f"{self.name}/{name} is missing")
        if FileEntry.of(file.name, data) != FileEntry(file.name, file.size, file.crc32):
            wrong = "checksum" if len(data) == file.size else "size"
            raise CorruptionError(f"{self.name}/{name} is damaged: its {wrong} does not match")
        return data


def name_of(argument: str, uri: object) -> str:
    """One spelling for a folder or a URL, without any password. It may be stored and shown."""
    located = _located(argument, uri)
    name = checks.without_secrets(located) if isinstance(located, str) else located
    name = os.fsencode(name).decode(errors="backslashreplace")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"{argument} has over {MAX_NAME_LENGTH} characters")
    return name


def place_at(argument: str, uri: object, storage_options: object) -> Place:
    located, name = _located(argument, uri), name_of(argument, uri)
    if not isinstance(storage_options, Mapping | None):
        # The value is not shown, since it may hold a secret.
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    if isinstance(located, str):
        return RemotePlace(name, located, storage_options or {})
    if storage_options:
        raise ValueError(f"storage_options are for a URL, and {name} is a local folder")
    return LocalPlace(name, located)


def _located(argument: str, uri: object) -> Path | str:
    if isinstance(uri, str) and (local := _LOCAL.match(uri)):
        uri = uri[local.end() :]
    elif isinstance(uri, str | os.PathLike) and checks.is_url(text := os.fsdecode(uri)):
        if "://" not in text:
            raise ValueError(
                f"{argument} looks like a URL that has lost a slash, as one does in a Path. Pass "
                "it as a string, such as 's3://bucket/feed'"
            )
        if "?" in text:
            raise ValueError(f"{argument} cannot have a query; put tokens in storage_options")
        return re.sub(r"(?<=[^:/])/+$", "", text)
    return checks.path(argument, uri).resolve()


class LocalPlace(Place):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder = name, folder

    def read(self, name: str, limit: int) -> bytes | None:
        with storage_errors(f"read {self.name}"), contextlib.suppress(FileNotFoundError):
            if (path := self._path(name)).is_file():  # to open a pipe would wait for ever
                with path.open("rb") as file:
                    return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return None

    def write(self, name: str, data: bytes | memoryview) -> None:
        with storage_errors(f"write {self.name}"):
            make_folders((path := self._path(name)).parent)
            write_synced(path, data)
            sync(path.parent)

    def entries(self) -> list[str]:
        with storage_errors(f"list {self.name}"):
            return os.listdir(self._folder) if self._folder.exists() else []

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes, start = {}, len(os.path.join(self._folder, ""))
        with storage_errors(f"list {self.name}"):
            for parent, _, files in os.walk(self._path(folder)):
                for path in (os.path.join(parent, file) for file in files):
                    sizes[path[start:]] = os.lstat(path).st_size
        return sizes

    def remove(self, folders: Iterable[str]) -> None:
        with storage_errors(f"remove from {self.name}"):
            for path in (self._folder / folder for folder in folders):
                if path.is_dir() and not path.is_symlink():
                    remove_tree(path)
                else:
                    path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        path = self._folder
        for part in filter(None, name.split("/")):
            if (path := path / part).is_symlink():
                raise CorruptionError(f"{path} is a symbolic link, which could lead anywhere")
        return path


class RemotePlace(Place):
    def __init__(self, name: str, url: str, options: Mapping[str, Any]) -> None:
        try:
            import fsspec
        except ImportError as error:
            raise ImportError(
                f'{name} needs fsspec. In a clone of emberstore, run: pip install ".[remote]"',
                name=error.name,
            ) from None
        self.name = name
        # An unknown protocol, a missing package and a wrong option are the caller's to mend.
        with self._errors("reach", but=(ImportError, TypeError, ValueError)):
            self._files, self._root = fsspec.core.url_to_fs(url, **options)
        if re.search(r"[*\[]", self._root):  # to remove a pattern could reach other folders
            raise ValueError(f"{name} cannot have * or [, which fsspec takes for a pattern")

    def read(self, name: str, limit: int) -> bytes | None:
        path = self._path(name)
        with self._errors("read"):
            try:
                return bytes(self._files.cat_file(path, start=0, end=limit))
            except FileNotFoundError:
                return None
            except OSError as error:
                with contextlib.suppress(OSError):
                    if self._files.size(path) == 0:  # S3 refuses any range of an empty file
                        return b""
                raise error

    def write(self, name: str, data: bytes | memoryview) -> None:
        path, data = self._path(name), bytes(data)
        with self._errors("write"):
            try:
                self._files.pipe_file(path, data)
            except FileNotFoundError:
                # Some filesystems have real folders. In the others this would create a bucket.
                if not self._files.exists(re.sub(r"(?<=[^/])/.*", "", path)):
                    raise
                self._files.makedirs(posixpath.dirname(path), exist_ok=True)
                self._files.pipe_file(path, data)

    def entries(self) -> list[str]:
        with self._listing("list"), contextlib.suppress(FileNotFoundError):
            paths = [path.rstrip("/") for path in self._files.ls(self._root, detail=False)]
            # A console marks an empty folder with an object of the folder's own name.
            return [posixpath.basename(path) for path in paths if path != self._root]
        return []

    def sizes(self, folder: str = "") -> dict[str, int]:
        with self._listing("list"):
            found = self._files.find(self._path(folder), detail=True)
        return {path.removeprefix(self._path("")): info["size"] for path, info in found.items()}

    def remove(self, folders: Iterable[str]) -> None:
        with self._listing("remove from"):
            for folder in folders:
                with contextlib.suppress(FileNotFoundError):
                    self._files.rm(self._path(folder), recursive=True)

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    @contextlib.contextmanager
    def _listing(self, doing: str) -> Iterator[None]:
        """fsspec would keep each listing for ever, and answer later calls from it."""
        with self._errors(doing):
            self._files.invalidate_cache()
            try:
                yield
            finally:
                self._files.invalidate_cache()

    @contextlib.contextmanager
    def _errors(self, doing: str, *, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Each filesystem lets the errors of its own client through, which are of any class."""
        unchanged: tuple[type[Exception], ...] = (MemoryError, *but)
        try:
            yield
        except unchanged:
            raise
        except Exception as error:
            cause = checks.without_secrets(f"{type(error).__name__}: {error}")
            raise StorageError(f"cannot {doing} {self.name}: {cause}") from error
