"""Splits lines of delimited text into fields.

The csv module and pandas do not say which fields were quoted, and drop the quotes of `"Big" apple`.
"""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from .errors import TableError


class Dialect(NamedTuple):
    delimiter: str
    # Whether a quoted value may go on in the next line, or None if nothing says so.
    multi_line: bool | None
    # Whether spaces around a value are dropped, unless they are within its quotes.
    trims: bool


class OpenQuote(Exception):
    """The line of this number ends within quotes, and the dialect does not say what that means."""


def read_records(path: str, lines: list[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the number of its first line."""
    splitter = _Splitter(path, dialect)
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        fields = splitter.quoted(number, line, numbered) if '"' in line else splitter.plain(line)
        # A table of one column writes a missing value as "".
        if any(map(str.strip, fields)) or line == '""':
            yield number, fields


class _Splitter:
    def __init__(self, path: str, dialect: Dialect) -> None:
        self._path = path
        self._dialect = dialect
        delimiter = re.escape(dialect.delimiter)
        padding = rf"[^\S{delimiter}]*" if dialect.trims else ""
        # A field's opening quote, what is quoted, its closing quote, and the rest. Each may be empty.
        self._field = re.compile(rf'{delimiter}(?:{padding}(")([^"]*(?:""[^"]*)*)("?))?([^{delimiter}]*)')

    def plain(self, line: str) -> list[str]:
        fields = line.split(self._dialect.delimiter)
        return list(map(str.strip, fields)) if self._dialect.trims else fields

    def quoted(self, number: int, line: str, following: Iterator[tuple[int, str]]) -> list[str]:
        """Takes from `following` the lines that a quoted value spans."""
        parts = self._field.findall(self._dialect.delimiter + line)
        opening, inside, closing, _ = parts[-1]
        if closing or not opening:
            return self._values(parts)
        if self._dialect.multi_line is None:
            raise OpenQuote(number)
        if not self._dialect.multi_line:
            return self._values(parts[:-1]) + self.plain(opening + inside)
        while opening and not closing:
            parts[-1:] = self._continued(number, inside, following)
            opening, inside, closing, _ = parts[-1]
        return self._values(parts)

    def _continued(self, number: int, start: str, following: Iterator[tuple[int, str]]) -> list[tuple[str, ...]]:
        """The field that is open at the end of a line, and the fields after it in the line that closes it."""
        lines = [start]
        for _, line in following:
            lines.append(line)
            if '"' in line.replace('""', ""):
                break
        parts = self._field.findall(self._dialect.delimiter + '"' + "\n".join(lines))
        _, _, closing, rest = parts[0]
        if not closing or rest.strip():
            raise TableError(
                f"Line {number} of {self._path} has a quote that is not closed where its value ends. Put the whole"
                ' value in quotes, and write a quote within it as "".'
            )
        return parts

    def _values(self, parts: list[tuple[str, ...]]) -> list[str]:
        trims = self._dialect.trims
        values = []
        for opening, inside, closing, rest in parts:
            if opening and not rest.strip():
                values.append(inside.replace('""', '"') + ("" if trims else rest))
            else:
                # Quotes that do not enclose the whole value are a part of it.
                written = opening + inside + closing + rest
                values.append(written.strip() if trims else written)
        return values
