"""The folder of a store that has no path. If its process is killed, the next one removes it."""

import tempfile
from pathlib import Path

from emberstore.format.drafts import private_folder
from emberstore.format.files import remove_tree, storage_errors


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        with storage_errors("make a scratch store"):
            parent = (parent or Path(tempfile.gettempdir())).absolute()
            self._draft, self._lock = private_folder(parent, "emberstore-scratch-")
        self.folder = self._draft / "store"  # which its writer locks in turn

    def remove(self) -> None:
        remove_tree(self._draft, ignore_errors=True)
        self._lock.release()
