"""What a victim does to a store, in stages. It says what each should lead to before it begins."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import emberstore as es
from emberstore import tools
from torture.crashing import released
from torture.crashing.ledger import Auditor
from torture.crashing.reference import LAST_STEP, VERSIONS, Moment, extra_for
from torture.crashing.trainer import EVICT_EVERY, FIRST_EXPIRY, TRAINED, Trainer
from torture.crashing.victims import Say
from torture.trials import require

SHARDED_STAGES = (
    *("create", "open", "train", "commit", "commit_kept", "release", "rollback", "close"),
    *("snapshot", "snapshot_delta", "snapshot_background", "commit_beside_snapshot", "restore"),
    *("evict_background", "compact"),
)
STAGES = (*SHARDED_STAGES, "import_open", "import_by_path", "export", "migrate")
_CAPACITY = 300


class Job:
    """A stage's method first runs whatever other stages it needs."""

    def __init__(self, auditor: Auditor, seed: int, say: Say) -> None:
        self.ledger, self.live = auditor.ledger, auditor.ledger["latest"]
        self.trainer: Trainer | None = None
        self.rng = random.Random(seed)
        self.site, self._reference, self._say = auditor.site, auditor.reference, say

    def run(self, stage: str) -> None:
        getattr(self, stage)()

    def open(self) -> None:
        if self.trainer:
            self.close()
        with self.stage("open" if (self.site / "store").exists() else "create"):
            self.trainer = Trainer(self.site / "store", _CAPACITY)
            self.live = self.ledger["latest"]

    create = open

    def train(self, steps: int = 2) -> None:
        trainer = self._opened()
        with self.stage("train"):
            for _ in range(steps):
                if self.live["trained"] == LAST_STEP:
                    for name in TRAINED:
                        trainer.store.drop(name)
                    self.live = self.live | {"trained": None}
                trainer.declare()
                self._step()

    def commit(self, keep: str | None = None) -> None:
        self.train(1)
        self._commit_after("commit_kept" if keep else "commit", keep=keep)

    def commit_kept(self) -> None:
        self.commit(keep="best")

    def release(self) -> None:
        if not self.ledger["kept"]:
            self.commit_kept()
        store = self._opened().store
        with self.stage("release", kept={}):
            store.release("best")

    def rollback(self, *, train: bool = True) -> None:
        if not self.ledger["explicit"]:
            self.commit()
        if train:
            self.train(1)
        name = self.rng.choice([None, *self.ledger["kept"]])
        with self.stage("rollback"):
            self._opened().store.rollback(name)
            self.live = self.ledger["kept"][name] if name else self.ledger["explicit"]

    def close(self, *, train: bool = True) -> None:
        if train:
            self.train(1)
        with self.stage("close", latest=self.live):
            trainer, self.trainer = self.trainer, None
            trainer.store.close()

    def snapshot(self, *, delta: bool = False) -> None:
        self.train(1)
        with self._snapshot_stage("snapshot_delta" if delta else "snapshot", self.live):
            self._start_snapshot(delta=delta)

    def snapshot_delta(self) -> None:
        self._opened()
        if not self.live["base"]:
            self.snapshot()
        self.snapshot(delta=True)

    def snapshot_background(self) -> None:
        """Training goes on, and the files must hold the moment of the call."""
        delta = self._prepare_snapshot()
        with (
            self._snapshot_stage("snapshot_background", self.live),
            _awaiting(self._start_snapshot(delta=delta, wait=False)),
        ):
            self._step()

    def commit_beside_snapshot(self) -> None:
        """The snapshot is held halfway, so the commit must keep the former base."""
        delta, saved = self._prepare_snapshot(), self.live
        held, finishes = threading.Event(), False

        def hold(*_: int) -> None:
            held.wait()
            if not finishes:
                raise es.StorageError("this snapshot is made to fail")

        future = self._start_snapshot(delta=delta, wait=False, progress=hold)
        try:
            self._commit_after("commit_beside_snapshot", self._step, steps=1)
            if self.rng.random() < 0.5:
                with self._snapshot_stage("snapshot_background", saved):
                    finishes = True
                    held.set()
                    future.result()
        finally:
            held.set()
            error = future.exception()
        require(finishes or isinstance(error, es.StorageError), f"it ended with {error!r}")

    def evict_background(self) -> None:
        """Ids return while the sweeps run, and then a commit must include those."""
        self.train(1)
        while self.live["trained"] + 1 not in range(FIRST_EXPIRY, LAST_STEP, EVICT_EVERY):
            self.train(1)
        self._step(evict=False)
        with contextlib.ExitStack() as sweeps:

            def start_and_train() -> None:
                for name in TRAINED:
                    sweeps.enter_context(_awaiting(self.trainer.store[name].evict(wait=False)))
                self._step()

            self._commit_after("evict_background", start_and_train, steps=1)

    def compact(self) -> None:
        self._train_short_of_the_end()
        store = self.trainer.store

        def beside_training() -> None:
            with _awaiting(store.compact(wait=False)):
                self._step()

        if self.rng.random() < 0.5:
            self._commit_after("compact", beside_training, steps=1)
        else:
            self._commit_after("compact", store.compact)

    def migrate(self) -> None:
        """The store is a second one. An attempt goes on from what the last one left."""
        folder = self.site / "released"
        if self.ledger["released"] != released.OLD_STEP:
            released.copy_to(folder)
            self.ledger = self.ledger | {"released": released.OLD_STEP}
        with self.stage("migrate", released=released.NEW_STEP):
            released.write(folder, compact=self.rng.random() < 0.5)

    def restore(self) -> None:
        if not self.ledger["snapshots"]:
            self.snapshot()
        store, names = self._opened().store, list(self.ledger["snapshots"])
        name = self.rng.choice(names)
        if len(names) > 1 and self.rng.random() < 0.5:  # if the last is a delta, it goes in place
            self._restore(store, names[-2])
            name = names[-1]
        self._restore(store, name)

    def import_open(self) -> None:
        store = self._opened().store
        with self.stage("import_open"):
            self.live = self._import(store, self.rng.randrange(VERSIONS))

    def import_by_path(self) -> None:
        self.commit()
        self.close(train=False)
        version = self.rng.randrange(VERSIONS)
        new = self.live | {"imported": version}
        with self.stage("import_by_path", latest=new, explicit=new):
            self._import(self.site / "store", version)

    def export(self) -> None:
        if not self.ledger["latest"]["trained"]:
            self.commit()
        folder, exports = self.site / "exports", self.ledger["exports"]
        name = f"{len(exports):03}.parquet"
        folder.mkdir(exist_ok=True)
        with self.stage("export", exports=exports | {name: self.ledger["latest"]}):
            tools.export_table(self.site / "store", folder / name, table="a", with_state=True)

    @contextlib.contextmanager
    def stage(self, name: str, **changes: Any) -> Iterator[None]:
        self._say({"begins": name, "before": self.ledger, "after": self.ledger | changes})
        start = time.perf_counter()
        yield
        self.ledger = self.ledger | changes
        secs = time.perf_counter() - start
        self._say({"ends": name, "secs": secs, "before": self.ledger, "after": self.ledger})

    def _opened(self) -> Trainer:
        if self.trainer is None:
            self.open()
        return self.trainer

    def _step(self, *, evict: bool = True) -> None:
        step = (self.live["trained"] or 0) + 1
        self.trainer.train(step, evict=evict)
        self.live = self.live | {"trained": step}

    def _train_short_of_the_end(self) -> None:
        """After the last step the tables are dropped, which would cancel background work."""
        self.train(1)
        if self.live["trained"] == LAST_STEP:
            self.train(1)

    def _commit_after(
        self,
        stage: str,
        work: Callable[[], object] = lambda: None,
        steps: int = 0,
        keep: str | None = None,
    ) -> None:
        """`work` trains for `steps` steps."""
        label = self.rng.randrange(1, 10**6) if keep or self.rng.random() < 0.7 else None
        new = self.live | {"label": label or self.live["label"]}
        new["trained"] += steps
        kept = self.ledger["kept"] | ({keep: new} if keep else {})
        with self.stage(stage, latest=new, explicit=new, kept=kept):
            work()
            self.trainer.store.commit(label, extra_for(label), keep=keep)
            self.live = new

    def _prepare_snapshot(self) -> bool:
        """Commit a base, for a death to fall back to. Returns whether the next is a delta."""
        self._opened()
        if not self.live["base"]:
            self.snapshot()
            self.commit()
        self._train_short_of_the_end()
        return self.rng.random() < 0.5

    def _start_snapshot(self, *, delta: bool, **options: Any) -> Any:
        folder = self.site / "snapshots"
        base = folder / self.live["base"] if delta else None
        return self.trainer.store.snapshot(folder / self._next_snapshot, base=base, **options)

    @contextlib.contextmanager
    def _snapshot_stage(self, stage: str, saved: Moment) -> Iterator[None]:
        base = {"base": (name := self._next_snapshot)}
        with self.stage(stage, snapshots=self.ledger["snapshots"] | {name: saved | base}):
            yield
            self.live = self.live | base

    @property
    def _next_snapshot(self) -> str:
        return f"{len(self.ledger['snapshots']):03}"

    def _restore(self, store: Any, name: str) -> None:
        saved = self.ledger["snapshots"][name]
        if saved["imported"] is None and self.live["imported"] is not None:
            store.drop("imported")  # a restore would leave it
            self.live = self.live | {"imported": None}
        with self.stage("restore"):
            store.restore(self.site / "snapshots" / name)
            self.live = saved

    def _import(self, store: Any, version: int) -> Moment:
        how = {self.rng.choice(["merge", "replace"]): True}
        tools.import_table(self._reference.file(version), store, table="imported", **how)
        return self.live | {"imported": version}


@contextlib.contextmanager
def _awaiting(future: Future) -> Iterator[None]:
    """The work ends with the block, even if that fails, and its own failure is raised too."""
    try:
        yield
    finally:
        future.result()
