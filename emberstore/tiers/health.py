"""Whether what a store holds in memory can still be trusted."""

from types import TracebackType

from emberstore.errors import StorageError


class Change:
    """A `with` block that leaves the store inconsistent unless it runs to its end."""

    def __init__(self, health: "Health") -> None:
        self._health = health

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._health.fail(f"a call was cut short halfway by {error!r}")


class Health:
    def __init__(self) -> None:
        self.fault: str | None = None
        self.changing = Change(self)

    def fail(self, fault: str) -> None:
        self.fault = self.fault or fault

    def check(self) -> None:
        if self.fault:
            raise StorageError(
                f"the store refuses further calls, because {self.fault}. Its last commit is "
                "intact: reopen the store, or roll it back"
            )
