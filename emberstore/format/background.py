"""One call on a thread of its own, so that a file's I/O overlaps the work on the next."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Background(Generic[Result]):
    """Unlike an executor's future, it also works in an `atexit` handler."""

    _result: Result

    def __init__(self, function: Callable[..., Result], *arguments: Any) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(function, arguments), daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # no thread starts while Python exits
            self._thread.run()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        if self.running:
            self._thread.join()

    def result(self) -> Result:
        self.wait()
        if self._error:
            raise self._error
        return self._result

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
        try:
            self._result = function(*arguments)
        except BaseException as error:
            self._error = error
