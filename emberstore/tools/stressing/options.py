"""The options of a stress run, checked, and the sizes that follow from them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from emberstore._base import checks
from emberstore.format.layout import RowLayout
from emberstore.optim import Optimizer
from emberstore.tiers.runtime import Resources
from emberstore.tools.stressing.reference import OPTIMIZERS

TRAFFICS = ("zipf", "uniform", "drift", "scan")
BUILD_ORDERS = ("shuffled", "sorted")
DTYPES = ("float32", "float16", "bfloat16")
STATE_DTYPES = ("float32", "bfloat16")

_RANGES = {
    "rows": (1, 2**40),
    "dim": (1, 8192),
    "steps": (1, 10**8),
    "batch": (1, 2**20),  # In a larger batch, a sum of gradients could be rounded.
    "drift_steps": (1, 10**8),
    "prefetch": (0, 1024),
    "commit_every": (0, 10**8),
    "delta_every": (0, 10**8),
    "expire_after": (0, 10**8),
    "evict_every": (1, 10**8),
    "seed": (0, checks.INT64_MAX),
}


@dataclass(frozen=True, kw_only=True)
class StressOptions:
    rows: int = 1_000_000
    dim: int = 16
    capacity: int | str | None = None  # rows or a size; by default a twentieth of the rows
    optimizer: str = "adagrad"
    build_order: str = "shuffled"
    traffic: str = "zipf"
    exponent: float = 1.05
    drift_steps: int = 100  # how long a row keeps its rank
    scan_share: float = 0.5  # how much of each batch is the scan
    steps: int = 200
    warmup: int | None = None  # first steps that speed and hit rate leave out; by default a tenth
    batch: int = 53_248
    prefetch: int = 0  # how many batches ahead to prefetch
    commit_every: int = 50  # steps; with 0, only after the last
    threads: int | None = None
    direct_io: bool = False
    disk_buffer: int | str = "256MiB"
    seed: int = 0
    delta_every: int = 0  # steps; with 0, no snapshot is taken
    expire_after: int = 0  # the steps for which a row may be idle; with 0, none expires
    evict_every: int = 10  # steps, if rows expire
    background: bool = False  # whether deltas and evictions go on beside training
    dtype: str = "float32"
    state_dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            self._set(name, checks.integer(name, getattr(self, name), low, high))
        self._set("background", checks.flag("background", self.background))
        _choice("optimizer", self.optimizer, OPTIMIZERS)
        _choice("build_order", self.build_order, BUILD_ORDERS)
        _choice("traffic", self.traffic, TRAFFICS)
        _choice("dtype", self.dtype, DTYPES)
        _choice("state_dtype", self.state_dtype, STATE_DTYPES)
        self._set("exponent", checks.real("exponent", self.exponent, above=0, at_most=4))
        self._set("scan_share", checks.real("scan_share", self.scan_share, at_least=0, at_most=1))
        warmup = self.steps // 10 if self.warmup is None else self.warmup
        self._set("warmup", checks.integer("warmup", warmup, 0, self.steps - 1))
        if isinstance(self.capacity, str):
            checks.size_bytes("capacity", self.capacity)
        else:
            capacity = max(1, self.rows // 20) if self.capacity is None else self.capacity
            self._set("capacity", checks.integer("capacity", capacity, 1))
        self._set("threads", self.threads and checks.integer("threads", self.threads))
        Resources.checked(self.threads, self.direct_io, self.disk_buffer)

    @property
    def _rule(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer]

    @cached_property
    def _lengths(self) -> dict[str, int]:
        """The length of each array of a row: the vector, then the optimizer's state."""
        return {"vector": self.dim, **self._rule._state_lengths(self.dim)}

    @property
    def _row_bytes(self) -> int:
        """The bytes of a row's vector and optimizer state, without its id or count."""
        return self._layout.value_bytes

    @property
    def _record_bytes(self) -> int:
        return self._layout.record.itemsize

    @cached_property
    def _layout(self) -> RowLayout:
        return RowLayout(self.dtype, self.dim, tuple(self._lengths.items())[1:], self.state_dtype)

    @property
    def _steps_per_commit(self) -> int:
        return self.commit_every or self.steps

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _choice(argument: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(
            f"{argument} must be one of {', '.join(allowed)}, not {checks.show(value)}"
        )
