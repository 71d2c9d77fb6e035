"""Numbers written with a decimal point or a decimal comma, with or without thousands separators."""

from __future__ import annotations

import re
from typing import Iterable, Sequence

from .errors import TableError

_SPACERS = " '\u2019\u00a0\u202f\u2009"
_DECORATED = re.compile(f"[,\u2212{_SPACERS}]")


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}{_SPACERS}]\d{{3}})+"
    if group == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    digits = rf"(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+\u2212]?(?:(?:{digits})(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?)", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _SPACERS),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACERS),
}


def is_number(value: str) -> bool:
    return any(pattern.fullmatch(value) for pattern in _PATTERNS.values())


def possible_marks(values: Sequence[str]) -> list[str]:
    """The decimal marks with which every value is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if all(map(pattern.fullmatch, values))]


def shown_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """The decimal mark on which all the columns that leave no doubt agree."""
    shown = {marks[0] for marks in map(possible_marks, columns) if len(marks) == 1}
    return shown.pop() if len(shown) == 1 else None


def parse(column: str, values: Sequence[str], table_mark: str | None, semicolons: bool) -> list[float] | None:
    """None if these are not numbers. Whole numbers come back as `int`."""
    marks = possible_marks(values)
    if not marks:
        if not all(map(is_number, values)):
            return None
        comma, point = (next(v for v in values if not _PATTERNS[mark].fullmatch(v)) for mark in ".,")
        raise TableError(f"The column `{column}` has both `{comma}` and `{point}`. Use one decimal mark throughout.")
    mark = marks[0]
    doubtful = next((value for value in values if "." in value or "," in value), None) if len(marks) > 1 else None
    # Outside the files that locales with a decimal comma save, 1.234 is what every program takes it for.
    if doubtful and (semicolons or "," in doubtful):
        if table_mark is None:
            raise TableError(
                f"`{doubtful}` in the column `{column}` may have a decimal mark or a thousands separator, and no other"
                " value tells which. Save the file with commas between fields, decimal points and no thousands"
                " separators."
            )
        mark = table_mark
    if mark == "," or _DECORATED.search("".join(values)):
        values = [value.translate(_TO_PLAIN[mark]) for value in values]
    try:
        return list(map(int, values))
    except ValueError:
        return list(map(float, values))
