"""Victims that are the ranks of a sharded store, joined by gloo over loopback."""

import contextlib
import datetime
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import emberstore as es
from torture.crashing.victims import PATIENCE_SECS, Say, Victim

rank, world_size = 0, 1  # of this process
_MOST_GRACE_SECS = 0.3


def open_store(path: Any, **options: Any) -> es.Store:
    if world_size == 1:
        return es.Store(path, **options)
    from emberstore.distributed import ShardedStore

    return ShardedStore(path, **options)


class Ranks:
    """As a `Victim`, for children that all run `work` and so all say the same things in turn."""

    def __init__(self, size: int, work: Callable[[Say], object]) -> None:
        with contextlib.ExitStack() as stack:
            if size > 1:
                import emberstore.distributed  # noqa: F401 (or each child would import torch)

                meeting = f"{stack.enter_context(tempfile.TemporaryDirectory())}/meeting"
                works = [partial(_as_rank, n, size, meeting, work) for n in range(size)]
            self.victims = [stack.enter_context(Victim(w)) for w in (works if size > 1 else [work])]
            self._stack = stack.pop_all()

    def hear(self) -> Any:
        return [victim.hear() for victim in self.victims][0]  # noqa: RUF015 (all must be heard)

    def hear_the_rest(self) -> list[Any]:
        """From the rank that got furthest, since what it has finished is promised for all."""
        return max((victim.hear_the_rest() for victim in self.victims), key=len)

    def kill(self, rng: random.Random) -> None:
        """Any rank dies first. The others die with it, or go on without it for a while."""
        first, *others = rng.sample(self.victims, len(self.victims))
        first.signal(signal.SIGKILL)
        for victim in others:
            time.sleep(rng.choice([0, 1, 1]) * rng.uniform(0, _MOST_GRACE_SECS))
            victim.signal(signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def on_each(size: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each rank's result."""
    with Ranks(size, lambda say: say([function(*arguments)])) as ranks:
        heard = [victim.hear_the_rest() for victim in ranks.victims]
    return [said[0][0] for said in heard]


def _as_rank(number: int, size: int, meeting: str, work: Callable[[Say], object], say: Say) -> None:
    import torch.distributed as dist

    from emberstore.distributed import PeerError

    global rank, world_size
    rank, world_size = number, size
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=PATIENCE_SECS)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, size, rank)
    with contextlib.suppress(PeerError):  # Any other error of a survivor is a fault.
        work(say)
        with contextlib.suppress(RuntimeError):  # No rank may leave while another still listens.
            dist.barrier()
