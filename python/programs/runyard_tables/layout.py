"""Refuses rows that may be data or something else, where no MLTable says which."""

from __future__ import annotations

import re
from typing import Any

from .errors import TableError
from .parsing import Values, is_number

_TOTAL = re.compile(r"(?i)\s*((grand )?totals?|sum(me)?|gesamt):?\s*")
_SAMPLE_ROWS = 100
_IF_DATA = "If it is data, read the file with an MLTable that has `read_delimited`."


def refuse_data_as_header(path: str, frame: Any) -> None:
    numbers = [name for name in frame.columns if is_number(name)]
    counts_columns = len(numbers) > 1 and numbers == [str(position) for position in range(len(numbers))]
    if counts_columns or all(re.fullmatch(r"(19|20)\d\d", name) for name in numbers):
        return
    if not any(_holds_numbers(frame[name]) for name in frame.columns if name not in numbers):
        raise TableError(
            f"{path} starts with numbers such as `{numbers[0]}` instead of a header. Add a header, or set `header` in"
            " an MLTable: no_header, or all_files_same_headers if these are names."
        )


def refuse_other_rows(path: str, frame: Any) -> None:
    """A header that is repeated where files were joined, a second row of the header, and a spreadsheet's totals."""
    if len(frame.columns) < 2 or len(frame) < 2:
        return
    repeats = frame[frame.iloc[:, -1] == frame.columns[-1]]
    for line, row in zip(repeats.index, repeats.values.tolist()):
        if row[1:] == list(frame.columns[1:]) and row[0] in ("", frame.columns[0]):
            raise TableError(f"Line {line} of {path} repeats the header. Remove it. {_IF_DATA}")
    if len(frame) < 3:
        return
    numeric = [name for name in frame.columns if _holds_numbers(frame[name].iloc[1:])]
    first = [text for name in numeric for text in Values(frame[name].iloc[:1]).texts]
    if first and not re.search(r"\d", "".join(first)):
        raise TableError(
            f"Line {frame.index[0]} of {path} has `{first[0]}` above numbers, as a row of units or of names would. Keep"
            f" one row as the header, with no title above it. {_IF_DATA}"
        )
    for name in frame.columns:
        label = frame[name].iloc[-1]
        if numeric and _TOTAL.fullmatch(label) and (frame[name] == label).sum() == 1:
            raise TableError(f"Line {frame.index[-1]} of {path} has `{label}`, as totals would. Remove it. {_IF_DATA}")


def _holds_numbers(column: Any) -> bool:
    values = Values(column.iloc[:_SAMPLE_ROWS])
    return bool(values.texts and values.marks)
