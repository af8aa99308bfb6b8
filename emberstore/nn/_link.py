"""A table as layers use it: reads in the forward pass, and gradients accumulated until the step.

All layers over one table share one `Link`, as tied layers share a parameter. A read leaves nothing
behind, so a forward pass with no backward cannot leak.
"""

import enum
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from emberstore._base import checks
from emberstore._base.arrays import as_vectors
from emberstore._base.record import Floats
from emberstore.nn import _gradients, _sharded
from emberstore.nn._gradients import Gradient
from emberstore.nn._request import IdRequest
from emberstore.store.store import Table

MAX_MICRO_BATCHES = 32
MAX_GRADIENT_MEMORY = "1GiB"

_PASSES_WITHOUT_OPTIMIZER = 3
_MAX_PARTS = 1024
_UNSUMMED_BYTES = 64 << 20


class NotSteppedWarning(UserWarning):
    """A table is not learning: its gradients get no step, or its steps get no gradient."""


class Use(enum.Enum):
    EVALUATE = enum.auto()  # changes nothing
    FROZEN = enum.auto()  # only keeps the rows from expiring
    TRAIN = enum.auto()  # counts, admits, and expects a gradient
    REPEAT = enum.auto()  # a training read done again: it expects a gradient, and counts nothing

    @property
    def learns(self) -> bool:
        """Whether the back end should pass this read's gradient to `Link.gather`."""
        return self in (Use.TRAIN, Use.REPEAT)


# An enum's members are slow to look up, and a small batch would notice.
EVALUATE, FROZEN, TRAIN, REPEAT = Use


class Limits(NamedTuple):
    """How much a training loop may accumulate without a step."""

    micro_batches: int  # before a warning
    gradient_bytes: int  # before an error

    @classmethod
    def checked(cls, max_micro_batches: object, max_gradient_memory: object) -> "Limits":
        return cls(
            checks.integer("max_micro_batches", max_micro_batches, 1),
            checks.size_bytes("max_gradient_memory", max_gradient_memory),
        )


_LIMITS_WITHOUT_OPTIMIZER = Limits.checked(_PASSES_WITHOUT_OPTIMIZER, MAX_GRADIENT_MEMORY)
_LINKS: "weakref.WeakValueDictionary[int, Link]" = weakref.WeakValueDictionary()
_LINKS_LOCK = threading.Lock()


class Link:
    """A table and its accumulated gradients. Get one from `Link.of`. It is thread-safe."""

    def __init__(self, table: Table) -> None:
        self.table, self.store, self.name = table, table.store, table.name
        self.dim, self.dtype, self.read_only = table.dim, table.dtype, table.read_only
        self.limits = _LIMITS_WITHOUT_OPTIMIZER
        self.lock = threading.RLock()
        self.all_observed = True  # whether no waiting gradient is of a read with `observe=False`
        self._parts: list[Gradient] = []
        self._guards: list[Callable[[], None]] = []
        self._arrivals: list[Callable[[], None]] = []
        self._bytes = self._summed_bytes = 0
        self._is_summed = self._is_averaged = False
        self._passes = 0  # backward passes since the last step, each counted at the next read
        self._in_backward = False
        self._expects_gradient = False
        self._idle_steps = 0  # consecutive steps that expected a gradient and had none

    @classmethod
    def of(cls, table: Table) -> "Link":
        # This is duck-typed, since a sharded table is accepted too.
        if not all(hasattr(table, name) for name in ("lookup", "pool", "update")):
            raise TypeError(f"table must come from Store.table, not be {checks.show(table)}")
        with _LINKS_LOCK:
            link = _LINKS.get(id(table))  # A link keeps its table alive, so the id is not reused.
            if link is None:
                link = _LINKS[id(table)] = cls(table)
            return link

    def require_table(self) -> None:
        """Raise if the table was dropped, since a call by name could reach its replacement."""
        _ = self.table.dim

    def use(self, *, training: bool, trainable: bool) -> Use:
        """`training` is false in evaluation mode, and where gradients are turned off."""
        if self.read_only or not training:
            return EVALUATE
        return TRAIN if trainable else FROZEN

    def expect_gradient(self) -> None:
        """Note a read by a layer that is not frozen, with gradients on, whatever its mode."""
        self._expects_gradient = not self.read_only

    def read(self, request: IdRequest, use: Use) -> Floats:
        """Look up or pool the ids, into a new array of shape `request.shape + (dim,)`."""
        table, train, found = self.table, use is TRAIN and request.observe, request.found
        if use is TRAIN:
            self.begin_pass()
        finds: Any = found is not None
        if request.offsets is None:
            vectors: Floats = table.lookup(request.ids, train=train, return_found=finds)
        else:
            vectors = table.pool(
                request.ids,
                request.offsets,
                mode=request.mode,
                weights=request.weights,
                train=train,
                return_found=finds,
            )
        if found is not None:
            vectors, found[:] = vectors
        if use is FROZEN and request.observe:
            table.touch(request.ids)
        return vectors if len(request.shape) == 1 else vectors.reshape(*request.shape, self.dim)

    def entries(self, request: IdRequest) -> Floats:
        """The unpooled vector of each id, for `weight_grads`. Call it just after the read."""
        return self.table.lookup(request.ids, train=False)

    def weight_grads(self, request: IdRequest, entries: Floats, grads: Any) -> Floats:
        """The flat gradient of the request's weights, given that of its result."""
        gradient = self._gradient(request, grads)
        return _gradients.for_weights(gradient, entries, self.table.padding_id)

    def gather(
        self, request: IdRequest, grads: Any, guard: Callable[[], None] | None = None
    ) -> None:
        """Hold the gradient of a read's result until the step.

        `grads` is not copied. If its memory may be written meanwhile, pass a copy, or a `guard`
        that raises if that has happened.
        """
        self.hold(self._gradient(request, grads), guard)

    def hold(
        self,
        gradient: Gradient,
        guard: Callable[[], None] | None = None,
        arrival: Callable[[], None] | None = None,
    ) -> None:
        """As `gather`. If the values are on their way from a device, `arrival` waits for them."""
        with self.lock:
            # The doubling keeps the cost of summing in proportion to what arrives.
            large = self._passes and self._bytes > 2 * self._summed_bytes + _UNSUMMED_BYTES
            if large or len(self._parts) >= _MAX_PARTS:
                self.summed()
            self._parts.append(gradient)
            self.all_observed &= gradient.request.observe
            self._expects_gradient, self._idle_steps = False, 0
            if guard:
                self._guards.append(guard)
            if arrival:
                self._arrivals.append(arrival)
            self._bytes += gradient.nbytes
            self._in_backward, self._is_summed, self._is_averaged = True, False, False

    def pending(self) -> Gradient | None:
        """All the accumulated gradients, as one update."""
        with self.lock:
            parts = self._intact_parts()
            if len(parts) < 2:
                return parts[0] if parts else None
            return _gradients.joined(parts, self.table.padding_id)

    def pending_later(self) -> Callable[[], Gradient] | None:
        """As `pending`, for another thread to work out. Nothing done meanwhile changes it."""
        with self.lock:
            parts, arrivals = self._parts.copy(), self._arrivals.copy()
            if self._guards or self._is_summed:  # The caller may hold their memory.
                parts = [
                    Gradient(request, values.copy()) for request, values in self._intact_parts()
                ]
        padding_id = self.table.padding_id if len(parts) > 1 else None

        def pending() -> Gradient:
            for wait in arrivals:
                wait()
            return parts[0] if len(parts) == 1 else _gradients.joined(parts, padding_id)

        return pending if parts else None

    def summed(self) -> Gradient | None:
        """As `pending`, with a row for each distinct id. To scale or clip, change it in place."""
        with self.lock:
            if self._parts and not self._is_summed:
                total = _gradients.summed(self._intact_parts(), self.table.padding_id)
                self._parts, self._guards, self._is_summed = [total], [], True
                self._bytes = self._summed_bytes = total.nbytes
            return self._parts[0] if self._parts else None

    def averaged(self) -> Gradient | None:
        """As `summed`, but for a sharded table it is collective, and gives all ranks their mean.

        All ranks then clip or skip alike. The step averages again, which leaves the mean as it is.
        """
        with self.lock:
            store = self.table.store
            if self._is_averaged or self.read_only or not _sharded.is_sharded(store):
                return self.summed()
            with _sharded.sharing_refusal([store]):
                total = self.summed()
            total = _sharded.mean(store, self.table.name, total)
            self._parts = [total] if total else []
            self._bytes = self._summed_bytes = total.nbytes if total else 0
            self._is_summed = self._is_averaged = True
            return total

    def discard(self, *, stepped: bool = False) -> None:
        with self.lock:
            if stepped and self._parts:
                self._passes, self._in_backward = 0, False
            self._parts, self._guards, self._arrivals, self._is_averaged = [], [], [], False
            self._bytes = self._summed_bytes = 0
            self.all_observed = True

    def begin_pass(self) -> None:
        """Call before a training read, to warn a loop that never steps and to bound its memory."""
        self._is_averaged = False  # Ranks must agree on this, even if one gets no gradient.
        if not self._in_backward:
            return
        with self.lock:
            if self._in_backward:
                if self._bytes > self.limits.gradient_bytes:
                    with _sharded.sharing_refusal([self.store]):
                        self._require_within_limit()
                self._in_backward = False
                self._passes += 1
                if self._passes == self.limits.micro_batches:
                    warnings.warn(self._not_stepped(), stacklevel=2)

    def _require_within_limit(self) -> None:
        self.summed()
        if self._bytes > self.limits.gradient_bytes:
            raise RuntimeError(
                f"table {self.table.name!r} holds {self._bytes:,} bytes of gradients that no "
                "step has applied. Call TableOptimizer(model).step() or zero_grad(), or raise "
                "its max_gradient_memory"
            )

    def begin_step(self) -> None:
        """Warn a loop that reads the table, but whose steps keep finding no gradient."""
        expecting, self._expects_gradient = self._expects_gradient, False
        if expecting and not self._parts:
            self._idle_steps += 1
            if self._idle_steps == self.limits.micro_batches:
                message = (
                    f"table {self.table.name!r} has been read for {self._idle_steps} steps and had "
                    "no gradient, so it is not learning. Is its layer in evaluation mode, or its "
                    "anchor left out of the backward pass? If that is meant, freeze the layer"
                )
                warnings.warn(NotSteppedWarning(message), stacklevel=2)

    def _not_stepped(self) -> NotSteppedWarning:
        advice = (
            "The framework's own optimizers do not train a table: make a TableOptimizer(model) "
            "and call its step(), or freeze the layer"
            if self.limits is _LIMITS_WITHOUT_OPTIMIZER
            else "Call TableOptimizer.step() after the backward pass and before any zero_grad(); "
            "to gather more passes on purpose, raise its max_micro_batches"
        )
        return NotSteppedWarning(
            f"table {self.table.name!r} has had {self._passes} backward passes and no step, so it "
            f"is not learning. {advice}"
        )

    def _gradient(self, request: IdRequest, grads: Any) -> Gradient:
        values = as_vectors(grads, "grads", request.shape, self.dim, self.dtype)
        return tuple.__new__(Gradient, (request, values))

    def _intact_parts(self) -> list[Gradient]:
        for guard in self._guards:
            guard()
        while self._arrivals:
            self._arrivals[-1]()
            self._arrivals.pop()
        return self._parts

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a layer over table {self.table.name!r} cannot be pickled or copied. Save the model's "
            "weights and commit the store; for a second model, build it over the same table"
        )
