"""Turns delimited text into named columns of strings.

pandas' reader is not used, because it pads short rows and hides which lines a quote has joined.
"""

from __future__ import annotations

from collections import Counter
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from .errors import TableError
from .records import Dialect, OpenQuote, read_records

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE_ROWS = 100
_TITLE_REMEDY = "If there is a title or a comment above the header, remove it."


def find_delimiter(path: str, lines: list[str]) -> str | None:
    """The one that splits the first row, and gives most rows the same number of fields."""
    scores = {}
    for delimiter in _DELIMITERS:
        records = read_records(path, lines, Dialect(delimiter, multi_line=False, trims=True))
        widths = [len(fields) for _, fields in islice(records, _SAMPLE_ROWS)]
        counts = Counter(width for width in widths if width > 1)
        share = max(counts.values()) / len(widths) if counts else 0
        if share and (widths[0] > 1 or share > 0.5):
            scores[delimiter] = (widths[0] > 1, share)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise TableError(
            f"The fields of {path} may be separated by {best[0]!r} or by {best[1]!r}. Put quotes around the values that"
            " hold the other one, or give the `delimiter` in an MLTable."
        )
    return best[0] if best else None


def split(path: str, lines: list[str], dialect: Dialect, has_header: bool, prefers_lines: bool) -> Any:
    """A frame whose index holds each row's line.

    Where the dialect leaves it open, a quote that is not closed in its line is stray or starts a value of several
    lines, whichever gives rows of one width. If both do, it is stray if `prefers_lines`.
    """
    try:
        return _frame(path, lines, dialect, has_header)
    except OpenQuote as quote:
        line = quote.args[0]
    try:
        by_line = _frame(path, lines, dialect._replace(multi_line=False), has_header)
    except TableError:
        return _frame(path, lines, dialect._replace(multi_line=True), has_header)
    if prefers_lines:
        return by_line
    try:
        _frame(path, lines, dialect._replace(multi_line=True), has_header)
    except TableError:
        return by_line
    raise TableError(
        f"The quote in line {line} of {path} may be stray, or may start a value of several lines. Set"
        " `support_multi_line` in an MLTable: to false if each line is a row, or to true."
    )


def _frame(path: str, lines: list[str], dialect: Dialect, has_header: bool) -> Any:
    """Rows may differ from the header by empty fields at the end only if all do, since one alone may be shifted."""
    records = read_records(path, lines, dialect)
    head = list(islice(records, 2 if has_header else 1))
    if not head:
        return pd.DataFrame()
    header_line, header = head.pop(0) if has_header else (0, [])
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    first_line, first = head[0] if head else (header_line, names)
    if has_header and (len(first) < len(names) or any(map(str.strip, first[len(header) :]))):
        raise _uneven(path, (first_line, first), (header_line, header), dialect)
    numbers = []
    cells: list[str] = []
    for line, fields in chain(head, records):
        if len(fields) != len(first):
            raise _uneven(path, (line, fields), (first_line, first), dialect)
        numbers.append(line)
        cells += fields
    frame = pd.DataFrame(np.array(cells, dtype=object).reshape(-1, len(first)), index=numbers, dtype=object)
    if not has_header:
        return frame.rename(columns=lambda position: f"Column{position + 1}")
    return _named(f"line {header_line} of {path}", frame, names)


def _uneven(path: str, row: tuple[int, list[str]], other: tuple[int, list[str]], dialect: Dialect) -> TableError:
    hint = " If quoted values span lines, set `support_multi_line: true`." if dialect.multi_line is False else ""
    return TableError(
        f"Line {row[0]} of {path} has {len(row[1])} fields, but line {other[0]} has {len(other[1])}, when split at"
        f" {dialect.delimiter!r}. Give every row the same number, and put quotes around values that contain the"
        f" delimiter. {_TITLE_REMEDY}{hint}"
    )


def _named(where: str, frame: Any, names: list[str]) -> Any:
    """Without the columns that have neither a name nor values."""
    kept = {}
    for position in frame.columns:
        name = names[position] if position < len(names) else ""
        if not name and not any(map(str.strip, frame[position])):
            continue
        # pandas and R leave the name of their index, the first column, empty.
        if not name and position > 0:
            raise TableError(f"Column {position + 1} has values but no name in {where}. Name it. {_TITLE_REMEDY}")
        if name and names.count(name) > 1:
            raise TableError(
                f"The header in {where} has the column `{name}` {names.count(name)} times. Give each column its own"
                " name, or set `header: no_header` in an MLTable if the file has no header."
            )
        kept[position] = name or ("Column1_" if "Column1" in names else "Column1")
    return frame[list(kept)].rename(columns=kept)
