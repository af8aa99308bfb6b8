"""What a store and the files beside it should hold, and the check that they hold just that."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import pyarrow.parquet as pq

import emberstore as es
from torture.crashing import ranks, released
from torture.crashing.reference import Moment, Reference, describe
from torture.crashing.trainer import digest_rows
from torture.trials import require


class Ledger(TypedDict):
    latest: Moment
    explicit: Moment | None
    kept: dict[str, Moment]
    snapshots: dict[str, Moment]
    exports: dict[str, Moment]
    released: int | None  # the step of the store that release 0.1.0 wrote, once it is copied


NOTHING = Moment(trained=None, imported=None, label=None, base=None)
EMPTY = Ledger(latest=NOTHING, explicit=None, kept={}, snapshots={}, exports={}, released=None)


# What one death can leave; any more is the start of a pile. The commits are the latest, the
# explicit, a kept one, one that was rolled back to, and the one in flight.
_MOST_DEBRIS = {"work": 2, "commits": 5}


class Auditor:
    """`site` has the folders store, snapshots, exports and released, and at first none of them."""

    def __init__(self, site: Path, reference: Reference) -> None:
        self.site, self.reference, self.ledger = site, reference, EMPTY

    def settle(self, before: Ledger, after: Ledger) -> None:
        """Take whichever ledger the site matches. It is left as it is, debris and all."""
        self._require_little_debris()
        size, bases = (
            self.reference.world_size,
            {each["latest"]["base"] for each in (before, after)},
        )
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            if (store := self.site / "store").exists():
                shutil.copytree(store, scratch / "store", ignore=_inside_work)
            found = ranks.on_each(size, self._observe, scratch, sorted(bases - {None}))
        deltas = [each.pop("deltas") for each in found]
        expected = [[self._expect(each, rank) for rank in range(size)] for each in (before, after)]
        require(found in expected, f"found {found},\nnot {expected[0]},\nnor {expected[1]}")
        self.ledger = before if found == expected[0] else after
        if base := self.ledger["latest"]["base"]:
            for on_base, shard in zip(deltas, found, strict=True):
                require(on_base[base] == shard["latest"], f"a delta on {base}: {on_base[base]}")

    def _expect(self, ledger: Ledger, rank: int) -> dict[str, Any]:
        described = partial(self.reference.describe, rank=rank)
        return {
            "released": ledger["released"],
            "latest": described(ledger["latest"]),
            "explicit": ledger["explicit"] and described(ledger["explicit"]),
            "kept": {name: described(moment) for name, moment in ledger["kept"].items()},
            "snapshots": {
                name: name in self.ledger["snapshots"] or described(moment)
                for name, moment in ledger["snapshots"].items()
            },
            "exports": {
                name: name in self.ledger["exports"] or described(moment)[2]["a"].split()[0]
                for name, moment in ledger["exports"].items()
            },
        }

    def _observe(self, scratch: Path, bases: list[str]) -> dict[str, Any]:
        """A snapshot or an export is read once, when it is new."""
        with ranks.open_store(scratch / "store") as store:
            refusals = {b: _refusal_of_delta(store, scratch / b, self._snapshot(b)) for b in bases}
            found = _observe_commits(store)
            found["deltas"] = {b: refusals[b] or _restored(store, scratch / b) for b in bases}
            found["snapshots"] = {
                path.name: path.name in self.ledger["snapshots"] or _restored(store, path)
                for path in sorted(self.site.glob("snapshots/[!.]*"))
            }
            store.close(commit=False)
        found["exports"] = {
            path.name: path.name in self.ledger["exports"] or digest_rows(pq.read_table(path))
            for path in self.site.glob("exports/[!.]*")
        }
        old = self.site / "released"
        found["released"] = released.checked_step(old, scratch) if old.exists() else None
        return found

    def _snapshot(self, name: str) -> Path:
        return self.site / "snapshots" / name

    def _require_little_debris(self) -> None:
        stores = (
            "store",
            "released",
            *(f"store/{p.name}" for p in self.site.glob("store/shard-*")),
        )
        limits = {f"{s}/{name}/*": most for s in stores for name, most in _MOST_DEBRIS.items()}
        for pattern, most in (limits | {"snapshots/.*": 1, "exports/.*": 1}).items():
            names = [path.name for path in self.site.glob(pattern)]
            require(len(names) <= most, f"debris piles up: {pattern} is {names}")
        of_readers = list(Path(tempfile.gettempdir()).glob("emberstore-reader-*"))
        require(len(of_readers) <= 1, f"debris piles up: {of_readers}")


def _observe_commits(store: es.Store) -> dict[str, Any]:
    head = store._session.engine().folder.head
    path = store.path if ranks.world_size == 1 else store.path / f"shard-{ranks.rank:05}"
    commits = {int(folder.name) for folder in path.glob("commits/*")}
    require(commits == head.live_commits - {0}, f"an open left the commits {commits}")
    require(len(os.listdir(path / "work")) == 1, "an open left old working folders")
    described = {head.latest: describe(store)}
    for name, number in [(None, head.explicit), *head.kept.items()]:
        if number and number not in described:
            store.rollback(name)
            described[number] = describe(store)
    return {
        "latest": described[head.latest],
        "explicit": described.get(head.explicit),
        "kept": {name: described[number] for name, number in head.kept.items()},
    }


def _refusal_of_delta(store: es.Store, path: Path, base: Path) -> str | None:
    try:
        store.snapshot(path, base=base, track=False)
    except (ValueError, OSError, es.EmberstoreError) as error:
        return repr(error)
    return None


def _restored(store: es.Store, snapshot: Path) -> list[Any]:
    for name in store.tables:
        store.drop(name)
    store.restore(snapshot)
    return describe(store)


def _inside_work(folder: str, names: list[str]) -> list[str]:
    return names if Path(folder).parent.name == "work" else []  # no open may need these
