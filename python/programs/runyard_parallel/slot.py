"""One slot of a worker: it leases mini-batches, runs them, and stores their results before it reports them."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any, Callable

from . import bundle, capture
from .batches import Batch, Batches
from .capture import Change
from .process import Lost, Process
from .progress import Progress
from .server import Lease, Server
from .step import Step, StepError

_ERROR_CHARACTERS = 500
_LABEL_CHARACTERS = 200


class Slot:
    def __init__(self, number: int, step: Step, server: Server, start_process: Callable[[], Process]) -> None:
        self._number, self._step, self._server, self._start_process = number, step, server, start_process

    def work(self, batches: Batches, digest: str, progress: Progress) -> None:
        # Before the first lease, so that a script that cannot start costs no mini-batch a try.
        process: Process | None = self._start()
        finished: dict[str, Any] | None = None
        while True:
            lease = self._server.next_lease(self._number, batches.total, digest, finished)
            if lease is None:
                break
            process = process or self._start()
            batch = batches.get(lease.number)
            try:
                failed_items, cause = self._try(process, lease, batch)
            except Lost as lost:
                process.discard()
                process, failed_items, cause = None, len(batch.items), str(lost)
            error = _error_line(batch, cause) if cause else ""
            progress.note(lease, error)
            finished = {"number": lease.number, "try": lease.attempt, "failed_items": failed_items, "error": error}
        if process:
            _call(process, "shutdown")
            process.end()
            self._store(process, f"end.{self._number}", process.capture.changes())
            process.discard()

    def _start(self) -> Process:
        process = self._start_process()
        _call(process, "init")
        with open(_init_results(process), "wb") as file:
            capture.write(process.capture.changes(), file)
        return process

    def _try(self, process: Process, lease: Lease, batch: Batch) -> tuple[int, str]:
        reply = process.run(batch, self._step.timeout_seconds or float("inf"))
        changes = process.capture.changes()
        given = len(batch.items)
        if reply.error:
            process.capture.undo(changes)
            return given, reply.error
        # A later try is stored even if it has nothing, so that it takes the place of an earlier one.
        self._store(process, f"{lease.number}.{lease.attempt}", changes, process.rows_file, lease.attempt > 1)
        if reply.missing:
            process.capture.undo(changes)
            return (
                reply.missing,
                f"run() returned {given - reply.missing} of {given} items; it must return one for each",
            )
        # Only now, because the results of a failed try may be replaced by those of another process.
        os.truncate(_init_results(process), 0)
        return 0, ""

    def _store(self, process: Process, name: str, changes: list[Change], rows: str = "", always: bool = False) -> None:
        with tempfile.TemporaryFile(dir=process.folder) as file:
            with open(_init_results(process), "rb") as from_init:
                shutil.copyfileobj(from_init, file)
            capture.write(changes, file)
            if os.path.exists(rows) and os.path.getsize(rows):
                bundle.write(file, bundle.Piece("rows", size=os.path.getsize(rows)), rows)
            if file.tell() or always:
                self._server.store(f"{name}/{bundle.NAME}", file)


def _init_results(process: Process) -> str:
    return os.path.join(process.folder, "init")


def _call(process: Process, function: str) -> None:
    try:
        reply = process.call(function)
    except Lost as lost:
        raise StepError(f"The entry script did not get through {function}(): {lost}.") from None
    if reply.error:
        raise StepError(f"The entry script did not get through {function}():\n{reply.details}")


def _error_line(batch: Batch, cause: str) -> str:
    line = " ".join(f"{batch.label[-_LABEL_CHARACTERS:]}: {cause}".split())
    # A file's name need not be valid Unicode, but JSON must be.
    return line.encode(errors="backslashreplace").decode()[:_ERROR_CHARACTERS]
