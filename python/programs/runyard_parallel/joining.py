"""Makes one file of what the processes wrote to their own copies of a path, where nothing is lost by that."""

from __future__ import annotations

import zlib
from codecs import BOM_UTF8

from . import bundle, header
from .bundle import Stored
from .history import Version
from .step import say, shown

OWN_NAMES = "Give each mini-batch a file name of its own, or return rows and set append_row_to."
_UNSURE_HEADER = "Their first lines are equal, and may be data. Write a header in init(), or use append_row_to."


class Collision(Exception):
    """`versions` have to be kept apart."""

    def __init__(self, versions: list[Version], remedy: str = OWN_NAMES) -> None:
        super().__init__(remedy)
        self.versions = versions
        self.remedy = remedy


def join(path: str, versions: list[Version]) -> list[Stored]:
    """The pieces of the one file or link, in order."""
    pieces = sorted((stored for version in versions for stored in version.pieces), key=Stored.order)
    if len(versions) == 1 and pieces == versions[0].pieces:
        return pieces
    # A script that creates its file if it is missing, and appends otherwise, gives each process one whole piece.
    has_parts = any(stored.piece.kind == "part" for stored in pieces)
    if not has_parts:
        return _only(_distinct(versions))
    was_overwritten = len({version.writer for version in versions}) < len(versions)
    if was_overwritten or any(version.kind != "file" for version in versions):
        return _only(_distinct(versions))
    filled = [stored for stored in pieces if stored.piece.size]
    is_binary = any(bundle.is_binary(stored.head()) for stored in filled)
    if not _can_be_mixed(filled, is_binary):
        return _only(versions)
    from_init = {bundle.digest([stored]): stored for stored in filled if stored.is_from_init}
    parts = [stored for stored in filled if not stored.is_from_init]
    if from_init:
        return _with_one_mark([*from_init.values(), *parts])
    if is_binary:
        return _only(versions, _UNSURE_HEADER) if _unpack_alike(parts) else parts
    line = header.find(path, parts)
    if line is None:
        return _only(versions, _UNSURE_HEADER)
    return _with_one_header(path, parts, line) if line else _with_one_mark(parts)


def _distinct(versions: list[Version]) -> list[Version]:
    by_content: dict[tuple[str, bytes], Version] = {}
    for version in versions:
        by_content.setdefault(version.content(), version)
    return list(by_content.values())


def _only(versions: list[Version], remedy: str = OWN_NAMES) -> list[Stored]:
    if len(versions) > 1:
        raise Collision(versions, remedy)
    return versions[0].pieces


def _can_be_mixed(pieces: list[Stored], is_binary: bool) -> bool:
    # A compressor or a Parquet writer that stays open writes bytes that make sense only in their own order.
    if is_binary and any(stored.piece.left_open for stored in pieces):
        return False
    if any(stored.piece.appended for stored in pieces):
        return True
    # The script did not ask to append, so it must be plain lines, with no footer such as JSON's closing bracket.
    if is_binary or any(stored.is_from_shutdown for stored in pieces):
        return False
    return all(bundle.ends_line(stored.bundle, stored.start + stored.piece.size) for stored in pieces)


def _unpack_alike(parts: list[Stored]) -> bool:
    """Whether they are gzip, and each process began with the same line, which cannot be cut out of that."""
    starts = [stored for stored in parts if stored.piece.offset == 0]
    try:
        heads = [zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(stored.head(), 1 << 16) for stored in starts]
    except zlib.error:
        return False
    return len(starts) > 1 and len(set(map(header.first_line, heads))) == 1


def _with_one_header(path: str, parts: list[Stored], line: bytes) -> list[Stored]:
    starts = [stored for stored in parts if stored.piece.offset == 0]
    if len(starts) > 1:
        say(f"{len(starts)} processes began {shown(path)} with the same header, which is kept once.")
    rest = [stored if stored.piece.offset else stored.cut(len(line), stored.piece.size) for stored in parts]
    return [starts[0].cut(0, len(line)), *rest]


def _with_one_mark(parts: list[Stored]) -> list[Stored]:
    """The encoding utf-8-sig begins each process's copy with a byte order mark."""
    marks: list[Stored] = []
    rest = []
    for stored in parts:
        if stored.piece.offset == 0 and stored.head().startswith(BOM_UTF8):
            marks = [stored.cut(0, len(BOM_UTF8))]
            stored = stored.cut(len(BOM_UTF8), stored.piece.size)
        rest.append(stored)
    return marks + rest
