"""What each moment of a job should hold, by a run that nothing interrupted."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import emberstore as es
from emberstore import tools
from torture.crashing import ranks, released, victims
from torture.crashing.trainer import Trainer, digests, load_rules

LAST_STEP = 30
VERSIONS = 3  # of the file that is imported. They have the same ids, so merging is as replacing.


class Moment(TypedDict):
    trained: int | None  # the last step, or None if there are no trained tables
    imported: int | None  # the version in the table "imported", if there is one
    label: int | None  # the store's `step`, which also decides its `extra`
    base: str | None  # the snapshot that a delta may follow


def extra_for(label: int | None) -> Any:
    return label and {"label": label, "weights": np.random.default_rng(label).bytes(20_000)}


@dataclass(frozen=True)
class Reference:
    folder: Path
    trained: list[list[dict[str, str]]]  # for each rank and step
    imported: list[dict[str, str]]

    @classmethod
    def make(cls, world_size: int = 1) -> Self:
        """It also readies this process to fork victims quickly."""
        folder = Path(tempfile.mkdtemp(prefix="reference-"))
        trained = ranks.on_each(world_size, _uninterrupted_run)
        reference = cls(folder, trained, victims.in_child(_imports, folder))
        victims.in_child(_compile_kernels, folder)
        load_rules()
        victims.load_kernels()
        return reference

    @property
    def world_size(self) -> int:
        return len(self.trained)

    def file(self, version: int) -> Path:
        return self.folder / f"{version}.parquet"

    def describe(self, moment: Moment, rank: int) -> list[Any]:
        """As `describe` would."""
        tables = {} if moment["trained"] is None else self.trained[rank][moment["trained"]]
        if moment["imported"] is not None:
            tables = tables | self.imported[moment["imported"]]
        return [moment["label"], True, tables]


def describe(store: es.Store) -> list[Any]:
    return [store.step, store.extra == extra_for(store.step), digests(store)]


def _uninterrupted_run() -> list[dict[str, str]]:
    trainer = Trainer(None, capacity=None)
    trainer.declare()
    trained = [digests(trainer.store)]
    for step in range(1, LAST_STEP + 1):
        trainer.train(step)
        trained.append(digests(trainer.store))
    trainer.store.close()
    return trained


def _compile_kernels(folder: Path) -> None:
    """A victim would die before it had saved those of the disk tier."""
    released.copy_to(folder / "old")
    released.write(folder / "old", compact=True)
    released.checked_step(folder / "old", folder)


def _imports(folder: Path) -> list[dict[str, str]]:
    imported = []
    for version in range(VERSIONS):
        values = np.random.default_rng(version).standard_normal(6000 * 16, np.float32)
        columns = {
            "id": np.arange(6000) * 7,
            "vector": pa.FixedSizeListArray.from_arrays(values, 16),
        }
        columns |= {"count": np.full(6000, version), "last_seen": np.full(6000, 1)}
        pq.write_table(pa.table(columns), file := folder / f"{version}.parquet")
        with es.Store() as store:
            tools.import_table(file, store, table="imported")
            imported.append(digests(store))
    return imported
