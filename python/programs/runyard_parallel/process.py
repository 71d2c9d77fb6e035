"""The worker's handle on one process of the entry script."""

from __future__ import annotations

import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe

from . import machine
from .batches import Batch
from .capture import Capture
from .child import Reply, Setup
from .step import Step

_PROGRAM = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "parallel.py")
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 10


class Lost(Exception):
    """The process is of no more use: it crashed, took too long, or wrote what cannot be kept."""


class Process:
    def __init__(self, step: Step, arguments: list[str], variables: dict[str, str], scratch: str) -> None:
        self.folder = tempfile.mkdtemp(dir=scratch)
        self.capture = capture = Capture(step, self.folder)
        self.rows_file = os.path.join(self.folder, "rows")
        self._batch_file = os.path.join(self.folder, "batch")
        self._killing = threading.Lock()
        self._is_killed = False
        self._connection, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, _PROGRAM, "child", str(theirs.fileno())],
                env={name: capture.redirect(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        redirected = [capture.redirect(argument) for argument in arguments]
        self._send(Setup(step, redirected, capture.folder, capture.journal, self._batch_file, self.rows_file))

    def run(self, batch: Batch, timeout: float) -> Reply:
        with suppress(FileNotFoundError):
            os.remove(self.rows_file)
        # Through a file, because writing to a process that has stopped reading would block.
        with open(self._batch_file, "wb") as file:
            pickle.dump(batch, file, pickle.HIGHEST_PROTOCOL)
        return self.call("run", timeout)

    def call(self, request: str, timeout: float = math.inf) -> Reply:
        deadline = time.monotonic() + timeout
        self._send(request)
        with suppress(EOFError, OSError):
            # A process that the script forked keeps the connection open after a crash, so the end is polled for.
            while not self._connection.poll(_POLL_SECONDS) and self._popen.poll() is None:
                if time.monotonic() > deadline:
                    self.kill()
                    raise Lost(f"run() passed its timeout of {timeout:g} s (retry_settings.timeout)")
            if self._connection.poll():
                reply: Reply = self._connection.recv()
                return reply
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_EXIT_SECONDS)
        self.kill()
        raise Lost(_describe_end(self._popen.wait()))

    def end(self, timeout: float | None) -> None:
        """Lets Python wait for the script's threads, run its exit handlers and close its files."""
        self._send("exit")
        try:
            code = self._popen.wait(timeout and timeout + _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Lost("its threads or exit handlers passed retry_settings.timeout; end them in shutdown()") from None
        finally:
            self.kill()
        if code:
            raise Lost(_describe_end(code))

    def kill(self) -> None:
        """Any thread may call this. It acts once, since the process's number may be given out again."""
        with self._killing:
            if not self._is_killed:
                self._is_killed = True
                machine.kill_tree(self._popen.pid)

    def discard(self) -> None:
        self.kill()
        self._popen.wait()
        self._connection.close()
        self.capture.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _send(self, message: object) -> None:
        # A process that has died is noticed by whoever waits for it.
        with suppress(OSError):
            self._connection.send(message)


def _describe_end(code: int) -> str:
    if code >= 0:
        return f"the script's process exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", probably for lack of memory" if code == -signal.SIGKILL else ""
    return f"the script's process was killed by {name}{hint}"
