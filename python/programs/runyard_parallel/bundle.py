"""The results of one try as one artifact, so that they are stored completely or not at all.

The file is a sequence of pieces, each a line of JSON followed by `size` bytes.
"""

from __future__ import annotations

import json
import os
from typing import IO, Iterator, NamedTuple

from .step import StepError

NAME = "results"
_BLOCK_BYTES = 1 << 20


class Piece(NamedTuple):
    kind: str  # rows, folder, whole or part
    output: str = ""
    path: str = ""  # within the output; empty for the output itself
    size: int = 0
    offset: int = 0  # in the writer's own copy of the file
    writer: str = ""  # names one process
    turn: int = 0  # counts the writer's calls; init() is 0
    replaces: bool = False  # what this writer stored of the file before is void
    left_open: bool = False
    executable: bool = False


class Stored(NamedTuple):
    piece: Piece
    bundle: str
    start: int

    def blocks(self, skip: int = 0) -> Iterator[bytes]:
        return blocks(self.bundle, self.start + skip, self.piece.size - skip)


def write(bundle: IO[bytes], piece: Piece, source: str = "") -> None:
    bundle.write(json.dumps(piece._asdict()).encode() + b"\n")
    if piece.size:
        bundle.writelines(blocks(source, piece.offset, piece.size))


def read(path: str) -> Iterator[Stored]:
    with open(path, "rb") as file:
        for line in iter(file.readline, b""):
            try:
                piece = Piece(**json.loads(line))
            except (ValueError, TypeError):
                raise StepError(f"The stored results in {path} are damaged. Run the step again.") from None
            yield Stored(piece, path, file.tell())
            file.seek(piece.size, os.SEEK_CUR)


def blocks(path: str, start: int, size: int) -> Iterator[bytes]:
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
