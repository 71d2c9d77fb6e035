"""How the script opens its outputs. A file's content cannot tell whether it was appended to or written whole."""

from __future__ import annotations

import builtins
import fcntl
import gc
import io
import json
import os
import sys
import weakref
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from . import machine


class Openings(NamedTuple):
    appended: set[str]
    truncated: set[str]
    still_open: set[str]
    open_to_update: set[str]


def take(journal: str) -> Openings:
    """What was noted since the last call."""
    openings = Openings(set(), set(), set(), set())
    with open(journal, "r+b") as file:
        for line in file:
            with suppress(ValueError):
                kind, path = json.loads(line)
                getattr(openings, kind).add(path)
        file.truncate(0)
    return openings


class Recorder:
    """Runs in the script's process. It writes to a file so that the processes which the script forks are heard too."""

    def __init__(self, journal: str, outputs: str) -> None:
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        self._prefix = outputs + os.sep
        self._descriptors: dict[int, str] = {}
        self._streams: weakref.WeakSet[io.IOBase] = weakref.WeakSet()
        self._opened_more = False
        if sys.version_info >= (3, 8):
            sys.addaudithook(self._audit)
        else:
            builtins.open = io.open = self._watched(io.open)

    def flush(self) -> None:
        """Writes out what open files have buffered, which would otherwise count for a later mini-batch or be lost."""
        descriptors = self._open_outputs()
        if not descriptors:
            return
        # Searching the heap is slow, so it is done only when there may be something new to find.
        if self._opened_more or descriptors != self._descriptors:
            self._descriptors, self._opened_more = descriptors, False
            kinds = {kind for kind in set(map(type, gc.get_objects())) if _is_stream(kind)}
            self._streams = weakref.WeakSet(
                stream for stream in gc.get_objects() if type(stream) in kinds and _descriptor(stream) in descriptors
            )
        for stream in list(self._streams):
            with suppress(ValueError):
                stream.flush()
        machine.flush_c_streams()
        for descriptor, path in descriptors.items():
            # Another thread may have closed it.
            with suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                self._note("still_open", path)
                if flags & os.O_APPEND:
                    self._note("appended", path)
                elif flags & os.O_RDWR:
                    self._note("open_to_update", path)

    def _open_outputs(self) -> dict[int, str]:
        found = {}
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                link = f"/proc/self/fd/{name}"
                path = os.readlink(link)
                # The link's own permissions show whether the file is open for writing.
                if path.startswith(self._prefix) and os.lstat(link).st_mode & 0o200:
                    found[int(name)] = path
        return found

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._opened(arguments[0], arguments[2])

    def _watched(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def watched_open(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
            self._opened(file, os.O_APPEND if "a" in mode else os.O_TRUNC if "w" in mode else 0)
            return real(file, mode, *rest, **options)

        return watched_open

    def _opened(self, file: Any, flags: int) -> None:
        if flags & (os.O_APPEND | os.O_TRUNC) and not isinstance(file, int):
            with suppress(OSError, TypeError, ValueError):
                path = os.path.abspath(os.fsdecode(file))
                if path.startswith(self._prefix):
                    self._opened_more = True
                    self._note("truncated" if flags & os.O_TRUNC else "appended", path)

    def _note(self, kind: str, path: str) -> None:
        os.write(self._journal, json.dumps([kind, path]).encode() + b"\n")


def _is_stream(kind: type) -> bool:
    try:
        return issubclass(kind, io.IOBase)
    except TypeError:
        return False


def _descriptor(stream: io.IOBase) -> int | None:
    try:
        return stream.fileno()
    except Exception:  # Libraries' streams fail in ways of their own.
        return None
