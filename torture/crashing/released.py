"""The first write to a store of release 0.1.0, and what the plain model says that it holds."""

import shutil
from pathlib import Path

import emberstore as es
from emberstore._base.files import sync
from tests.released import history
from tests.released.support import assert_at_step
from tests.support import files_in
from torture.trials import require

_ORIGINAL = Path(history.__file__).with_name("0.1.0")
OLD_STEP, NEW_STEP = 4, 5  # the last that the release saved, and the one that the write adds


def copy_to(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(_ORIGINAL / "store", folder)
    for path in (*folder.rglob("*"), folder, folder.parent):
        sync(path)


def write(folder: Path, *, compact: bool) -> None:
    store = es.Store(folder, clock=lambda: history.time_of(NEW_STEP))
    try:
        for name in history.TABLES:
            history.play(NEW_STEP, store[name])
        if compact:
            store.compact()
        store.commit(NEW_STEP)
    finally:
        store.close(commit=False)


def checked_step(folder: Path, scratch: Path) -> int:
    """Check every commit and the base of deltas, and say which step the store is at."""
    copy = shutil.copytree(folder, scratch / "released")
    with es.Store(copy, read_only=True) as reader:
        step = NEW_STEP if reader.step == NEW_STEP else OLD_STEP
        _require_step(reader, step)
    if step == OLD_STEP:
        whole = files_in(_ORIGINAL / "store").items() <= files_in(folder).items()
        require(whole, "the release's files changed without a commit")
    with es.Store(copy) as store:
        _require_step(store, step)
        store.snapshot(scratch / "released-delta", base=_ORIGINAL / "snapshots/3", track=False)
        store.rollback()
        _require_step(store, step if step == NEW_STEP else 3)
        store.rollback("first")
        _require_step(store, 1)
        store.restore(scratch / "released-delta")
        _require_step(store, step)
        store.close(commit=False)
    return step


def _require_step(store: es.Store, step: int) -> None:
    for name in history.TABLES:
        assert_at_step(store[name], step)
    if step > 1:
        vectors = store["words"].lookup(es.hash_ids(list(history.WORDS)), train=False)
        require(vectors.tolist() == list(history.WORDS.values()), "the words' rows are wrong")
        require(store.extra == history.EXTRA, "the extra is wrong")
