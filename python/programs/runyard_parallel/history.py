"""Replays what each process did to its own copy of a path."""

from __future__ import annotations

from . import bundle
from .bundle import Stored


class Version:
    """What one process had at a path, until it ended or wrote something else there."""

    def __init__(self, first: Stored) -> None:
        self.pieces = [first]
        # The piece that last gave its permissions.
        self.latest = first

    @property
    def kind(self) -> str:
        kind = self.pieces[0].piece.kind
        return kind if kind in ("folder", "link") else "file"

    @property
    def writer(self) -> str:
        return self.latest.piece.writer

    @property
    def author(self) -> Stored:
        """The piece that it is named after: its first that is not from init(), if it has one."""
        return next((stored for stored in self.pieces if not stored.is_from_init), self.pieces[0])

    def content(self) -> tuple[str, bytes]:
        return self.pieces[0].piece.target, bundle.digest(self.pieces)


def versions(pieces: list[Stored]) -> list[Version]:
    """Those that count, in the order of their authors. `pieces` are all for one path."""
    by_writer: dict[str, list[Version]] = {}
    # What init() wrote comes with each try until one has succeeded.
    unique = {stored.piece: stored for stored in pieces}
    for stored in sorted(unique.values(), key=lambda stored: stored.piece.turn):
        _apply(by_writer.setdefault(stored.piece.writer, []), stored)
    found = sorted((version for own in by_writer.values() for version in own), key=lambda found: found.author.order())
    later = [version for version in found if not version.author.is_from_init]
    was_removed = any(stored.piece.kind == "removed" for stored in pieces)
    was_replaced = any(_replaces_init(version) for version in later)
    if was_removed or was_replaced:
        return later
    if len(later) == len(found):
        return found
    continued = {bundle.digest(version.pieces[:1]) for version in later if version.pieces[0].is_from_init}
    return [version for version in found if version in later or bundle.digest(version.pieces) not in continued]


def _apply(own: list[Version], stored: Stored) -> None:
    kind = stored.piece.kind
    if kind == "removed":
        own.clear()
    elif own and kind in ("part", "mode", "folder"):
        own[-1].latest = stored
        if kind == "part":
            own[-1].pieces.append(stored)
    elif own and stored.piece.supersedes:
        own[-1] = Version(stored)
    elif kind != "mode":
        own.append(Version(stored))


def _replaces_init(version: Version) -> bool:
    first = version.pieces[0]
    return not first.is_from_init and first.piece.kind in ("whole", "link")
