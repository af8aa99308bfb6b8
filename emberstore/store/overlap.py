"""An update that goes on after its caller has returned, while a model's device is still at work.

Its thread takes the tables' locks, the time and the rules' numbers before the caller goes on. So
every later call finds the update complete, and the result is that of the blocking call.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from emberstore._base.interrupts import deferred
from emberstore._base.threads import Background
from emberstore.errors import BackgroundError
from emberstore.store.multi_table import TableCall
from emberstore.tiers.table import TieredTable

Updates = Mapping[str, Any]  # as `Store.update` takes them


class Overlap:
    """`fetch` waits for the gradients. Unless `parallel`, the caller waits for the whole update."""

    def __init__(self, fetch: Callable[[], Updates], *, parallel: bool = True) -> None:
        self._fetch, self._parallel = fetch, parallel
        self._begun = SimpleQueue[BaseException | None]()
        self._is_released = False

    def start(self, update: Callable[[], None]) -> None:
        """Run `update`, which enters `released` once it holds its locks. Earlier errors raise."""
        with deferred:
            thread = Background(self._run, update)
            if not self._parallel:
                thread.wait()
            error = self._begun.get()
        if error:
            raise error

    @contextlib.contextmanager
    def released(
        self, tables: Sequence[TieredTable], check: Callable[[TieredTable, Any], TableCall]
    ) -> Iterator[list[TableCall]]:
        """Let the caller go on, and give each table's call. An error waits for the next one."""
        rules = [copy.copy(table.state.settings.optimizer) for table in tables]
        self._is_released = True
        self._begun.put(None)
        try:
            updates = self._fetch()
            yield [
                check(table, updates[table.state.name])._replace(optimizer=rule)
                for table, rule in zip(tables, rules, strict=True)
            ]
        except Exception as error:
            error.add_note(
                "This is from the last step, which ran with overlap=True. Its gradients are "
                "discarded, and the call that raises this has done nothing."
            )
            # Its frames would keep the store open, and views of the cache alive.
            shared = [copy.copy(error)]
            for table in tables:
                table.refusals = shared
            raise

    def _run(self, update: Callable[[], None]) -> None:
        try:
            update()
        except BaseException as error:
            if not self._is_released:
                self._begun.put(error)


def unheard(tables: Iterable[TieredTable], other: BackgroundError | None) -> BackgroundError | None:
    """For a commit or a close: any `other` failure, and the refusals that no call has raised."""
    causes = [cause for table in tables if table.refusals and (cause := table.take_refusal())]
    if not causes:
        return other
    error = BackgroundError(
        f"a step that ran with overlap=True was refused ({'; '.join(map(str, causes))}). "
        + (f"Also, {other}" if other else "The call that raises this has done its own work")
    )
    error.__cause__ = causes[0]
    return error
