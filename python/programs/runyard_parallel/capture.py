"""The private outputs of one process, and what each call into the script changed in them."""

from __future__ import annotations

import os
import re
import stat
import uuid
import zlib
from contextlib import suppress
from typing import IO, Iterator, NamedTuple

from . import bundle, journal
from .bundle import Piece
from .step import Step
from .watcher import Watcher

_EDGE_BYTES = 1 << 16


class _Seen(NamedTuple):
    size: int
    stamp: tuple[int, int]
    edges: int


class Change(NamedTuple):
    piece: Piece
    file: str
    is_new: bool


class Capture:
    """Files stay in place after they are stored, because the script may hold them open or read them back."""

    def __init__(self, step: Step, scratch: str) -> None:
        self.folder = os.path.join(scratch, "outputs")
        self.journal = os.path.join(scratch, "journal")
        open(self.journal, "wb").close()
        self._writer = uuid.uuid4().hex
        self._turn = -1
        self._roots: dict[str, str] = {}
        self._private: dict[str, str] = {}
        self._files: dict[str, _Seen] = {}
        self._folders: set[str] = set()
        self._watcher = Watcher()
        for name, real in step.output_paths().items():
            root = self._roots[name] = self._private[real] = os.path.join(self.folder, name, os.path.basename(real))
            os.makedirs(os.path.dirname(root) if name in step.file_outputs else root)
            if name not in step.file_outputs:
                self._folders.add(root)
                self._watcher.add(root)
            self._watcher.add(os.path.dirname(root))

    def close(self) -> None:
        self._watcher.close()

    def redirect(self, text: str) -> str:
        """Replaces the outputs' paths, but not a longer name that starts or ends like one."""
        if not self._private:
            return text
        paths = "|".join(map(re.escape, sorted(self._private, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.])(?:{paths})(?![\w.-])", lambda match: self._private[match.group()], text)

    def changes(self) -> list[Change]:
        """Since the last call."""
        self._turn += 1
        openings = journal.take(self.journal)
        touched = self._watcher.take()
        # A file that is mapped into memory changes without an event.
        starts = set(self._roots.values()) if touched is None else touched | openings.still_open
        found: dict[str, os.stat_result] = {}
        for start in sorted(starts):
            if start not in found:
                found.update(self._walk(start))
        self._forget_removed(starts, found)
        changes = []
        for output, root in self._roots.items():
            for file, status in found.items():
                if not f"{file}/".startswith(f"{root}/") or file in self._folders:
                    continue
                before = self._files.get(file)
                if stat.S_ISDIR(status.st_mode):
                    self._folders.add(file)
                piece = Piece("folder") if file in self._folders else self._look_at(file, status, before, openings)
                if piece:
                    piece = piece._replace(output=output, path=file[len(root) + 1 :])
                    changes.append(Change(piece._replace(writer=self._writer, turn=self._turn), file, before is None))
        return changes

    def undo(self, changes: list[Change]) -> None:
        """So that the next try does not find its work half done. What cannot be undone is never stored again."""
        for piece, file, is_new in reversed(changes):
            with suppress(OSError):
                if piece.kind == "folder":
                    os.rmdir(file)
                    self._folders.remove(file)
                elif piece.left_open:
                    continue
                elif is_new:
                    os.remove(file)
                    del self._files[file]
                elif piece.kind == "part":
                    os.truncate(file, piece.offset)
                    self._files[file] = _see(file, os.stat(file))

    def _walk(self, path: str) -> Iterator[tuple[str, os.stat_result]]:
        """Follows links, since what they point to may be on this node only. A folder comes before its contents."""
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        if stat.S_ISREG(status.st_mode):
            self._folders.discard(path)
            yield path, status
        elif stat.S_ISDIR(status.st_mode):
            self._watcher.add(path)
            yield path, status
            for name in os.listdir(path):
                yield from self._walk(f"{path}/{name}")

    def _forget_removed(self, starts: set[str], found: dict[str, os.stat_result]) -> None:
        folders = tuple(f"{start}/" for start in starts & self._folders)
        below = [path for path in (*self._files, *self._folders) if path.startswith(folders)] if folders else []
        for path in (*starts, *below):
            if path not in found:
                self._files.pop(path, None)
                self._folders.discard(path)

    def _look_at(
        self, file: str, status: os.stat_result, before: _Seen | None, openings: journal.Openings
    ) -> Piece | None:
        truncated, appended, left_open = (
            file in paths for paths in (openings.truncated, openings.appended, openings.still_open)
        )
        size = status.st_size
        # The journal is asked too, because two writes can fall within one tick of the file system's clock.
        if before and (before.size, before.stamp) == (size, _stamp(status)) and not truncated:
            return None
        self._files[file] = _see(file, status)
        whole = Piece("whole", size=size, left_open=left_open, executable=bool(status.st_mode & stat.S_IXUSR))
        if before is None:
            return whole._replace(kind="part") if left_open or (appended and not truncated) else whole
        has_grown = size > before.size and _edges(file, before.size) == before.edges
        # A script that reads its file and writes it back with more lines is appending too.
        if has_grown and (not truncated or _ends_line(file, before.size)):
            return whole._replace(kind="part", offset=before.size, size=size - before.size)
        if (
            (appended or left_open)
            and not truncated
            and self._files[file].edges == before.edges
            and size <= _EDGE_BYTES
        ):
            return None
        return whole._replace(replaces=True)


def write(changes: list[Change], target: IO[bytes]) -> None:
    for change in changes:
        bundle.write(target, change.piece, change.file)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


def _see(file: str, status: os.stat_result) -> _Seen:
    return _Seen(status.st_size, _stamp(status), _edges(file, status.st_size))


def _edges(file: str, size: int) -> int:
    """A checksum of both ends of the first `size` bytes. All of them would be read again after every mini-batch."""
    count = min(size, _EDGE_BYTES)
    with open(file, "rb") as stream:
        head = stream.read(count)
        stream.seek(size - count)
        return zlib.crc32(head + stream.read(count))


def _ends_line(file: str, size: int) -> bool:
    return size > 0 and b"".join(bundle.blocks(file, size - 1, 1)) == b"\n"
