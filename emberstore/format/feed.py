"""A feed: numbered snapshots, called links, and a small file that names the newest.

    emberstore.feed          the head
    emberstore.feed.spare    the same again
    link-000000000012/       a snapshot; if it is a delta, its base is the link before

A link is written in its place, and counts only once a head names it. Outside object storage a file
cannot be replaced at once without a rename, so the two heads are written one after the other and
one of them is always whole. Only numbers and plain file names lead to files.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from emberstore._base import checks
from emberstore._base.files import FileEntry
from emberstore._base.places import Place
from emberstore.errors import CorruptionError, NotAStoreError
from emberstore.format import envelope
from emberstore.format.shards import Shard
from emberstore.format.snapshot.history import History, table_under
from emberstore.format.snapshot.manifest import MANIFEST, Manifest
from emberstore.format.snapshot.reader import SnapshotFiles

HEADS = "emberstore.feed", "emberstore.feed.spare"
KEPT_CHAINS = 2  # a follower that is reading a chain can finish while the next is written
_MAX_HEAD_BYTES = 1 << 16
_MAX_NUMBER = 10**12 - 1
_LINK = re.compile(r"link-([0-9]{12})(?:/|$)")
_LINKS_PER_LISTING = 256  # object storage lists about so many links' files in one request


def folder_of(number: int) -> str:
    return f"link-{number:012}"


@dataclass(frozen=True)
class FeedHead:
    KIND: ClassVar[str] = "emberstore.feed"

    number: int  # of the newest link
    id: str  # that snapshot's
    time: int  # that snapshot's
    starts: tuple[int, ...]  # the first link of each chain that is kept, from the oldest on
    base_bytes: int  # of the newest chain's first link
    delta_bytes: int  # of its other links together
    chosen: tuple[str, ...] | None  # the argument `tables`, sorted

    def to_data(self) -> dict[str, Any]:
        return {"version": 2, **vars(self)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        number, chosen = checks.integer("number", data["number"], 1, _MAX_NUMBER), data["chosen"]
        starts = tuple(checks.integer("a start", start, 1, number) for start in data["starts"])
        if not starts or list(starts) != sorted(starts):
            raise ValueError("its chains are not in order")
        return cls(
            number,
            checks.name("id", data["id"]),
            checks.integer("time", data["time"]),
            starts,
            checks.integer("base_bytes", data["base_bytes"], 0),
            checks.integer("delta_bytes", data["delta_bytes"], 0),
            None if chosen is None else tuple(checks.name("a table", name) for name in chosen),
        )


class FeedLink(SnapshotFiles):
    def __init__(self, place: Place, number: int, expected_id: str) -> None:
        self.number, self._place, self._folder = number, place, folder_of(number)
        self.where = f"{place.name}/{self._folder}"
        source = f"{self.where}/{MANIFEST}"
        data = place.read(f"{self._folder}/{MANIFEST}", envelope.MAX_BYTES)
        if data is None:
            raise CorruptionError(f"{source} is missing")
        self.manifest = envelope.unseal(data, source, Manifest.KIND, Manifest.from_data)
        if self.manifest.id != expected_id:
            raise CorruptionError(f"{self.where} is not the link with id {expected_id}")

    def read(self, file: FileEntry) -> bytes:
        return self._place.read_listed(self._folder, file)


class FeedChain:
    """A link and those before it, which are opened only as far back as a history needs them."""

    def __init__(self, place: Place, newest: FeedLink) -> None:
        self._place, self._links = place, [newest]

    def history(self, name: str, held: str | None, shard: Shard) -> History:
        """As `Chain.history`, but a table that holds the newest link needs nothing at all."""
        newest, length = self._links[0].manifest, 0
        info = newest.tables[name].info
        while held != newest.id:
            if length == len(self._links):
                delta = self._links[-1]
                assert delta.manifest.base is not None
                self._links.append(FeedLink(self._place, delta.number - 1, delta.manifest.base.id))
            link, length = self._links[length], length + 1
            table, base = table_under(newest, link, name), link.manifest.base
            if table.whole or (base and base.id == held):
                return History(info, self._links[:length], table.whole, shard)
        return History(info, [], False, shard)


def read_head(place: Place) -> FeedHead:
    return _first_whole_head(place)[0]


def _first_whole_head(place: Place) -> tuple[FeedHead, str]:
    damage = None
    for name in HEADS:
        try:
            if (data := place.read(name, _MAX_HEAD_BYTES)) is not None:
                source = f"{place.name}/{name}"
                return envelope.unseal(data, source, FeedHead.KIND, FeedHead.from_data), name
        except CorruptionError as error:
            damage = damage or str(error)
    if damage:
        raise CorruptionError(damage)
    raise NotAStoreError(f"there is no feed at {place.name}, or nothing is published there yet")


class Tip(NamedTuple):
    """What a publisher finds in a feed."""

    number: int  # of the next link
    starts: tuple[int, ...]
    head: FeedHead | None = None
    head_file: str = HEADS[0]  # the one that was read, which must stay whole until the other is
    newest: Manifest | None = None
    intact: bool = False  # whether the newest chain can bear a delta, as far as is known
    listed: frozenset[int] | None = None  # the links that are there, unless it was not listed

    @classmethod
    def find(cls, place: Place) -> "Tip":
        try:
            head, head_file = _first_whole_head(place)
        except (NotAStoreError, CorruptionError):
            return cls._without_head(place)
        tip = cls(head.number + 1, head.starts, head, head_file)
        try:
            tip = tip._replace(newest=FeedLink(place, head.number, head.id).manifest, intact=True)
        except CorruptionError:
            return tip
        # A long feed is listed less often, so that the cost of a link does not follow its length.
        if head.number % (1 + (head.number - head.starts[0]) // _LINKS_PER_LISTING):
            return tip
        sizes = _bytes_by_link(place)
        found = sum(size for n, size in sizes.items() if head.starts[-1] <= n <= head.number)
        intact = found == head.base_bytes + head.delta_bytes
        return tip._replace(intact=intact, listed=frozenset(sizes))

    @classmethod
    def _without_head(cls, place: Place) -> "Tip":
        """The feed is new, its first link was cut short, or its heads are lost."""
        names = {name for name in place.entries() if not name.startswith(".")}
        numbers = {name: int(link[1]) for name in names if (link := _LINK.match(name))}
        if others := names - {*numbers, *HEADS, "lost+found"}:
            raise NotAStoreError(
                f"{place.name} is not a feed: it holds other files, such as {min(others)!r}. "
                "Choose a new or empty folder"
            )
        listed = frozenset(numbers.values()) - {0}
        return cls(max(listed, default=0) + 1, tuple(sorted(listed)[:1]), listed=listed)

    @property
    def takes_delta(self) -> bool:
        return bool(self.head and self.intact and self.head.delta_bytes <= self.head.base_bytes)

    def clear_next(self, place: Place) -> None:
        """Remove what a publisher that was stopped has left of the next link."""
        if self.listed is None or self.number in self.listed:
            place.remove([folder_of(self.number)])

    def advance(
        self, place: Place, link: Manifest, size_bytes: int, chosen: tuple[str, ...] | None
    ) -> FeedHead:
        """Name the next link, which is whole."""
        starts = (*self.starts, self.number)[-KEPT_CHAINS:]
        head = FeedHead(self.number, link.id, link.time, starts, size_bytes, 0, chosen)
        if link.base:
            assert self.head is not None
            head = dataclasses.replace(
                head,
                starts=self.starts,
                base_bytes=self.head.base_bytes,
                delta_bytes=self.head.delta_bytes + size_bytes,
            )
        for name in sorted(HEADS, key=self.head_file.__eq__):
            place.write(name, envelope.seal(FeedHead.KIND, head.to_data()))
        return head

    def prune(self, place: Place, head: FeedHead) -> None:
        """Remove the links before the kept chains, also those that an earlier try has left."""
        listed = self.listed
        if listed is None and head.starts != self.starts:
            listed = frozenset(_bytes_by_link(place))
        if old := sorted(number for number in listed or () if number < head.starts[0]):
            place.remove(map(folder_of, old))


def _bytes_by_link(place: Place) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for name, size in place.sizes().items():
        if link := _LINK.match(name):
            ours = name.endswith((".arrow", ".msgpack"))  # a file browser may add its own
            sizes[int(link[1])] = sizes.get(int(link[1]), 0) + ours * size
    return sizes
