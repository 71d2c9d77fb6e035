"""What the `begin_` operations return."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from ._errors import RunyardError

T = TypeVar("T")


class Poller(Generic[T]):
    def __init__(self, finish: Callable[[float | None], T], is_done: Callable[[], bool] = lambda: True) -> None:
        self._finish, self._is_done = finish, is_done

    def result(self, timeout: float | None = None) -> T:
        return self._finish(timeout)

    def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            self._finish(timeout)

    def done(self) -> bool:
        return self._is_done()

    def status(self) -> str:
        if not self.done():
            return "InProgress"
        try:
            self.result()
        except RunyardError:
            return "Failed"
        return "Succeeded"


def finished(value: T) -> Poller[T]:
    """Most of what takes Azure minutes is done when the call returns."""
    return Poller(lambda _: value)
