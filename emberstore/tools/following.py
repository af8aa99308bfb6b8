"""`emberstore follow`: a store that is opened only to be kept at a feed's newest link."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from emberstore._base import checks, places
from emberstore.errors import StorageError
from emberstore.store import feeds, following
from emberstore.store.lag import FollowStatus
from emberstore.store.store import Store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pulled(FollowStatus):
    """How one try went."""

    changed: bool  # whether it made a commit
    link: int | None  # the number of the link that is committed
    step: int | None


def follow(
    uri: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    every: float = 5.0,
    once: bool = False,
    stop: threading.Event | None = None,
    storage_options: Mapping[str, Any] | None = None,
    report: Callable[[Pulled], object] | None = None,
) -> None:
    """Open or make a store, and pull into it until `stop` is set.

    `uri`, `every` and `storage_options` are as for `emberstore.follow`. `report` is given a
    `Pulled` after each try. With `once` there is one try, and a failure raises.
    """
    folder, feed = checks.path("store", store), places.name_of("uri", uri)
    once, every = checks.flag("once", once), following.checked_pause(every)
    with contextlib.suppress(StorageError):  # wrong arguments must not leave a new store behind
        places.place_at("uri", uri, storage_options)
    with contextlib.ExitStack() as stack:
        opened = Store(folder)
        stack.callback(opened.close, commit=False)
        session = opened._session
        last = session.engine().origin.number

        def tell(status: FollowStatus) -> None:
            nonlocal last
            commit, mark = session.newest.engine.origin, feeds.committed_mark(session, feed)
            changed, last = commit.number != last, commit.number
            if report:
                link = mark.link if mark else None
                report(Pulled(changed=changed, link=link, step=commit.step, **vars(status)))

        if once:
            opened.pull(uri, storage_options=storage_options)
            tell(session.following.status or FollowStatus())
        else:
            following.follow(
                opened,
                uri,
                every=every,
                stop=stop or threading.Event(),
                storage_options=storage_options,
                report=tell,
            )
