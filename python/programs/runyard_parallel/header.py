"""Tells a table's header, which each process writes because its copy is new, from a first row that repeats."""

from __future__ import annotations

import csv
import os
import re
from itertools import islice

from .bundle import Stored

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MISSING = ("", "na", "n/a", "nan", "none", "null", "inf", "-inf", "-", "?")
_SAMPLE_PARTS = 50
_SAMPLE_LINES = 200


def find(path: str, parts: list[Stored]) -> bytes | None:
    """Empty if there is no header, and None if that cannot be told. `parts` are text, in the order of the result."""
    starts = [stored for stored in parts if stored.piece.offset == 0]
    lines = {first_line(stored.head()) for stored in starts}
    if len(lines) != 1:
        return b""
    line = lines.pop()
    if not line.endswith(b"\n") or line.startswith((b"{", b"[")):
        return b""
    # Then it is data, or a header that the script writes for each mini-batch, as it would in a shared file.
    if sum(_occurrences(line, stored) for stored in parts) != len(starts):
        return b""
    names, rows = _sample(line, parts)
    has_columns = len(names) > 1 and all(len(row) == len(names) for row in rows)
    if not has_columns and os.path.splitext(path)[1].lower() not in (".csv", ".tsv"):
        return b""
    if len(set(names)) < len(names) or any(map(_NUMBER.fullmatch, names)):
        return b"" if len(starts) == 1 else None
    return line if _is_header(names, rows, parts) else None


def first_line(head: bytes) -> bytes:
    return b"".join(head.partition(b"\n")[:2])


def _is_header(names: list[str], rows: list[list[str]], parts: list[Stored]) -> bool:
    """It makes its part a line longer than the others, or has a name where all other rows have a number."""
    first_lengths = {_count_lines(stored) for stored in parts if stored.piece.offset == 0}
    later = [_count_lines(stored) for stored in parts if stored.piece.offset]
    # The last mini-batch may be a short one.
    later_lengths = set(later[:-1] or later)
    if len(later_lengths) == 1 and first_lengths == {length + 1 for length in later_lengths}:
        return True
    if first_lengths == {1} or (len(later_lengths) == 1 and first_lengths == later_lengths):
        return False
    if any(len(row) != len(names) for row in rows):
        return False
    return any(name.lower() not in _MISSING and _is_numeric(column) for name, column in zip(names, zip(*rows)))


def _is_numeric(column: tuple[str, ...]) -> bool:
    values = [value for value in column if value.lower() not in _MISSING]
    return bool(values) and all(map(_NUMBER.fullmatch, values))


def _sample(line: bytes, parts: list[Stored]) -> tuple[list[str], list[list[str]]]:
    """The cells of `line`, and those of some other lines."""
    lines = [line]
    for stored in parts[:_SAMPLE_PARTS]:
        whole_lines = (found for found in stored.head().splitlines(keepends=True) if found.endswith(b"\n"))
        lines += islice((found for found in whole_lines if found != line), _SAMPLE_LINES)
    texts = [found.decode("latin-1") for found in lines]
    try:
        names, *rows = csv.reader(texts, delimiter=max(",;\t|", key=texts[0].count), skipinitialspace=True)
    except csv.Error:
        return [], []
    return names, [row for row in rows if row]


def _count_lines(stored: Stored) -> int:
    return sum(block.count(b"\n") for block in stored.blocks())


def _occurrences(line: bytes, stored: Stored) -> int:
    count, carried = 0, b"\n"
    for block in stored.blocks():
        count += (carried + block).replace(b"\n", b"\n\n").count(b"\n" + line)
        carried = (carried + block)[-len(line) :]
    return count
