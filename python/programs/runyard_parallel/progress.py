"""What a worker's log says about its mini-batches."""

from __future__ import annotations

import threading
import time

from .server import Lease
from .step import say

_REPORT_SECONDS = 15


class Progress:
    def __init__(self, total: int, logging_level: str) -> None:
        self._total, self._level = total, logging_level.lower()
        self._done = self._failed = 0
        self._reported_at = time.monotonic()
        self._lock = threading.Lock()

    def stop(self) -> None:
        """Blocks the slots for good, so that the reason for the worker's end is last in its log."""
        self._lock.acquire()

    def note(self, lease: Lease, error: str) -> None:
        with self._lock:
            if error:
                self._failed += 1
                say(f"Mini-batch {lease.number} failed on try {lease.attempt}: {error}")
            else:
                self._done += 1
                if self._level == "debug":
                    say(f"Mini-batch {lease.number} is done.")
            if self._level != "warning" and time.monotonic() - self._reported_at >= _REPORT_SECONDS:
                self.report()

    def report(self) -> None:
        self._reported_at = time.monotonic()
        say(f"Mini-batches done on this node: {self._done} of the step's {self._total}. Failed tries: {self._failed}.")
