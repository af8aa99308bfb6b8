"""SIGKILL at random moments of every stage. Each victim begins with what the last one left."""

import random
import shutil
from collections import Counter
from pathlib import Path

from torture import trials
from torture.crashing import victims
from torture.crashing.ledger import Auditor
from torture.crashing.reference import Reference
from torture.crashing.sniper import Sniper, stages_for


def run(folder: Path, count: int, seed: int) -> Counter[str]:
    """Kill a writer or its ranks, and check that its store opens at exactly a commit."""
    sharded = count // 4
    return on_ranks(folder, count - sharded, seed, 1) + on_ranks(folder, sharded, seed, 2)


def on_ranks(folder: Path, count: int, seed: int, world_size: int) -> Counter[str]:
    return victims.in_new_process("torture.kills:kill_repeatedly", folder, count, seed, world_size)


def kill_repeatedly(folder: Path, count: int, seed: int, world_size: int) -> Counter[str]:
    rng, site, outcomes = random.Random(seed), folder / "site", Counter()
    reference, sniper, aims = Reference.make(world_size), Sniper(rng), []
    later, kind = stages_for(world_size)[1:], f"{world_size} ranks: " if world_size > 1 else ""
    for trial in range(count):
        if not aims:
            shutil.rmtree(site, ignore_errors=True)
            site.mkdir()
            auditor = Auditor(site, reference)
            aims = [*rng.choices(later, k=6), *rng.sample(later, len(later)), "create"]
        aim = aims.pop()
        with victims.noting(f"{kind}trial {trial}, aimed at {aim}"):
            death = sniper.kill(auditor, aim)
            auditor.settle(death.before, death.after)
        outcomes[kind + death.describe(auditor.ledger)] += 1
    return outcomes


if __name__ == "__main__":
    trials.main(run, count=1000, unit="kills")
