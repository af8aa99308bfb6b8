"""What a store knows of its pulls: how they went, and how far behind their feed it is."""

from dataclasses import dataclass

from emberstore._base.places import Place
from emberstore.format.feed import FeedHead, FeedLink
from emberstore.format.manifest import FeedMark


@dataclass(frozen=True)
class FollowStatus:
    """The lag is as of the last time that the feed's head could be read, and 0 before that."""

    pulls: int = 0  # all tries, also those that failed or found nothing new
    failed_pulls: int = 0
    lag_links: int = 0  # links since the one that the store has; without one, the newest chain's
    lag_secs: float = 0.0  # from that link's time to the newest one's; without one, to the present
    error: str | None = None  # why the last try failed, if it did


class Following:
    def __init__(self) -> None:
        self.status: FollowStatus | None = None  # None until the first pull has ended
        self.head: FeedHead | None = None  # as the pull under way has read it
        self._link: tuple[Place, FeedLink] | None = None

    def link(self, place: Place, head: FeedHead) -> FeedLink:
        """The newest link. It is kept, so that a look at a feed that has not moved is one read."""
        if not self._link or (self._link[0], self._link[1].manifest.id) != (place, head.id):
            self._link = place, FeedLink(place, head.number, head.id)
        return self._link[1]

    def note_success(self) -> None:
        former = self.status or FollowStatus()
        self.head, self.status = None, FollowStatus(former.pulls + 1, former.failed_pulls)

    def note_failure(self, error: Exception, mark: FeedMark | None, now: int) -> None:
        """`mark` is the link of this feed in the commit that is served."""
        former, head = self.status or FollowStatus(), self.head
        links, secs = former.lag_links, former.lag_secs
        if head:
            # A feed that was begun anew may have lower numbers than the store's link.
            since = mark.link if mark and mark.link <= head.number else head.starts[-1] - 1
            links = head.number - since
            secs = float(max(0, head.time - mark.time if mark else now - head.time))
        cause = f"{type(error).__name__}: {error}"
        self.head = self._link = None
        self.status = FollowStatus(former.pulls + 1, former.failed_pulls + 1, links, secs, cause)
