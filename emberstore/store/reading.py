"""The lookups of a read-only store, which many threads can make at once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from emberstore._base.interrupts import whole_call
from emberstore.store import multi_table
from emberstore.store.multi_table import TableCall
from emberstore.store.session import Session
from emberstore.tiers import shared
from emberstore.tiers.table import Lookup

Reads: TypeAlias = tuple[list[TableCall], list[Lookup]]


def lookup(session: Session, ids: Mapping[str, Any]) -> Reads:
    """`Store.lookup`. The lease keeps it on one commit, while it takes one lock at a time."""
    multi_table.require_mapping("ids", ids)
    session.check_caller()
    locks = session.locks
    with whole_call():
        lease = session.lease_in_use()
        with locks.lookups.share():
            engine = session.engine(lease=lease)
            multi_table.require_tables(engine, ids)
            calls = [multi_table.checked_lookup(engine.tables[name], ids[name]) for name in ids]
            if not calls:
                return [], []
            begun = multi_table.each(
                calls, lambda _, c: shared.attempt(c.table, c.ids, c.bags, c.grouped), locked=False
            )
        reads = []
        for call, outcome in zip(calls, begun, strict=True):
            with locks.of_table(call.table.state.name):
                session.engine(lease=lease)  # the store may have closed since
                reads.append(shared.finish(call.table, call.ids, call.bags, call.grouped, outcome))
    return calls, reads
