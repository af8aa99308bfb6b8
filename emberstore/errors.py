"""What a store raises about its own condition. Bad arguments raise TypeError or ValueError."""


class EmberstoreError(Exception):
    """The base of every error below."""


class LockedError(EmberstoreError):
    """Another writer has the store open."""


class CorruptionError(EmberstoreError):
    """A file is damaged or missing."""


class StorageError(EmberstoreError):
    """The disk refused a read or a write, or a call was cut short halfway."""


class NotAStoreError(StorageError, ValueError):
    """The path holds no store, and none may be made there."""


class ReadOnlyError(EmberstoreError):
    """The call would change a store that was opened read-only."""


class ClosedError(EmberstoreError):
    """The store is closed, the table is gone, or the caller is a forked child."""


class BackgroundError(EmberstoreError):
    """Work that was started with `wait=False` failed, and nobody asked for its result."""


class VersionError(EmberstoreError):
    """The files were written in a newer format than this release reads."""
