"""The ids of a batch that have no row, and how each comes by a row or a counter."""

from typing import NamedTuple

import numpy as np

from emberstore._base.record import HEADER, NEW_BIT, Bools, Ints, Records, select
from emberstore.cache.batch import Batch
from emberstore.tiers.residency import Residency
from emberstore.tiers.rules import TableRules


class Newcomers(NamedTuple):
    positions: Ints  # among the batch's distinct ids
    headers: Records  # their counters, or new headers
    counter_slots: Ints


class Verdict(NamedTuple):
    """What the rules make of the newcomers. Reaching it changes nothing."""

    newcomers: Newcomers
    admitted: Bools
    rows: Records  # one for each that is admitted


def rowless(tiers: Residency, batch: Batch, slots: Ints) -> Ints:
    """Where in the batch the ids are that could have a row and do not."""
    positions, padding = (slots < 0).nonzero()[0], tiers.state.settings.padding_id
    return positions if padding is None else positions[batch.distinct[positions] != padding]


def at(tiers: Residency, batch: Batch, positions: Ints, now: int) -> Newcomers:
    ids = batch.distinct[positions]
    headers = np.zeros(len(ids), HEADER)
    headers["id"], headers["last_seen"] = ids, now
    headers["stamp"] = tiers.state.change << 1 | NEW_BIT
    counter_slots, uncounted = tiers.counters.find(ids)
    if uncounted < len(ids):
        counted = counter_slots >= 0
        headers[counted] = tiers.counters.take(counter_slots[counted])
    return Newcomers(positions, headers, counter_slots)


def judge(rules: TableRules, batch: Batch, newcomers: Newcomers, now: int) -> Verdict:
    sightings = batch.sightings[newcomers.positions]
    admitted = rules.admitted(newcomers.headers, sightings, now)
    rows = rules.new_rows(select(newcomers.headers, admitted), sightings[admitted], now)
    return Verdict(newcomers, admitted, rows)


def admit(tiers: Residency, batch: Batch, slots: Ints, verdict: Verdict, now: int) -> None:
    """Give the newcomers rows or counters, and fill in their `slots`."""
    (positions, headers, counter_slots), admitted, rows = verdict
    if not admitted.all():
        waiting = ~admitted
        sightings = batch.sightings[positions[waiting]]
        _keep_waiting(tiers, select(headers, waiting), counter_slots[waiting], sightings, now)
    slots[positions[admitted]] = add_rows(tiers, rows, counter_slots[admitted], now)


def add_rows(tiers: Residency, rows: Records, counter_slots: Ints, now: int) -> Ints:
    """Add rows in place of their counters, and return their slots."""
    state, slots = tiers.state, tiers.rows.append(rows, dirty=True)
    if len(rows):
        replaced = counter_slots[counter_slots >= 0]
        tiers.counters.remove(replaced)
        state.rows += len(rows)
        state.waiting -= len(replaced)
        state.oldest_seen = min(state.oldest_seen, now)
    return slots


def _keep_waiting(
    tiers: Residency, headers: Records, slots: Ints, sightings: Ints, now: int
) -> None:
    state, first_time = tiers.state, slots < 0
    slots[first_time] = tiers.counters.append(select(headers, first_time), dirty=True)
    state.waiting += int(first_time.sum())
    state.oldest_seen = min(state.oldest_seen, now)
    tiers.mark_used(tiers.counters, slots, sightings, now)
