"""One worker process's read-only store: its lookups, and the thread that keeps it current."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from typing import Any

import numpy as np

from emberstore._base import checks
from emberstore.errors import EmberstoreError
from emberstore.serve import protocol
from emberstore.serve.gauges import WorkerGauges
from emberstore.serve.options import Options
from emberstore.serve.protocol import Refusal
from emberstore.store.store import Store, Table

_REPORT_SECS = 1.0
_PATIENCE_SECS = 5.0  # how long a stop waits for a refresh or a warm-up


class Worker:
    def __init__(self, options: Options) -> None:
        """It returns once the store is warm."""
        self.store = Store(options.store, read_only=True, memory=options.memory)
        self.gauges = WorkerGauges()
        self.ready = False  # whether it has had a table to serve, and has warmed up for it
        self.names: set[str] = set()  # of the tables, as of the last report
        self.in_memory: set[str] = set()  # those that were all cached
        self._options, self._stop = options, threading.Event()
        self._warmed: set[tuple[str, str]] = set()
        self._warm_new_tables()
        self.report()
        self._threads = [
            threading.Thread(target=loop, name=name, daemon=True)
            for name, loop in (("refreshing", self._keep_current), ("reporting", self._keep_watch))
        ]
        for thread in self._threads:
            thread.start()

    def table(self, name: str) -> Table:
        try:
            return self.store[name]
        except KeyError:
            tables = checks.show(list(self.store.tables))
            raise Refusal(f"no table {checks.show(name)}; the store has {tables}", 404) from None

    def infer(self, name: str, body: bytes, header_length: str | None) -> protocol.Parts:
        """As `protocol.answer`. All of the answer is of one commit."""
        with self.store.pinned():
            table = self.table(name)
            query = protocol.parse(body, header_length, table.dim, self._options.limits)
            try:
                if query.offsets is None:
                    vectors, found = table.lookup(query.ids, return_found=True)
                else:
                    bags: dict[str, Any] = {"mode": query.mode, "weights": query.weights}
                    vectors, found = table.pool(query.ids, query.offsets, return_found=True, **bags)
            except (TypeError, ValueError) as error:
                raise Refusal(str(error)) from None
            parameters: dict[str, Any] = {"state_token": table.state_token}
            if (step := self.store.step) is not None:
                parameters["step"] = step
        results = {"vectors": vectors.astype(np.float32, copy=False), "found": np.asarray(found)}
        return protocol.answer(name, query, results, parameters)

    def report(self) -> None:
        with self.gauges.lock:
            self.gauges.follow(figures := self.store.metrics())
        names = self.names = {key.removesuffix("/rows") for key in figures if key.endswith("/rows")}
        self.in_memory = {n for n in names if figures[f"{n}/rows"] == figures[f"{n}/cached_rows"]}

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_PATIENCE_SECS)
        if not any(thread.is_alive() for thread in self._threads):  # a reader has nothing to save
            self.store.close()

    def _warm_new_tables(self) -> None:
        tables = {(name, table.precision) for name, table in self.store.tables.items()}
        if tables - self._warmed:
            self.store.warm_up(fill=self._options.fill)
            self.ready = True
        self._warmed = tables

    def _keep_current(self) -> None:
        logged = None
        while not self._stop.wait(self._options.every):
            try:
                self.store.refresh()
                self._warm_new_tables()
                logged = None
            except Exception as error:  # the commit that is open goes on being served
                self.gauges.failed_refreshes.inc()
                if logged != (logged := str(error)):
                    logging.getLogger("emberstore").warning(
                        "a refresh failed, and will be tried again: %s", error
                    )

    def _keep_watch(self) -> None:
        parent = multiprocessing.parent_process()
        while not self._stop.wait(_REPORT_SECS):
            if parent and not parent.is_alive():  # or it would hold the port, and grow stale
                os.kill(os.getpid(), signal.SIGTERM)
            with contextlib.suppress(EmberstoreError):  # the requests meet it too, and report it
                self.report()
