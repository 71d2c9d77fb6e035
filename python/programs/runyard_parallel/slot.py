"""One slot of a worker: it leases mini-batches, runs them, and stores their results before it reports them."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import IO, Any, Callable

from . import bundle
from .batches import Batch, Batches
from .bundle import Piece
from .child import Reply
from .process import Lost, Process
from .progress import Progress
from .server import Lease, Server
from .step import Step, StepError

_ERROR_CHARACTERS = 500
_LABEL_CHARACTERS = 200


class Slot:
    def __init__(self, number: int, step: Step, server: Server, start_process: Callable[[], Process]) -> None:
        self._number, self._step, self._server, self._start_process = number, step, server, start_process
        self._started = 0
        # These two are about the current process.
        self._has_succeeded = False
        self._is_spoiled = False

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
            # Deleting a failed try's files would not do: the script may remember them, as it does a header it wrote.
            if process and self._is_spoiled:
                self._end(process)
                process = None
        if process:
            self._end(process)

    def _start(self) -> Process:
        process = self._start_process()
        self._started += 1
        self._has_succeeded = False
        self._is_spoiled = False
        reply = _call(process, "init")
        with open(_init_results(process), "wb") as file:
            try:
                _save(process, file)
            except Lost as lost:
                raise StepError(f"What init() wrote cannot be kept: {lost}.") from None
            if self._step.outputs:
                bundle.write(file, process.capture.piece("begun")._replace(has_shutdown=reply.has_shutdown))
        return process

    def _try(self, process: Process, lease: Lease, batch: Batch) -> tuple[int, str]:
        reply = process.run(batch, self._step.timeout_seconds or float("inf"))
        given = len(batch.items)
        with tempfile.TemporaryFile(dir=process.folder) as file:
            # Until a try has succeeded, because the results of a failed one may be replaced by another process's.
            if not self._has_succeeded:
                with open(_init_results(process), "rb") as from_init:
                    shutil.copyfileobj(from_init, file)
            try:
                changes = _save(process, file)
            except Lost as lost:
                raise Lost(reply.error or str(lost)) from None
            self._is_spoiled = bool(changes and (reply.error or reply.missing))
            if reply.error:
                return given, reply.error
            rows_size = os.path.getsize(process.rows_file) if os.path.exists(process.rows_file) else 0
            if rows_size:
                bundle.write(file, process.capture.piece("rows")._replace(size=rows_size), process.rows_file)
            # A later try is stored even if it has nothing, so that it takes the place of an earlier one.
            if file.tell() or lease.attempt > 1:
                self._server.store(f"{lease.number}.{lease.attempt}/{bundle.NAME}", file)
        if reply.missing:
            return (
                reply.missing,
                f"run() returned {given - reply.missing} of {given} items; it must return one for each",
            )
        self._has_succeeded = True
        return 0, ""

    def _end(self, process: Process) -> None:
        _call(process, "shutdown")
        try:
            process.end(self._step.timeout_seconds or None)
            # A process that did no mini-batch has no part in the result.
            if self._has_succeeded and self._step.outputs:
                self._store_end(process)
        except Lost as lost:
            raise StepError(f"The entry script did not end well after shutdown(): {lost}.") from None
        process.discard()

    def _store_end(self, process: Process) -> None:
        with tempfile.TemporaryFile(dir=process.folder) as file:
            changes = _save(process, file, is_last=True)
            # What a spoiled process writes now may hold some of its failed try.
            if not (self._is_spoiled and any(piece.size or piece.target for piece in changes)):
                bundle.write(file, process.capture.piece("ended"))
            self._server.store(f"end.{self._number}-{self._started}/{bundle.NAME}", file)


def _init_results(process: Process) -> str:
    return os.path.join(process.folder, "init")


def _save(process: Process, file: IO[bytes], is_last: bool = False) -> list[Piece]:
    try:
        return process.capture.save(file, is_last)
    except (StepError, OSError) as error:
        raise Lost(str(error)) from None


def _call(process: Process, function: str) -> Reply:
    try:
        reply = process.call(function)
    except Lost as lost:
        raise StepError(f"The entry script did not get through {function}(): {lost}.") from None
    if reply.error:
        raise StepError(f"The entry script did not get through {function}():\n{reply.details}")
    return reply


def _error_line(batch: Batch, cause: str) -> str:
    line = " ".join(f"{batch.label[-_LABEL_CHARACTERS:]}: {cause}".split())
    # A file's name need not be valid Unicode, but JSON must be.
    return line.encode(errors="backslashreplace").decode()[:_ERROR_CHARACTERS]
