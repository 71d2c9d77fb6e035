"""Splits delimited text into named columns of strings. pandas' reader would pad short rows without a word."""

from __future__ import annotations

import csv
import re
from collections import Counter
from itertools import chain, islice
from typing import Iterator, NamedTuple

from .errors import TableError

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SAMPLE_ROWS = 100
_CHUNK_ROWS = 500
_TITLE_REMEDY = "If there is a title or a comment above the header, remove it."


class Sheet(NamedTuple):
    columns: dict[str, list[str]]
    delimiter: str


def parse(path: str, text: str, declared: str, has_header: bool) -> Sheet:
    csv.field_size_limit(2**31 - 1)
    hint = re.match(r'(?i)"?sep=(.)"?[,;\t]*(?=[\r\n])', text)
    if hint:
        # The line ending stays, so that line numbers are those of the file.
        text = text[hint.end() :]
    delimiter = hint.group(1) if hint else _delimiter(path, text, declared)
    rows = _rows(path, text, delimiter)
    first = next(rows, None)
    if first is None:
        raise TableError(f"{path} is empty. Put a header and rows in it, or leave it out of the data.")
    header = [cell.strip() for cell in first[1]] if has_header else [""] * len(first[1])
    cells: list[list[str]] = [[] for _ in header]
    checked = _of_one_width(path, rows if has_header else chain([first], rows), first)
    if has_header and len(header) > 1:
        # Files that were joined end to end repeat their header.
        checked = (row for row in checked if row != first[1])
    for chunk in iter(lambda: list(islice(checked, _CHUNK_ROWS)), []):
        for column, values in zip(cells, zip(*chunk)):
            column.extend(map(str.strip, values))
    if has_header:
        _check_header(f"line {first[0]} of {path}", header, cells)
        _refuse_totals(path, cells)
    while not header[-1] and not any(cells[-1]):
        del header[-1], cells[-1]
    columns = {}
    for index, (name, column) in enumerate(zip(header, cells)):
        if name or any(column) or not has_header:
            made_up = f"Column{index + 1}"
            columns[name or (f"{made_up}_" if made_up in header else made_up)] = column
    return Sheet(columns, delimiter)


def _rows(path: str, text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the number of its first line."""
    lines = (match.group() for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(
            f"Line {line} of {path} has a quote that is not closed where its value ends ({error}). Put the whole value"
            ' in quotes, and write a quote within it as "".'
        ) from None


def _delimiter(path: str, text: str, declared: str) -> str:
    """The one that gives most rows the same number of fields. A declared `,` is often just the default."""
    shares = {}
    for candidate in dict.fromkeys([declared, ",", ";", "\t", "|"]):
        rows = [row for _, row in islice(_rows(path, text[: 1 << 20], candidate, strict=False), _SAMPLE_ROWS)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        share = max(widths.values()) / len(rows) if widths else 0
        if share and (len(rows[0]) > 1 or share > 0.5):
            shares[candidate] = (len(rows[0]) > 1, share)
    best = [candidate for candidate, share in shares.items() if share == max(shares.values())]
    if best[:2] in ([",", ";"], [",", "\t"]):
        body = "".join(match.group() for match in islice(_LINE.finditer(text), 1, _SAMPLE_ROWS))
        if not re.search(r"(?<!\d),|,(?!\d)", body):
            return best[1]
    return best[0] if best else declared


def _of_one_width(
    path: str, rows: Iterator[tuple[int, list[str]]], first: tuple[int, list[str]]
) -> Iterator[list[str]]:
    """Rows may differ from the header by empty fields at the end only if all do, since one alone may be shifted."""
    width = len(first[1])
    named = max(index for index, cell in enumerate(first[1]) if cell.strip()) + 1
    model = None
    for line, row in rows:
        model = model or (line, row)
        if len(row) != len(model[1]) and len(row) == width:
            line, row = model
        elif len(row) == len(model[1]) >= named and not any(map(str.strip, row[width:])):
            yield row
            continue
        remedy = "Give every row the same number, and put quotes around values that contain the delimiter."
        raise TableError(
            f"Line {line} of {path} has {len(row)} fields, but line {first[0]} has {width}. {remedy}"
            + (f" {_TITLE_REMEDY}" if line == model[0] else "")
        )


def _check_header(where: str, header: list[str], cells: list[list[str]]) -> None:
    names = [name for name in header if name]
    unnamed = [index for index, name in enumerate(header) if not name and any(cells[index])]
    # pandas and R leave the name of their index, the first column, empty.
    if unnamed not in ([], [0]):
        raise TableError(f"Column {unnamed[-1] + 1} has values but no name in {where}. Name it. {_TITLE_REMEDY}")
    for name, count in Counter(names).items():
        if count > 1:
            raise TableError(
                f"The header in {where} has the column `{name}` {count} times. Give each column its own name, or set"
                " `header: no_header` in an MLTable if the file has no header."
            )


def _refuse_totals(path: str, cells: list[list[str]]) -> None:
    """A spreadsheet's sum would pass for one more row of data."""
    if len(cells[0]) < 3 or cells[0][-1] in cells[0][:-1]:
        return
    if re.fullmatch(r"(?i)(grand )?totals?:?|sum(me)?:?|gesamt:?", cells[0][-1]):
        raise TableError(
            f"The last row of {path} starts with `{cells[0][-1]}`, so it is a sum and not data. Remove it."
        )
