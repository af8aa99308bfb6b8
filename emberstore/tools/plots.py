"""Plots as files. matplotlib is optional, is imported only to draw, and opens no window."""

import contextlib
import errno
import importlib.util
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from emberstore._base import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
_DOTS_PER_INCH = 120


@dataclass(frozen=True)
class PlotFile:
    """A plot's destination. Call `checked` before long work, so that a bad path fails early."""

    path: Path
    force: bool

    @classmethod
    def checked(cls, plot: str | os.PathLike[str], *, force: bool = False) -> Self:
        path, force = checks.path("plot", plot), checks.flag("force", force)
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"plot must end in one of {', '.join(SUFFIXES)}, not {path.name!r}")
        # Importing it here would add to the memory of a run that is being measured.
        if importlib.util.find_spec("matplotlib") is None:
            raise ModuleNotFoundError(
                'a plot needs matplotlib. In a clone of emberstore, run: pip install ".[plot]"',
                name="matplotlib",
            )
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder, not a file for the plot", str(path))
        if os.path.lexists(path) and not force:
            raise FileExistsError(f"{path} exists; pass force=True to overwrite it")
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder for the plot", str(path.parent))
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "The plot cannot be written", str(path))
        return cls(path, force)

    @contextlib.contextmanager
    def figure(self, width_inches: float, height_inches: float) -> Iterator["Figure"]:
        """An empty figure, which is saved unless the block raises."""
        from matplotlib.figure import Figure  # Unlike pyplot, this loads no GUI back end.

        figure = Figure((width_inches, height_inches), _DOTS_PER_INCH, layout="constrained")
        yield figure
        picture = io.BytesIO()
        figure.savefig(picture, format=self.path.suffix[1:].lower())
        with self.path.open("wb" if self.force else "xb") as file:
            file.write(picture.getbuffer())
