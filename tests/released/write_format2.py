"""Write files that need version 2 of the formats, which every later version must open.

    python -m tests.released.write_format2

Never write them again once a release has had that version.
"""

import shutil
import tempfile
from pathlib import Path

import emberstore as es
from tests.released.history import NARROW_TABLES, RULES_OF_VERSION_2, play, time_of
from tests.support import Clock


def write(folder):
    """A full and a slim chain of steps 1 and 2, and the store at step 3, which follows both."""
    clock = Clock()
    with es.Store(folder / "store", clock=clock) as store:
        tables = [store.table(name, **settings) for name, settings in NARROW_TABLES.items()]
        for step in (1, 2, 3):
            clock.now = time_of(step)
            for table in tables:
                play(step, table)
            for chain, how in {"full": {}, "int8": {"with_state": False, "dtype": "int8"}}.items():
                base = folder / chain / "1" if step == 2 else None
                if step < 3:
                    store.snapshot(folder / chain / str(step), base=base, **how)
        store.snapshot(folder / "int4", with_state=False, dtype="int4", track=False)
        store.commit(step=3)
    with es.Store(folder / "server", clock=clock) as store:
        store.restore(folder / "int4")
        for name, (optimizer, _) in RULES_OF_VERSION_2.items():
            table = store.table(name, 2, optimizer=optimizer)
            table.assign([1], [[1, 2]])
            table.update([1], [[3, 4]])
        store.commit()
    write_words(folder / "words")


def write_words(folder):
    """Two chains, in which "deleted" goes and "second" comes, and a store that also has "third"."""
    clock = Clock(100)
    with es.Store(folder / "store", clock=clock) as store:
        table = store.table("t", 2, max_cold_secs=10)
        table.lookup(table.ids_of(["no row", "deleted", "größer"], "salt")[1:])
        for step, word in enumerate(["second", "third"], 1):
            for chain in ("full", "slim"):
                base = folder / chain / "1" if step == 2 else None
                store.snapshot(folder / chain / str(step), base=base, with_state=chain == "full")
            clock.now += 1
            table.delete(es.hash_ids("deleted", "salt"))
            table.ids_of(word, "salt")
        store.commit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.copytree(scratch, Path(__file__).parent / "format2")
