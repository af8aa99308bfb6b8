"""Whether what a store holds in memory can still be trusted."""

from types import TracebackType

from emberstore._base.interrupts import deferred
from emberstore.errors import CorruptionError, StorageError


class Change:
    """A `with` block that leaves the store inconsistent unless it runs to its end.

    Ctrl-C waits for that end.
    """

    def __init__(self, health: "Health") -> None:
        self._health = health
        self.unfinished: list[None] = []  # a count that threads can share without a lock

    def __enter__(self) -> None:
        deferred.__enter__()
        self.unfinished.append(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.unfinished.pop()
        else:
            self._health.fail(f"a call was cut short halfway by {error!r}", error)
        deferred.__exit__()


class Health:
    def __init__(self) -> None:
        self.fault: str | None = None
        self._met_damage = False
        self.changing = Change(self)

    def fail(self, fault: str, cause: BaseException | None = None) -> None:
        if not self.fault:
            self._met_damage, self.fault = isinstance(cause, CorruptionError), fault

    def check(self) -> None:
        if self.fault and self._met_damage:
            raise CorruptionError(
                f"the store refuses further calls, because {self.fault}. Reopen it or roll it "
                "back; `emberstore verify` says whether its commits are damaged too"
            )
        if self.fault:
            raise StorageError(
                f"the store refuses further calls, because {self.fault}. Its last commit is "
                "intact: reopen the store, or roll it back"
            )

    def require_whole(self) -> None:
        """Before the tables are saved, by one who has sole use of them."""
        if self.changing.unfinished:  # a second signal can keep a change from recording the first
            self.fail("a call was cut short halfway")
        self.check()
