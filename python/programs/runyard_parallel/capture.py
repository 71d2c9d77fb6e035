"""The private outputs of one process, and what each call into the script changed in them."""

from __future__ import annotations

import os
import re
import uuid
import zlib
from itertools import islice
from typing import IO, NamedTuple

from . import bundle, journal, tree
from .bundle import Piece
from .step import Step
from .tree import Entry
from .watcher import Events, Watcher

_EDGE_BYTES = 1 << 16


class _Seen(NamedTuple):
    """A path as it was last saved."""

    kind: str
    mode: int
    target: str = ""
    size: int = 0
    stamp: tuple[int, ...] = ()
    checksum: int = 0
    edges: int | None = None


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
        self._seen: dict[str, _Seen] = {}
        # Those in which a change may have gone unseen.
        self._doubtful: set[str] = set()
        self._openings = self._earlier_openings = journal.take(self.journal)
        self._watcher = Watcher()
        for name, real in step.output_paths().items():
            private = self._private[real] = os.path.join(self.folder, name, os.path.basename(real))
            root = self._roots[name] = os.path.dirname(private) if name in step.file_outputs else private
            os.makedirs(root)
            self._watcher.add(root)
            # In case the script deletes the output's folder and makes it again.
            self._watcher.add(os.path.dirname(root))

    def close(self) -> None:
        self._watcher.close()

    def redirect(self, text: str) -> str:
        """Replaces the outputs' paths, but not a longer name that starts or ends like one."""
        if not self._private:
            return text
        paths = "|".join(map(re.escape, sorted(self._private, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.])(?:{paths})(?![\w.-])", lambda match: self._private[match.group()], text)

    def piece(self, kind: str) -> Piece:
        return Piece(kind, writer=self._writer, turn=self._turn)

    def save(self, target: IO[bytes], is_last: bool = False) -> list[Piece]:
        """Writes what has changed since the last call. The last call also reads the doubtful files in full."""
        self._turn += 1
        self._earlier_openings = self._openings
        self._openings = journal.take(self.journal)
        events = self._watcher.take()
        touched = events or Events(set(), set())
        # The journal is asked too, since a file that is mapped into memory changes without an event.
        suspects = touched.paths | self._openings.truncated | self._openings.still_open
        if is_last:
            suspects |= self._doubtful
        pieces = []
        for output, root in self._roots.items():
            starts = {root} if is_last or events is None else self._starts(root, suspects)
            found = {path: entry for start in starts for path, entry in tree.walk(root, start, self._watcher.add)}
            for path in touched.folders:
                if tree.is_within(path, root) and self._is_folder(path) and starts.isdisjoint(tree.parents(path, root)):
                    found.update(islice(tree.walk(root, path, self._watcher.add), 1))
            if root in found and found.pop(root).kind != "folder":
                raise NotADirectoryError(f"the output `{output}` is no longer a folder; write files inside it")
            for path in self._removed(root, starts, found):
                del self._seen[path]
                pieces.append(self.piece("removed")._replace(output=output, path=path[len(root) + 1 :]))
                bundle.write(target, pieces[-1])
            for path, entry in found.items():
                before = self._seen.get(path)
                if before and before.stamp == _stamp(entry) and path not in suspects:
                    continue
                piece = self._change(path, entry, is_last)
                checksum = before.checksum if before else 0
                if piece:
                    pieces.append(piece._replace(output=output, path=path[len(root) + 1 :], mode=entry.mode))
                    checksum = bundle.write(target, pieces[-1], path, 0 if piece.kind == "whole" else checksum)
                self._seen[path] = _see(path, entry, checksum)
                # Only its edges may have been read, or it may change within one tick of the clock and with no event.
                if before or events is None or path in self._openings.still_open:
                    self._doubtful.add(path)
        return pieces

    def _starts(self, root: str, suspects: set[str]) -> set[str]:
        """The topmost of `suspects` in one output."""
        starts = set()
        for path in suspects:
            if not tree.is_within(path, root) or not suspects.isdisjoint(tree.parents(path, root)):
                continue
            # Events in a renamed folder come under its old name too, which may be a link by now.
            parent = os.path.dirname(path)
            if root in (path, parent) or self._is_folder(parent):
                starts.add(path)
        return starts

    def _is_folder(self, path: str) -> bool:
        return path in self._seen and self._seen[path].kind == "folder"

    def _removed(self, root: str, starts: set[str], found: dict[str, Entry]) -> list[str]:
        known = [start for start in starts if start in self._seen]
        folders = tuple(f"{start}/" for start in starts if start == root or self._is_folder(start))
        if folders:
            known += [path for path in self._seen if path.startswith(folders)]
        return [path for path in known if path not in found or found[path].kind != self._seen[path].kind]

    def _change(self, path: str, entry: Entry, is_last: bool) -> Piece | None:
        before = self._seen.get(path)
        if entry.kind != "file":
            is_same = before and (before.mode, before.target) == (entry.mode, entry.target)
            return None if is_same else self.piece(entry.kind)._replace(target=entry.target)
        size = entry.status.st_size
        truncated = path in self._openings.truncated
        appended = path in self._openings.appended and not truncated
        stayed_open = path in self._earlier_openings.still_open and not truncated
        is_updated = stayed_open and path in self._earlier_openings.open_to_update
        whole = self.piece("whole")._replace(size=size, left_open=path in self._openings.still_open)
        if before is None:
            return whole._replace(kind="part", appended=True) if appended else whole
        # Reading all of a growing file after every mini-batch would take quadratic time.
        is_growing = appended or (size > before.size and not truncated) or (stayed_open and not is_updated)
        if size >= before.size and _starts_as_before(path, before, by_edges=is_growing and not is_last):
            if size == before.size:
                return None if entry.mode == before.mode else self.piece("mode")
            # A script that reads its file and writes it back with more lines is appending too.
            if appended or stayed_open or not before.size or bundle.ends_line(path, before.size):
                return whole._replace(kind="part", offset=before.size, size=size - before.size, appended=appended)
        is_same_file = before.stamp[0] == entry.status.st_ino
        is_database = is_updated and is_same_file and bundle.is_binary(next(bundle.blocks(path, 0, size), b""))
        return whole._replace(supersedes=is_database)


def _stamp(entry: Entry) -> tuple[int, ...]:
    return entry.status.st_ino, entry.status.st_size, entry.status.st_mtime_ns, entry.status.st_ctime_ns


def _see(path: str, entry: Entry, checksum: int) -> _Seen:
    size = entry.status.st_size
    edges = _edges(path, size) if entry.kind == "file" and size > 2 * _EDGE_BYTES else None
    return _Seen(entry.kind, entry.mode, entry.target, size, _stamp(entry), checksum, edges)


def _starts_as_before(file: str, before: _Seen, by_edges: bool) -> bool:
    if by_edges and before.edges is not None:
        return _edges(file, before.size) == before.edges
    checksum = 0
    for block in bundle.blocks(file, 0, before.size):
        checksum = zlib.crc32(block, checksum)
    return checksum == before.checksum


def _edges(file: str, size: int) -> int:
    """A checksum of both ends of the first `size` bytes."""
    with open(file, "rb") as stream:
        checksum = zlib.crc32(stream.read(_EDGE_BYTES))
        stream.seek(size - _EDGE_BYTES)
        return zlib.crc32(stream.read(_EDGE_BYTES), checksum)
