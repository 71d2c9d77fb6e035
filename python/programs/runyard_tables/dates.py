"""Timestamps in text, and the date formats of MLTable files."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any, Sequence

import pandas as pd

from .errors import TableError

_TIME = r"(?:[T ]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?(?: ?(?:Z|[-+]\d\d:?\d\d))?)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/])(\d\d?)\2(\d\d?)({_TIME})")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}})({_TIME})")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_NAMED = re.compile(rf"(?i)(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d{{4}}{_TIME}")


class AmbiguousDates(TableError):
    pass


def parse(column: str, values: Sequence[str]) -> Any:
    """A DatetimeIndex, or None if these are not dates."""
    if all(map(_YEAR_FIRST.fullmatch, values)):
        return _timestamps([_YEAR_FIRST.sub(r"\1-\3-\4\5", value) if "/" in value else value for value in values])
    if all(map(_MONTH_NAMED.fullmatch, values)):
        return _timestamps(values)
    if not all(map(_YEAR_LAST.fullmatch, values)):
        return None
    day_first = _timestamps([_YEAR_LAST.sub(r"\4-\3-\1\5", value) for value in values])
    # Nobody who puts the month first writes dots.
    if values[0].count(".") >= 2:
        return day_first
    month_first = _timestamps([_YEAR_LAST.sub(r"\4-\1-\3\5", value) for value in values])
    if day_first is None or month_first is None:
        return month_first if day_first is None else day_first
    for value, one, other in zip(values, day_first, month_first):
        if one != other:
            raise AmbiguousDates(
                f"`{value}` in the column `{column}` may start with the day or the month. Write dates as 2024-12-31, or"
                " give `column_type: {datetime: {formats: ['%d/%m/%Y']}}` under convert_column_types in an MLTable."
            )
    return day_first


def parse_as(column: str, values: Sequence[str], formats: Sequence[str]) -> Any:
    def one(value: str) -> datetime:
        for form in formats:
            try:
                return datetime.strptime(value, form)
            except ValueError:
                continue
        raise TableError(
            f"`{value}` in the column `{column}` fits none of the formats {list(formats)}. Add its format."
        )

    return _index([pd.Timestamp(one(value)) for value in values])


def _timestamps(values: Sequence[str]) -> Any:
    # pandas would swap a month above 12 with the day.
    if any(re.match(r"\d{4}-(1[3-9]|[2-9]\d)", value) for value in values):
        return None
    try:
        return _index([pd.Timestamp(value) for value in values])
    except (ValueError, OverflowError):
        return None


def _index(stamps: list[Any]) -> Any:
    """Times with an offset become UTC, since a column has one zone and offsets change in summer."""
    return pd.DatetimeIndex([stamp.tz_convert(None) if stamp.tzinfo else stamp for stamp in stamps])
