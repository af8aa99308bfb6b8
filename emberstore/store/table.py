"""The calls on one table: each checks its input, takes the table's lock and delegates."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Literal, Self, cast, overload

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from emberstore._base import checks
from emberstore._base.arrays import (
    as_bags,
    as_ids,
    as_vectors,
    is_list_array,
    matrix_as_bags,
    require_finite,
)
from emberstore._base.interrupts import deferred, whole_call
from emberstore._base.record import Bools, Chunk, Floats, Ints
from emberstore._rules import custom
from emberstore.admit import Admission
from emberstore.errors import ClosedError, EmberstoreError
from emberstore.format.layout import RowLayout
from emberstore.format.manifest import TableState
from emberstore.format.settings import TableSettings
from emberstore.format.streams import Meter, Progress
from emberstore.init import Initializer
from emberstore.optim import Optimizer
from emberstore.store import dense, nearest, notebook, upkeep
from emberstore.store.coordinator import Coordinator
from emberstore.store.declare import declare, declaring
from emberstore.store.locks import is_held, refuse_if_called_back
from emberstore.store.multi_table import Read, TableCall
from emberstore.store.sampler import Sampler
from emberstore.store.session import Lease, Session
from emberstore.store.stats import TableStats
from emberstore.store.tasks import Task
from emberstore.store.words import AskedIds, hashed
from emberstore.tiers import bulk, expiry, shared, vocabulary
from emberstore.tiers.bulk import Transformed
from emberstore.tiers.table import Lookup, TieredTable

_Checker = Callable[[TieredTable], TableCall]  # checks a lookup's arguments against its table


class TableHandle:
    """All of a `Table` but the way back to its store, which would make the imports a circle.

    It stays valid while the table behind it is replaced by a rollback, a restore or a refresh.
    """

    _is_shard = False  # a shard's lookups are collective, and so go one at a time

    def __init__(self, session: Session, coordinator: Coordinator, state: TableState) -> None:
        self._session, self._coordinator = session, coordinator
        self._name, self._table_id = state.name, state.table_id
        self._lock = session.locks.of_table(state.name)
        self._is_shared = session.read_only and not self._is_shard
        self._work_ahead = session.planner_task(state.name)

    @overload
    def lookup(
        self, ids: ArrayLike, *, train: bool | None = None, return_found: Literal[False] = False
    ) -> Floats: ...

    @overload
    def lookup(
        self, ids: ArrayLike, *, train: bool | None = None, return_found: Literal[True]
    ) -> tuple[Floats, Bools]: ...

    def lookup(
        self, ids: ArrayLike, *, train: bool | None = None, return_found: bool = False
    ) -> Any:
        """A new array of shape `ids.shape + (dim,)`. Ids without a row read zeros or a fallback.

        Args:
            ids: 64-bit integers in any shape, as an array or a list.
            train: count the ids, make rows for those that are admitted and mark them as used. That
                is the default, unless the store is read-only or the table holds integer codes.
                With False, no row, count or time changes.
            return_found: also give, in the shape of `ids`, which were read from their own row.
        """
        training = self._training(train)
        return_found = return_found is not False and checks.flag("return_found", return_found)
        began, (flat, shape) = perf_counter(), as_ids(ids)
        if self._is_shared and not training:
            read = self._read_shared(flat, None)[1]
        else:
            # The generator of `_using` would slow a small call by a tenth.
            with whole_call(), self._locked():
                table = self._live(writing=training)
                if table.refusals:
                    table.raise_refusal()
                if train:
                    table.require_trainable()
                read = table.lookup(flat, self._session.now() if training else None)
        self._session.latencies.add(perf_counter() - began)
        vectors = (
            read.vectors if len(shape) == 1 else read.vectors.reshape(*shape, read.vectors.shape[1])
        )
        return (vectors, read.found.reshape(shape)) if return_found else vectors

    def update(self, ids: ArrayLike, grads: ArrayLike, *, observe: bool = True) -> None:
        """Sum the gradients of equal ids in input order, then step each row once.

        If a gradient or a result is not finite, no row changes.

        Args:
            ids: as for `lookup`. Those without a row are skipped, or train the fallback row.
            grads: the gradient of `lookup`'s result, of shape `ids.shape + (dim,)`.
            observe: with False, the rows are not marked as used, so they still expire. That is
                for sampled negatives, which are looked up with `train=False`.
        """
        (flat, shape), observe = as_ids(ids), checks.flag("observe", observe)
        with whole_call(), self._locked():
            table = self._live(writing=True)
            if table.refusals:
                table.raise_refusal()
            values = as_vectors(grads, "grads", shape, table.state.settings.dim, table.dtype)
            table.update(flat, values, self._session.now(), None, observe)

    @overload
    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        train: bool | None = None,
        return_found: Literal[False] = False,
    ) -> Floats: ...

    @overload
    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        train: bool | None = None,
        return_found: Literal[True],
    ) -> tuple[Floats, Bools]: ...

    def pool(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        train: bool | None = None,
        return_found: bool = False,
    ) -> Any:
        """A lookup that gives one vector for each bag of ids. An empty bag is zeros.

        Args:
            ids: those of all bags, one after the other; or an Arrow array of lists.
            offsets: bag b is `ids[offsets[b]:offsets[b + 1]]`. Arrow lists need none.
            mode: "sum", "mean" or "sqrtn". Every entry but padding counts in the divisor.
            weights: a factor for each id. The divisor is then their sum, or for "sqrtn" the root
                of the sum of their squares.
            train: as for `lookup`.
            return_found: also give, for each id of each bag, whether it was read from its own row.
        """

        def checked(table: TieredTable) -> TableCall:
            return TableCall.of_bags(table, as_bags(ids, offsets, weights), mode)

        return self._read(checked, train, return_found)

    def update_pooled(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        *,
        mode: str,
        weights: ArrayLike | None = None,
        observe: bool = True,
    ) -> None:
        """As `update`, given in `grads` the gradient of `pool`'s result.

        `ids`, `offsets`, `mode` and `weights` are those that `pool` was given, and `observe` is
        that of `update`.
        """
        with self._calling("update", writing=True) as table:
            if grads is None and is_list_array(ids):
                offsets, grads = None, offsets
            call = TableCall.of_bags(table, as_bags(ids, offsets, weights), mode)
            self._step(call.with_grads(grads, observe))

    def matmul(self, sparse: Any, *, train: bool | None = None) -> Floats:
        """A sparse matrix, whose column numbers are ids, times the table.

        Args:
            sparse: SciPy's COO or CSR, or a tuple `(indptr, indices, values)`.
            train: as for `lookup`.
        """

        def checked(table: TieredTable) -> TableCall:
            return TableCall.of_bags(table, matrix_as_bags(sparse), "sum")

        return cast(Floats, self._read(checked, train, False))

    def update_matmul(self, sparse: Any, grads: ArrayLike, *, observe: bool = True) -> None:
        """As `update` with `observe`, given in `grads` the gradient of `matmul(sparse)`."""
        with self._calling("update", writing=True) as table:
            call = TableCall.of_bags(table, matrix_as_bags(sparse), "sum")
            self._step(call.with_grads(grads, observe))

    def prefetch(self, ids: ArrayLike) -> None:
        """A hint that these ids come soon. It returns at once, and changes no result.

        Rows on disk are read in the background, and cached ones are kept until their lookup.
        """
        self._announce(as_ids(ids)[0], False)

    def touch(self, ids: ArrayLike) -> None:
        """Mark these ids' rows as used now, so that they do not expire. Nothing else changes."""
        flat, _ = as_ids(ids)
        with self._using(writing=True) as table:
            table.touch(flat, self._session.now())

    def transform(
        self,
        function: Any,
        *,
        params: Mapping[str, float] | None = None,
        progress: Progress | None = None,
    ) -> Transformed:
        """Rewrite or delete rows, without marking them as used. If it fails on any, none changes.

        Args:
            function: it is compiled, and called for each row with the arguments that it names,
                such as `vector`, `id` and `count`. It changes arrays in place, or returns
                `es.DELETE`.
            params: further numbers that it may name.
            progress: is called with (done, total).
        """
        coordinator, name = self._coordinator, getattr(function, "__name__", "the function")
        with self._collective("transform"):
            function = custom.checked_function("function", function)
            values = dict(custom.named(checks.real)("params", params or {}))
            coordinator.require_same({"function": name, "params": repr(params)})
            with self._swept(writing=True) as table, self._session.engine().staging() as staging:
                state, now = table.state, coordinator.now(self._session)
                arrays = tuple(dict(state.settings.state))
                custom.check_compiles(function, "transform", arrays, tuple(values))
                rule = table.rules.prepare_function(function, name, "transform", values, now)
                outcome = staging.add(TableState(state.name, state.settings)).residency
                outcome.load(
                    bulk.try_transform(table.residency, rule, Meter(progress, [state.info]))
                )
                coordinator.decide()
                here = bulk.apply_transform(table.residency, outcome)
                by_rank = coordinator.gather(here)
                coordinator.conclude([table], [any(here)])
        return Transformed(*map(sum, zip(*by_rank, strict=True)))

    def assign(self, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Set rows, bypassing admission. Counts stay, and optimizer state starts afresh.

        Args:
            ids: as for `lookup`. Of equal ids the last wins.
            vectors: of shape `ids.shape + (dim,)`.
        """
        flat, shape = as_ids(ids)
        with self._using(writing=True) as table:
            values = as_vectors(vectors, "vectors", shape, table.state.settings.dim, table.dtype)
            require_finite(values, "vectors", flat)
            table.assign(flat, values, self._session.now())

    def delete(self, ids: ArrayLike) -> int:
        """Forget these ids and their counts, but for the fallback id. Returns how many had rows."""
        flat, _ = as_ids(ids)
        with self._using(writing=True) as table:
            return table.delete(flat)

    def contains(self, ids: ArrayLike) -> Bools:
        """Whether each id has a row, in the shape of `ids`."""
        flat, shape = as_ids(ids)
        with self._using() as table:
            return table.contains(flat).reshape(shape)

    def ids_of(self, words: Any, salt: int | str = 0) -> "Ints | pa.LargeListArray":
        """As `es.hash_ids`, and the table remembers each word for `words`. It makes no row.

        A word goes with its id's row or counter. Without one it goes at an `evict`, once it has
        not been given here for `max_cold_secs`. Two words with one id are a `ValueError`.

        Args:
            words: text or bytes in any shape, as a list or an array, of up to 64 KiB each. Lists of
                different lengths give an Arrow array of lists, which `pool` takes.
            salt: gives each feature that shares the table ids of its own.
        """
        ids, text, result = hashed(words, salt)
        with self._using(writing=True) as table:
            learning = vocabulary.begin_learning(table.residency, ids, text, self._session.now())
            vocabulary.finish_learning(table.residency, learning)
        return result

    def words(self, ids: ArrayLike) -> Any:
        """The words that `ids_of` or an import gave these ids, or None, as lists in their shape."""
        asked = AskedIds.checked(ids)
        with self._using() as table:
            found = vocabulary.words_of(table.residency, asked.ids)
        return asked.answer(found)

    def clamp_times(self) -> int:
        """Set every `last_seen` that is later than now to now, after a clock that was ahead.

        It reads the whole table. Returns how many rows, counters and words without either it
        repaired.
        """
        coordinator = self._coordinator
        with self._collective("clamp_times"), self._swept(writing=True) as table:
            now = coordinator.now(self._session)
            coordinator.decide()
            if repaired := sum(coordinator.gather(expiry.clamp_times(table.residency, now))):
                table.residency.note_touch()  # a change on one shard counts on all
        return int(repaired)

    @overload
    def evict(self, *, wait: Literal[True] = True) -> int: ...

    @overload
    def evict(self, *, wait: Literal[False]) -> Future[int]: ...

    @overload
    def evict(self, *, wait: bool) -> int | Future[int]: ...

    def evict(self, *, wait: bool = True) -> int | Future[int]:
        """Apply `max_cold_secs` and `demote_after_secs` now. Returns the number of rows deleted.

        With `wait=False` it returns a future of that number. Later calls find the rows gone either
        way; those that count or read all rows, and a commit, wait for the sweep.
        """
        session, coordinator = self._session, self._coordinator

        def begin(task: Task) -> upkeep.Work:
            coordinator.require_same({"wait": wait})
            with self._swept(writing=True) as table:
                return upkeep.begin_eviction(session, coordinator, task, table)

        # Half a sweep cannot be taken back, so Ctrl-C waits for its end.
        with deferred, self._collective("evict"):
            task = Task("evict", session.locks, wait=checks.flag("wait", wait))
            deleted: int | Future[int] = upkeep.run(session, coordinator, task, begin)
        return deleted

    def scan(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Every row as of this call, in any order and bounded memory. Training may go on.

        Args:
            columns: some of "id", "vector", "count", "last_seen" and the optimizer's state arrays.
                By default it gives all.
        """
        with self._swept() as table:
            return self._scan_of(table, columns)

    def rows(self, ids: ArrayLike) -> pa.Table:
        """The rows that these ids have, each once, in order of first appearance."""
        flat, _ = as_ids(ids)
        with self._using() as table:
            return pa.Table.from_batches([table.state.settings.layout.readable(table.rows(flat))])

    def to_numpy(self) -> tuple[Ints, Floats]:
        """All ids in ascending order, and their vectors. `MemoryError` if they would not fit."""
        with self._collective("to_numpy"):
            with self._swept() as table:
                rows, own_rows = self._coordinator.total_rows(table), table.state.rows
                dense.require_room(self._name, rows, self.dim, table.dtype, self._coordinator)
                scan = self._scan_of(table, ["id", "vector"])
            return dense.collect(scan, own_rows, self._coordinator)

    def top_k(
        self, queries: ArrayLike, k: int, *, metric: str = "dot", exclude: Any = None
    ) -> tuple[Ints, Floats]:
        """The ids and scores of the rows that match each query best. It is exact, and scans once.

        The best come first, and ties go by id. The fallback row is left out. If a query has fewer
        rows to choose from than `k`, its last places have the id -1 and the score -inf.

        Args:
            queries: of shape `(..., dim)`. Both results have the shape `(..., k)`.
            k: how many rows to give for each query.
            metric: "dot", or "cosine", by which a vector of zeros scores 0.
            exclude: ids to leave out: one flat list for all queries, or a list for each query.
        """
        with self._collective("top_k"):
            with self._swept() as table:
                settings = table.state.settings
                request = nearest.Request.checked(queries, k, metric, exclude, settings)
                scan = self._scan_of(table, ["id", "vector"])
            return nearest.search(request, scan, self._coordinator, table.runtime.resources.threads)

    def sampler(self, *, power: float = 0.75, pool: int = 1_000_000, seed: int = 0) -> Sampler:
        """Scan the table, and give a `Sampler` that draws its ids, as negatives for example.

        Args:
            power: a row's weight is `max(count, 1) ** power`. With 0 all rows are alike.
            pool: the most ids that the sampler holds.
            seed: with the table's contents, it decides every draw.
        """
        return Sampler(self._for_sampler, self._announce, self._coordinator, power, pool, seed)

    def stats(self) -> TableStats:
        """The numbers of rows, the memory and disk that they take, and the cache's traffic."""
        with self._counting() as table:
            return TableStats._of(table.residency)

    def __len__(self) -> int:
        with self._counting() as table:
            return self._coordinator.total_rows(table)

    def __contains__(self, row_id: int) -> bool:
        return bool(self.contains(checks.row_id("id", row_id)))

    def __bool__(self) -> bool:
        return True  # an empty table is still a table

    def __repr__(self) -> str:
        return f"<emberstore.Table {self._name!r} of {self._session.path}: {self._summary()}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Table cannot be pickled or copied; open its store by path instead")

    @property
    def name(self) -> str:
        return self._name

    @property
    def read_only(self) -> bool:
        return self._session.read_only

    @property
    def state_token(self) -> str:
        """A name for the present vectors and counts, which commits and snapshots preserve."""
        with self._counting() as table:
            return table.state.token()

    @property
    def updates(self) -> int:
        """The number of accepted update calls, empty ones too."""
        with self._describing() as table:
            return table.state.updates

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's own rule: setting its `lr` takes effect at the next update."""
        return self._settings.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        session, coordinator = self._session, self._coordinator
        given = {"optimizer": optimizer}
        with (
            coordinator.call("table", session),
            declaring(session, coordinator, self._name, given),
        ):
            self._live(writing=True)
            declare(session, coordinator, self._name, given)

    @property
    def initializer(self) -> Initializer:
        return dataclasses.replace(self._settings.initializer)

    @property
    def admission(self) -> Admission | None:
        admission = self._settings.admission
        return admission and dataclasses.replace(admission)

    @property
    def dim(self) -> int:
        return self._settings.dim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of lookups and gradients: float32, unless the table is float64."""
        return np.dtype(self._settings.layout.wide.dtype)

    @property
    def precision(self) -> str:
        """The type that vectors are stored in, as it was given to `Store.table` as `dtype`."""
        return self._settings.dtype

    @property
    def state_dtype(self) -> str:
        """The type that the optimizer's state is stored in."""
        return self._settings.state_dtype or self.dtype.name

    @property
    def capacity(self) -> int | str | None:
        return self._settings.capacity

    @property
    def padding_id(self) -> int | None:
        return self._settings.padding_id

    @property
    def fallback_id(self) -> int | None:
        return self._settings.fallback_id

    @property
    def demote_after_secs(self) -> int | None:
        return self._settings.demote_after_secs

    @property
    def max_cold_secs(self) -> int | None:
        return self._settings.max_cold_secs

    @property
    def seed(self) -> int:
        return self._settings.seed

    def _scan_of(self, table: TieredTable, columns: Sequence[str] | None) -> pa.RecordBatchReader:
        """Call with the table's lock held. The ids ascend."""
        layout = table.state.settings.layout
        schema = _project(layout.wide.schema, columns)
        scan = _Scan(self, table.residency.scan(), layout, schema)
        return pa.RecordBatchReader.from_batches(schema, scan)

    @contextlib.contextmanager
    def _for_sampler(self) -> Iterator[tuple[pa.RecordBatchReader, int | None]]:
        with self._collective("sampler"):
            with self._swept() as table:
                scan = self._scan_of(table, ["id", "count"])
            yield scan, table.state.settings.fallback_id

    def _summary(self) -> str:
        """It waits for no lock and asks no other shard, so a debugger can always show it."""
        try:
            return notebook.summary(self._live().residency)
        except EmberstoreError:
            return "no longer usable"

    def _training(self, train: bool | None) -> bool:
        return not self._session.read_only if train is None else checks.flag("train", train)

    def _read(self, checked: _Checker, train: bool | None, return_found: bool) -> Any:
        began = perf_counter()
        read: Read
        if self._is_shared and not self._training(train):
            finds = checks.flag("return_found", return_found)
            call, read = self._read_shared(None, checked)
        else:
            with self._calling("lookup") as table:
                call, training = checked(table), self._training(train)
                finds = checks.flag("return_found", return_found)
                self._live(writing=training)
                if train:
                    table.require_trainable()
                read = self._look_up(call, training)
        self._session.latencies.add(perf_counter() - began)
        return call.result(read, finds)

    def _read_shared(self, ids: Any, checked: _Checker | None) -> tuple[Any, Lookup]:
        """A reader's lookup of lone `ids`, or else of the call that `checked` gives.

        The lease keeps its commit open while it holds no table's lock.
        """
        session, lock, call, bags = self._session, self._locked(), None, None
        with whole_call():
            lease = session.lease_in_use()
            with session.locks.lookups.share():
                table = self._live(lease=lease)
                if checked:
                    ids, bags = (call := checked(table)).ids, call.bags
                begun = shared.attempt(table, ids, bags, None)
            with lock:
                session.engine(lease=lease)  # The store may have closed since.
                return call, shared.finish(table, ids, bags, None, begun)

    # A sharded table overrides these four.

    def _announce(self, ids: Ints, soon: bool) -> None:
        with self._unlocked() as table:
            table.residency.announce(ids, self._work_ahead, soon)

    def _calling(
        self, name: str, *, writing: bool = False
    ) -> contextlib.AbstractContextManager[TieredTable]:
        return self._using(writing=writing)

    def _look_up(self, call: TableCall, training: bool) -> Read:
        return call.table.lookup(call.ids, self._session.now() if training else None, call.bags)

    def _step(self, call: TableCall) -> None:
        call.table.update(call.ids, call.grads, self._session.now(), call.bags, call.observe)

    @property
    def _settings(self) -> TableSettings:
        with self._describing() as table:
            return table.state.settings

    @contextlib.contextmanager
    def _collective(self, name: str) -> Iterator[None]:
        """The block of a call that all shards make on this table."""
        with self._coordinator.call(name, self._session):
            self._coordinator.require_same({"tables": [self._name]})
            yield

    def _locked(self) -> threading.RLock:
        self._session.check_process()
        in_task = self._session.locks.in_task
        if (
            is_held(self._lock)
            or (in_task and threading.get_ident() in in_task)
            or (self._is_shared and is_held(self._session.locks.lookups.share()))
        ):
            refuse_if_called_back()
        return self._lock

    @contextlib.contextmanager
    def _describing(self) -> Iterator[TieredTable]:
        """The table, for its settings and counts alone. That is safe halfway through a call."""
        self._session.check_process()
        # Whoever has the table's lock may be waiting for this thread's lookup to end.
        in_lookup = self._is_shared and is_held(self._session.locks.lookups.share())
        with whole_call(), contextlib.nullcontext() if in_lookup else self._lock:
            yield self._live()

    def _counting(self) -> contextlib.AbstractContextManager[TieredTable]:
        """As `_describing`, once the counts and the token are final."""
        return self._session.tasks.after(self._is_own_sweep, self._describing)

    def _swept(self, *, writing: bool = False) -> contextlib.AbstractContextManager[TieredTable]:
        """As `_using`, for a pass over the whole table."""
        return self._session.tasks.after(self._is_own_sweep, lambda: self._using(writing=writing))

    def _is_own_sweep(self, task: Task) -> bool:
        return upkeep.is_sweep(task) and self._name in task.tables

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[TieredTable]:
        """The table without its lock. A refresh does not close it before the block ends."""
        self._session.check_process()
        with whole_call(), self._session.pinned(wait=False):
            yield self._live()

    @contextlib.contextmanager
    def _using(self, *, writing: bool = False) -> Iterator[TieredTable]:
        with whole_call(), self._locked():
            table = self._live(writing=writing)
            if table.refusals and self._coordinator.is_with_all_shards():
                table.raise_refusal()
            yield table

    def _live(self, *, writing: bool = False, lease: Lease | None = None) -> TieredTable:
        table = self._session.engine(writing=writing, lease=lease).tables.get(self._name)
        if table is None or table.state.table_id != self._table_id:
            self._session.check_open()
            raise ClosedError(
                f"table {self._name!r} was dropped, or rolled back to before it was made"
            )
        return table


class _Scan:
    """A table's rows as Arrow batches.

    Unlike a generator, it goes on failing once it has failed, and never looks finished. Make it
    while the table is locked. It keeps to its commit through a reader's refreshes.
    """

    def __init__(
        self, table: TableHandle, chunks: Iterator[Chunk], layout: RowLayout, schema: pa.Schema
    ) -> None:
        self._layout = layout
        self._table = table  # a table keeps its store open for the length of the scan
        self._session, self._chunks, self._schema = table._session, chunks, schema
        self._error: BaseException | None = None
        self._lease: Lease | None = self._session.lease_in_use()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        self._session.check_process()
        if self._error:
            raise ClosedError(f"this scan was ended by {self._error!r}; start another")
        try:
            with whole_call():
                for chunk in self._chunks:
                    if len(chunk.rows):
                        return self._layout.readable(chunk.rows, self._schema)
        except BaseException as error:
            self._error, self._lease = error, None
            self._session.stop_daemon_at_exit()
            raise
        self._lease = None
        raise StopIteration


def _project(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    names = list(columns)
    if not names or not all(name in schema.names for name in names):
        raise ValueError(f"columns must be some of {schema.names}, not {checks.show(names)}")
    return pa.schema([schema.field(name) for name in names])
