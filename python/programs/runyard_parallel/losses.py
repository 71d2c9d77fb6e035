"""Finds results that may have gone with a process that crashed, was replaced, or was on a lost node."""

from __future__ import annotations

from . import bundle
from .bundle import Stored
from .history import Version
from .step import shown


def find(pieces: list[Stored], versions: list[Version]) -> list[str]:
    """A message, if there are any. The mini-batches that such a process had finished are not run again."""
    ended = {stored.piece.writer for stored in pieces if stored.piece.kind == "ended"}
    first_batches = {stored.piece.writer: stored.batch for stored in pieces if stored.piece.kind == "begun"}
    lost = {writer: batch for writer, batch in first_batches.items() if writer not in ended}
    if not lost:
        return []
    for version in versions:
        last = version.pieces[-1]
        if version.writer in lost and last.piece.left_open and bundle.is_binary(version.pieces[0].head()):
            return [
                f"{_name(last)} is unfinished: the process that ran mini-batch {lost[version.writer]} ended early"
                " while it was open. Write and close a file for each mini-batch."
            ]
    remedy = (
        f"but the process that ran mini-batch {next(iter(lost.values()))} ended early, so results may be missing."
        " Write them in run(), and close its files there."
    )
    for stored in pieces:
        if stored.is_from_shutdown and (stored.piece.size or stored.piece.target):
            return [f"{_name(stored)} is written when a process shuts down, {remedy}"]
    # With no process that got that far, nothing shows whether shutdown() writes.
    if not ended and any(stored.piece.has_shutdown for stored in pieces):
        return [f"The script has a shutdown(), {remedy}"]
    return []


def _name(stored: Stored) -> str:
    return shown(f"{stored.piece.output}/{stored.piece.path}")
