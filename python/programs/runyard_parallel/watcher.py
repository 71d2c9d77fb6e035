"""Which paths changed, from inotify. Looking at every output after each mini-batch would take quadratic time."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from typing import NamedTuple

from .machine import call_libc

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")


class Events(NamedTuple):
    paths: set[str]
    # Folders of which only the permissions or times changed, so that they need not be listed.
    folders: set[str]


class Watcher:
    def __init__(self) -> None:
        self._descriptor = call_libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        # Links and renames give a folder several paths.
        self._folders: dict[int, set[str]] = {}

    def add(self, folder: str) -> None:
        mask = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
        watch = call_libc("inotify_add_watch", self._descriptor, os.fsencode(folder), mask)
        if watch < 0:
            self.close()
        else:
            self._folders.setdefault(watch, set()).add(folder)

    def take(self) -> Events | None:
        """Since the last call. None if anything may have changed, as when a limit of the kernel was reached."""
        if self._descriptor < 0:
            return None
        found = Events(set(), set())
        is_complete = True
        with suppress(BlockingIOError):
            while True:
                events, offset = os.read(self._descriptor, 1 << 16), 0
                while offset < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
                    is_complete &= not mask & _OVERFLOW
                    paths = found.folders if mask == _ATTRIB | _IS_FOLDER else found.paths
                    paths.update(f"{folder}/{name}" for folder in self._folders.get(watch, ()) if name)
        return found if is_complete else None

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
