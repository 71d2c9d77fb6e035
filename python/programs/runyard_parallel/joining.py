"""Makes one file of what the processes wrote to their own copies of a path."""

from __future__ import annotations

import hashlib
import os
import re
from itertools import chain
from typing import Iterable, Iterator

from .bundle import Stored
from .step import say

_REMEDY = "Give each mini-batch a file name of its own, or return rows and set append_row_to."


def content(path: str, pieces: list[Stored]) -> tuple[Iterable[bytes], str]:
    """The file's bytes and a warning, if any. `pieces` are in the order of the mini-batches."""
    current = _current(pieces)
    # A script that creates its file if it is missing and appends otherwise gives each process one whole piece.
    if not any(stored.piece.kind == "part" for stored in current):
        return current[-1].blocks(), _overwritten(path, pieces)
    filled = [stored for stored in current if stored.piece.size]
    if any(stored.piece.left_open for stored in current) and any(map(_is_binary, filled)):
        return _streams(path, filled)
    kept = set(current)
    if any(stored.piece.turn and stored.piece.size and stored not in kept for stored in pieces):
        return _lines(path, filled), f"{path} was both appended to and overwritten, so parts are lost. {_REMEDY}"
    return _lines(path, filled), ""


def _current(pieces: list[Stored]) -> list[Stored]:
    """Without what a writer later replaced, and with what init() wrote first and once."""
    replaced: dict[str, int] = {}
    for piece, _, _ in pieces:
        if piece.replaces:
            replaced[piece.writer] = max(piece.turn, replaced.get(piece.writer, 0))
    kept = [stored for stored in pieces if stored.piece.turn >= replaced.get(stored.piece.writer, 0)]
    from_init = {stored.piece.writer: stored for stored in kept if stored.piece.turn == 0}
    return [*from_init.values(), *(stored for stored in kept if stored.piece.turn)]


def _overwritten(path: str, pieces: list[Stored]) -> str:
    contenders = [stored for stored in pieces if stored.piece.kind == "whole" and stored.piece.turn] or pieces
    if len(contenders) == 1:
        return ""
    last = _digest(contenders[-1])
    if all(_digest(stored) == last for stored in contenders[:-1]):
        return ""
    return f"{path} was written {len(contenders)} times with different contents, and only the last is kept. {_REMEDY}"


def _streams(path: str, pieces: list[Stored]) -> tuple[Iterable[bytes], str]:
    """A compressor or a parquet writer that stays open writes bytes that make sense only in their own order."""
    pieces = sorted(pieces, key=lambda stored: (stored.piece.writer, stored.piece.offset))
    warning = ""
    if sum(stored.piece.size for stored in pieces) != pieces[-1].piece.offset + pieces[-1].piece.size:
        warning = (
            f"{path} is a binary file that several processes, or a failed try, kept open. Its parts are joined, which"
            f" not every format allows. {_REMEDY}"
        )
    return chain.from_iterable(stored.blocks() for stored in pieces), warning


def _lines(path: str, pieces: list[Stored]) -> Iterator[bytes]:
    from_init = {_digest(stored): stored for stored in pieces if stored.piece.turn == 0}
    from_batches = [stored for stored in pieces if stored.piece.turn]
    for stored in from_init.values():
        yield from stored.blocks()
    header = b"" if from_init else _header(path, from_batches)
    yield header
    for stored in from_batches:
        yield from stored.blocks(skip=0 if stored.piece.offset else len(header))


def _header(path: str, pieces: list[Stored]) -> bytes:
    """The line that each process wrote because its copy was new, and that a shared file would have once, on top.

    It must look like column names and occur nowhere else, since leaving out a line of data would be worse.
    """
    starts = [stored for stored in pieces if stored.piece.offset == 0]
    lines = {b"".join(_start(stored).partition(b"\n")[:2]) for stored in starts}
    if len(lines) != 1:
        return b""
    line = lines.pop()
    names = [name.strip(b'" ') for name in re.split(rb"[,;\t|]", line.rstrip(b"\r\n"))]
    is_table = len(names) > 1 or os.path.splitext(path)[1].lower() in (".csv", ".tsv")
    is_names = len(set(names)) == len(names) and not any(
        re.fullmatch(rb"[-+.\d][-+.:\deE ]*|[{\[].*", name) for name in names
    )
    if not (line.endswith(b"\n") and is_table and is_names) or b"\0" in line:
        return b""
    if sum(_occurrences(line, stored) for stored in pieces) != len(starts):
        return b""
    if len(starts) > 1:
        say(f"Every process began {path} with the same line, which is kept once, as the header.")
    return line


def _occurrences(line: bytes, stored: Stored) -> int:
    count, carried = 0, b"\n"
    for block in stored.blocks():
        count += (carried + block).replace(b"\n", b"\n\n").count(b"\n" + line)
        carried = (carried + block)[-len(line) :]
    return count


def _start(stored: Stored) -> bytes:
    return next(stored.blocks(), b"")


def _is_binary(stored: Stored) -> bool:
    return b"\0" in _start(stored)


def _digest(stored: Stored) -> bytes:
    digest = hashlib.sha256()
    for block in stored.blocks():
        digest.update(block)
    return digest.digest()
