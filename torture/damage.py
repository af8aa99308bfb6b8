"""One file of a store or a snapshot is harmed, before or during a use of it.

Each step of the use must then give the answer that it gives without harm, or CorruptionError.
"""

import contextlib
import itertools
import logging
import os
import random
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import emberstore as es
from emberstore.tiers.disk.live_files import footer_entry
from torture import trials
from torture.damaging import harms, specimens, watched
from torture.damaging.uses import USES, Scene, Step, Use, state_of
from torture.trials import Broken, require

_LIVE_COMMITS = 3  # the specimen's; the next is unfinished


class Reference(NamedTuple):
    """A use without harm."""

    answers: list[object]
    durable: list[object]  # what a reopening finds before each step, and after the last
    ticks: int


class Bench:
    def __init__(self, folder: Path) -> None:
        self.specimens, self.place = folder / "specimens", folder / "trial"
        self.specimens.mkdir()
        specimens.build(self.specimens)
        self._references: dict[tuple[str, str], Reference] = {}

    def trial(self, use: Use, rng: random.Random) -> str:
        ticks = self._reference(use).ticks
        return self.attempt(use, rng.choice([0, rng.randrange(ticks)]), partial(self._harm, rng))

    def attempt(self, use: Use, moment: int, inflict: Callable[[Path], harms.Harm]) -> str:
        """`inflict` is called at the tick numbered `moment`, with the folder to harm."""
        reference, ticks, done = self._reference(use), itertools.count(), []

        def tick(*_: object) -> None:
            if next(ticks) == moment:
                scene.wait_for_merges()
                done.append(inflict(self.place / use.harmed))

        scene = self._set_up(use, tick)
        try:
            refused = self._follow(use, scene, reference)
            if use.name == "verify" and not refused:
                require(not any(map(self._matters, done[0].paths)), "verify found nothing")
        except Exception as error:
            story = f"at tick {moment}, {done[0].story}" if done else "before any harm"
            raise Broken(f"{use.name} of a {use.harmed}, {story}: {error!r}") from error
        return f"{use.harmed}: {done[0].kind}: {'CorruptionError' if refused else 'right answers'}"

    def _follow(self, use: Use, scene: Scene, reference: Reference) -> bool:
        """Returns whether any step was refused."""
        refused, durable = False, reference.durable[-1:]
        with scene.cleanup:
            for number, step in enumerate(use.steps):
                scene.tick()
                try:
                    answer = self._take(step, use, scene)
                except es.CorruptionError:
                    refused = True
                    if step.changes:
                        durable = reference.durable[number : number + 2]
                        break
                else:
                    require(answer == reference.answers[number], f"{step.name} gave a wrong answer")
        if use.writes:
            try:
                require(self._durable(use) in durable, "it reopens in a wrong state")
            except es.CorruptionError:
                require(use.harmed == "store", "damage to a snapshot has damaged the store")
                refused = True
        return refused

    def _take(self, step: Step, use: Use, scene: Scene) -> object:
        """A refused open leaves every live file as it was, and a refused restore every table."""
        observers: dict[str, Callable[[], object]] = {
            "open": self._live_files,
            "restore": lambda: state_of(scene.store),
        }
        observe = observers.get(step.name, lambda: None)
        before = observe()
        try:
            return step.call(scene)
        except es.CorruptionError:
            # Deltas that change between their check and their use make the store refuse all calls.
            with contextlib.suppress(es.CorruptionError):
                require(observe() == before, f"the refused {step.name} changed something")
            raise

    def _reference(self, use: Use) -> Reference:
        if (use.name, use.harmed) not in self._references:
            ticks = itertools.count()
            scene = self._set_up(use, lambda *_: next(ticks))  # type: ignore[arg-type]
            answers, durable = [], [self._durable(use)]
            with scene.cleanup:
                for step in use.steps:
                    scene.tick()
                    answers.append(step.call(scene))
                    durable.append(self._durable(use) if step.changes else durable[-1])
            self._references[use.name, use.harmed] = Reference(answers, durable, next(ticks))
        return self._references[use.name, use.harmed]

    def _set_up(self, use: Use, tick: Callable[..., None]) -> Scene:
        shutil.rmtree(self.place, ignore_errors=True)
        for name in {use.harmed, use.writes or use.harmed}:
            specimens.copy(self.specimens / name, self.place / name)
        return Scene(self.place, tick)

    def _durable(self, use: Use) -> object:
        if use.writes is None:
            return None
        with es.Store(self.place / use.writes, read_only=True) as store:
            return state_of(store), store["twins"].lookup(specimens.TWIN_IDS).tobytes()

    def _harm(self, rng: random.Random, folder: Path) -> harms.Harm:
        older = self.specimens / ("older" if folder.name == "store" else "chain")
        donors = [p for p in sorted(older.rglob("*")) if p.is_file()]
        while True:
            with contextlib.suppress(FileNotFoundError):  # a merge has just removed the victim
                # Without its own folder there is no snapshot to speak of, which is another error.
                paths = (p for p in sorted(folder.rglob("*")) if p != folder / "2")
                return harms.inflict(rng, [*filter(_is_finished, paths)], donors)

    def _live_files(self) -> dict[Path, int]:
        files = (path for path in self.place.rglob("*") if path.is_file() and self._matters(path))
        return {path: zlib.crc32(path.read_bytes()) for path in files}

    def _matters(self, path: Path) -> bool:
        """Whether it is more than what a kill leaves behind."""
        harmed, first, *rest = path.relative_to(self.place).parts
        if first == "commits" and rest:
            return int(rest[0]) <= _LIVE_COMMITS and path.name != "published"
        return harmed == "chain" or first in ("commits", "emberstore.head")


def _is_finished(path: Path) -> bool:
    """A merge may have begun since the wait for the last one."""
    try:
        return path.suffix != ".sst" or bool(footer_entry(path))
    except (es.CorruptionError, FileNotFoundError):
        return False


def _has_direct_io(folder: Path) -> bool:
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (AttributeError, OSError):
        return False
    return True


def each_trial(folder: Path, count: int, seed: int) -> Iterator[watched.Trial]:
    logging.getLogger("emberstore").setLevel(logging.ERROR)  # a sweep takes most of a table
    bench = Bench(folder)
    uses = [use for use in USES if use.name != "direct reader" or _has_direct_io(folder)]
    for number, use in zip(range(count), itertools.cycle(uses)):
        rng = random.Random(f"{seed}/{number}")
        yield watched.Trial(f"trial {number} ({use.name})", partial(bench.trial, use, rng))


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Flip, cut, remove, swap or put back one file: right answers, or CorruptionError."""
    return watched.in_child(each_trial, folder, count, seed)


if __name__ == "__main__":
    trials.main(run, count=3000, unit="harmed files")
