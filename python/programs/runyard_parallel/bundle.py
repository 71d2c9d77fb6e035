"""The results of one try as one artifact, so that they are stored completely or not at all.

The file is a sequence of pieces, each a line of JSON followed by `size` bytes. The kinds of piece are:

    rows     what run() returned
    whole    a file, from its start
    part     the new end of a file that has grown, or the start of one that was opened for appending
    mode     a file's new permissions
    folder   a folder that is new, or has new permissions
    link     a link within the output
    removed  the writer has deleted or renamed the path
    begun    the writer has done a mini-batch
    ended    the writer has stored everything
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import zlib
from typing import IO, Iterable, Iterator, NamedTuple

from .step import StepError

NAME = "results"
_BLOCK_BYTES = 1 << 20
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x06\x0e-\x1a]")


class Piece(NamedTuple):
    kind: str
    output: str = ""
    path: str = ""  # within the output's folder
    size: int = 0
    offset: int = 0  # in the writer's own copy of the file
    writer: str = ""  # names one process
    turn: int = 0  # counts the writer's calls; init() is 0
    mode: int = 0
    target: str = ""  # of a link
    appended: bool = False  # the file was opened for appending
    left_open: bool = False
    supersedes: bool = False  # a newer state of an open database, which holds what the earlier states held
    has_shutdown: bool = False  # of `begun`: the writer may be holding results in memory


class Stored(NamedTuple):
    piece: Piece
    bundle: str
    start: int
    batch: int | None  # None for what came after a process's last mini-batch

    @property
    def is_from_init(self) -> bool:
        return self.piece.turn == 0

    @property
    def is_from_shutdown(self) -> bool:
        return self.batch is None

    def order(self) -> tuple[bool, bool, int]:
        """init(), the mini-batches by number, and then shutdown()."""
        return not self.is_from_init, self.is_from_shutdown, self.batch or 0

    def blocks(self) -> Iterator[bytes]:
        return blocks(self.bundle, self.start, self.piece.size)

    def head(self) -> bytes:
        return next(self.blocks(), b"")

    def cut(self, start: int, end: int) -> Stored:
        return self._replace(piece=self.piece._replace(size=end - start), start=self.start + start)


def write(bundle: IO[bytes], piece: Piece, source: str = "", checksum: int = 0) -> int:
    """Returns `checksum`, continued over the piece's bytes."""
    bundle.write(json.dumps(piece._asdict()).encode() + b"\n")
    for block in blocks(source, piece.offset, piece.size):
        bundle.write(block)
        checksum = zlib.crc32(block, checksum)
    return checksum


def read(path: str, batch: int | None) -> Iterator[Stored]:
    with open(path, "rb") as file:
        for line in iter(file.readline, b""):
            try:
                piece = Piece(**json.loads(line))
            except (ValueError, TypeError):
                raise StepError(f"The stored results in {path} are damaged. Run the step again.") from None
            yield Stored(piece, path, file.tell(), batch)
            file.seek(piece.size, os.SEEK_CUR)


def blocks(path: str, start: int, size: int) -> Iterator[bytes]:
    if not size:
        return
    with open(path, "rb") as file:
        file.seek(start)
        while size > 0:
            block = file.read(min(size, _BLOCK_BYTES))
            if not block:
                raise StepError(
                    f"{path} ends {size} bytes early. It was cut short, or changed while it was being read."
                )
            size -= len(block)
            yield block


def ends_line(path: str, end: int) -> bool:
    return end > 0 and next(blocks(path, end - 1, 1)) == b"\n"


def is_binary(head: bytes) -> bool:
    return bool(_CONTROL_CHARACTER.search(head, 0, 8192))


def digest(pieces: Iterable[Stored]) -> bytes:
    hashed = hashlib.sha256()
    for stored in pieces:
        for block in stored.blocks():
            hashed.update(block)
    return hashed.digest()
