"""A loop that keeps a store at a feed's newest link, whatever goes wrong on the way."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any

from emberstore._base import checks, places
from emberstore.errors import ClosedError, EmberstoreError, StorageError
from emberstore.store import feeds
from emberstore.store.lag import FollowStatus
from emberstore.store.store import Store

__all__ = ["FollowStatus", "checked_pause", "follow"]


def checked_pause(every: object) -> float:
    return checks.real("every", every, at_least=0, at_most=86_400)


def follow(
    store: Store,
    uri: str | os.PathLike[str],
    *,
    every: float,
    stop: threading.Event,
    storage_options: Mapping[str, Any] | None = None,
    report: Callable[[FollowStatus], object] | None = None,
) -> None:
    """Pull, and again `every` so many seconds after each try, until `stop` is set.

    `uri` and `storage_options` are as for `Store.pull`. A pull that fails is logged, and the last
    commit stands. `report` is given the status after each try. Setting `stop` also abandons a pull
    that has yet to change a table. On a sharded store all ranks call this, and all return once any
    has its `stop` set.
    """
    every = checked_pause(every)
    session, coordinator, place = store._session, store._coordinator, None
    session.check_process()
    session.engine(writing=True, healthy=False)
    logged, feed = None, places.name_of("uri", uri)

    def check() -> None:
        if stop.is_set():
            raise CancelledError("the follower was stopped")

    while True:
        with store._collective("follow"):
            flags = [stop.is_set(), bool(session.engine(healthy=False).health.fault)]
            stopped, faulty = map(any, zip(*coordinator.gather(flags), strict=True))
        if stopped:
            return
        ready = False  # until then, only a StorageError can pass with time
        try:
            with feeds.counting(session, feed):
                with store._collective("follow"):  # some filesystems connect at once
                    place = place or places.place_at("uri", uri, storage_options)
                if faulty:  # a full disk, say, has cut a change short
                    store.rollback()
                ready = True
                feeds.pull(session, coordinator, place, check)
            logged = None
        except CancelledError:
            continue
        except Exception as error:
            if isinstance(error, ClosedError) or not (ready or isinstance(error, StorageError)):
                raise
            if logged != (logged := str(error)):
                unforeseen = not isinstance(error, EmberstoreError)
                logging.getLogger("emberstore").warning(
                    "a pull failed, and will be tried again: %s", error, exc_info=unforeseen
                )
        if report:
            report(session.following.status or FollowStatus())
        stop.wait(every)
