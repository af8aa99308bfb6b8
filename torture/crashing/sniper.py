"""SIGKILL at a random moment of a chosen stage."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torture.crashing.job import SHARDED_STAGES, STAGES, Job
from torture.crashing.ledger import Auditor, Ledger
from torture.crashing.ranks import Ranks
from torture.crashing.victims import Say, Victim
from torture.trials import require

_OPENING = ("create", "open")  # which one it is depends on what the last victim left


def stages_for(world_size: int) -> tuple[str, ...]:
    return STAGES if world_size == 1 else SHARDED_STAGES


class Death(NamedTuple):
    stage: str  # where it landed, which is not always where it was aimed
    before: Ledger
    after: Ledger

    def describe(self, settled: Ledger) -> str:
        if self.before == self.after:
            return self.stage
        return f"{self.stage}, which {'had' if settled == self.after else 'had not'} taken effect"


class Sniper:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._secs = dict.fromkeys(STAGES, 0.02)  # how long each has been taking
        self._timings = Counter[str]()

    def kill(self, auditor: Auditor, stage: str) -> Death:
        seed, rng = self._rng.getrandbits(32), self._rng
        opening = stage in _OPENING
        wanted = _OPENING if opening else (stage,)
        size = auditor.reference.world_size
        earlier = [] if opening else rng.choices(stages_for(size)[2:], k=rng.randrange(2))

        def work(say: Say) -> None:
            job = Job(auditor, seed, say)
            for name in earlier:
                job.run(name)
            say({"aim": True})
            job.run(stage)
            while True:
                job.train()

        with Ranks(size, work) as victim:
            heard = []
            while {"aim": True} not in heard or heard[-1].get("begins") not in wanted:
                heard.append(victim.hear())
                require(heard[-1], "a victim ended before it was killed")
            time.sleep(rng.uniform(0, 1.1 * self._secs[stage]))
            victim.kill(rng)
            heard += victim.hear_the_rest()
        for said in heard:
            if ended := said.get("ends"):
                self._timings[ended] += 1
                weight = 1 / min(self._timings[ended], 3)
                self._secs[ended] += weight * (said["secs"] - self._secs[ended])
        last = heard[-1]
        if last.get("begins") == stage:  # it had longer to go, and the mean must not forget that
            self._secs[stage] *= 1.05 if self._timings[stage] else 2
        return Death(last.get("begins", "between stages"), last["before"], last["after"])

    def kill_at_end(
        self, auditor: Auditor, stage: str, first: Callable[[], None] = lambda: None
    ) -> Death:
        """The moment that the stage returns. The victim calls `first` before all else."""
        seed = self._rng.getrandbits(32)

        def work(say: Say) -> None:
            first()
            job = Job(auditor, seed, say)
            job.run(stage)
            os.kill(os.getpid(), signal.SIGKILL)

        with Victim(work) as victim:
            last = victim.hear_the_rest()[-1]
        return Death(f"just after {last['ends']}", last["before"], last["after"])
