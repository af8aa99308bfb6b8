"""The announced ids that a table does not have in memory, and what it knows of each.

An id is here with the ticket of the read that will fetch it, or with `ABSENT` if that read found
nothing. Any write of the id to the disk tier takes it out, and a read's result counts only for the
ids that still hold its ticket. So a stale copy never replaces a newer record.

Forgetting is always safe. Each change takes the entries away and puts them back when it is done,
so one that is cut short forgets them all.
"""

import numpy as np

from emberstore._base.record import Bools, Ints
from emberstore.cache.arena import MAX_RECORDS, Arena, slot_bytes
from emberstore.tiers.prefetcher import Share

NO_TICKET, ABSENT = 0, -1
_ENTRY = np.dtype([("id", "i8"), ("ticket", "i8"), ("sightings", "i4"), ("renewed", "i4")])
_ID_BYTES = slot_bytes(_ENTRY.itemsize) + 8  # it is in its fetch too


class Awaited:
    def __init__(self, share: Share, family: str) -> None:
        self._share, self._family = share, family
        self._entries: Arena | None = None

    def __len__(self) -> int:
        return self._entries.size if self._entries else 0

    def add(self, ids: Ints, sightings: Ints) -> Ints:
        """Note distinct ids. Returns those that are new, as far as there is room."""
        entries = self._take()
        slots = entries.find(ids)[0]
        known = np.flatnonzero(slots >= 0)
        entries.records["sightings"][slots[known]] += sightings[known]
        entries.records["renewed"][slots[known]] = True
        room = self._share.allowed(self._family) // _ID_BYTES - entries.size
        fresh = np.flatnonzero(slots < 0)[: max(0, room)]
        records = np.zeros(len(fresh), _ENTRY)
        records["id"], records["sightings"], records["renewed"] = ids[fresh], sightings[fresh], True
        entries.append(records, dirty=False)
        self._put_back(entries)
        return ids[fresh]

    def tickets(self, ids: Ints) -> Ints:
        if not (self._entries and self._entries.size):
            return np.full(len(ids), NO_TICKET)
        slots = self._entries.find(ids)[0]
        return np.where(slots >= 0, self._entries.records["ticket"][slots], NO_TICKET)

    def holding(self, ids: Ints, ticket: int) -> Ints:
        held: Ints = ids[self.tickets(ids) == ticket]
        return held

    def issue(self, ids: Ints, ticket: int) -> None:
        entries = self._take()
        slots = entries.find(ids)[0]
        entries.records["ticket"][slots[slots >= 0]] = ticket
        self._put_back(entries)

    def claim(self, ids: Ints, ticket: int) -> tuple[Bools, Ints]:
        """Which of these ids still hold the ticket, and their sightings. They are forgotten."""
        entries = self._take()
        slots = entries.find(ids)[0]
        holding = slots >= 0
        holding[holding] = entries.records["ticket"][slots[holding]] == ticket
        slots = slots[holding]
        sightings = entries.records["sightings"][slots].astype(np.int64)
        entries.remove(slots)
        self._put_back(entries)
        return holding, sightings

    def forget(self, ids: Ints) -> None:
        if len(self):
            entries = self._take()
            slots = entries.find(ids)[0]
            entries.remove(slots[slots >= 0])
            self._put_back(entries)

    def age(self) -> None:
        """Forget the ids that were not announced since the last call."""
        entries = self._take()
        entries.remove(np.flatnonzero(entries.records["renewed"][: entries.size] == 0))
        entries.records["renewed"][: entries.size] = False
        self._put_back(entries)

    def _take(self) -> Arena:
        entries, self._entries = self._entries, None
        return entries or Arena(_ENTRY, MAX_RECORDS, huge_pages=False)

    def _put_back(self, entries: Arena) -> None:
        entries.release_spare()
        self._share.hold(self._family, entries.size * _ID_BYTES)
        self._entries = entries
