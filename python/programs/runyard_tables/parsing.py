"""Numbers and dates in a column of text.

AutoML puts a copy of this file in each model, so that a model reads values as its training did. It must import
nothing of Runyard.
"""

from __future__ import annotations

import re
from typing import Any, Sequence

import pandas as pd

# Only among numbers, dates and booleans: in a column of text, NA may be Namibia.
MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "?", "-", "#div/0!", "#value!"}
ISO = "ISO8601"

_SPACES = " '\u2019\u00a0\u202f\u2009"
_DIGITS = r"(?:\d+|[1-9]\d?\d?(?:[{thousands}]\d\d\d)+)(?:[{mark}]\d*)?|[{mark}]\d+"
_NUMBER = rf"(?a)[-+\u2212]?(?:(?:{_DIGITS})(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?)"
# By the decimal mark. The other mark, or a space, may stand between thousands.
_NUMBERS = {
    mark: re.compile(_NUMBER.format(mark=mark, thousands=other + _SPACES)) for mark, other in [(".", ","), (",", ".")]
}
_TO_PYTHON = {".": str.maketrans("\u2212", "-", "," + _SPACES), ",": str.maketrans("\u2212,", "-.", "." + _SPACES)}

_ISO_DATE = re.compile(r"\d{4}-\d\d?-\d\d?(?:[T ]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?))?)?")
_DAYS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y"),
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# These could as well be codes or versions, so they are tried only on a column that is known to hold dates.
_BARE_DAYS = ("%Y", "%Y%m", "%Y%m%d", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%Y.%m.%d", "%d.%m.%y")
# Later ones are numbers that happen to fit a format.
_LAST_YEAR = 2200
_DATE_REMEDY = (
    "Write dates as 2024-12-31, or give `column_type: {datetime: {formats: ['%d/%m/%Y']}}` under"
    " convert_column_types in an MLTable."
)


class ParseError(ValueError):
    """The message names the value, its column and the remedy."""


class Ambiguous(ParseError):
    """The values can be read in more than one way, and as text they are still what the file says."""


class Values:
    """A column's distinct values, without those that mean missing, so that each is parsed once."""

    def __init__(self, column: Any) -> None:
        self.name = column.name
        self._index = column.index
        codes, distinct = pd.factorize(column)
        stripped = [value.strip() for value in distinct.tolist()]
        present = pd.Series([value.lower() not in MISSING for value in stripped], dtype=bool)
        self.texts: list[str] = pd.Series(stripped, dtype=object)[present].tolist()
        # The decimal marks with which all of them are numbers.
        self.marks = [mark for mark, pattern in _NUMBERS.items() if all(map(pattern.fullmatch, self.texts))]
        positions = (present.cumsum() - 1).where(present, -1).to_numpy()
        self._positions = pd.api.extensions.take(positions, codes, allow_fill=True, fill_value=-1)

    def column(self, parsed: Any, dtype: Any) -> Any:
        """The whole column, given one parsed value for each of `texts`."""
        values = pd.Series(parsed, dtype=dtype).array.take(self._positions, allow_fill=True)
        return pd.Series(values, index=self._index, name=self.name)


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


def parse_numbers(values: Values, decimal: str | None, doubtful: str = ",") -> list[Any]:
    """If all are whole, they come back as `int`.

    Where the values fit both marks, as 1,234 does, `decimal` decides. Without it, the `doubtful` marks are refused.
    """
    texts = values.texts
    if not values.marks:
        misfits = [text for text in texts if not is_number(text)]
        cause = f"`{misfits[0]}`, which is not a number" if misfits else "both decimal points and decimal commas"
        raise ParseError(f"The column `{values.name}` holds {cause}. Correct the values or the column's type.")
    if len(values.marks) == 1:
        decimal = values.marks[0]
    elif decimal is None:
        example = next(filter(re.compile(f"[{doubtful}]").search, texts), None)
        if example:
            # Scripts expect a number for 1.234, so text would only put off the error.
            error = Ambiguous if "," in example else ParseError
            raise error(
                f"`{example}` in the column `{values.name}` may have a decimal mark or a thousands separator. Save the"
                " file with commas between fields, decimal points and no thousands separators."
            )
    if decimal == "," or re.search(f"[,\u2212{_SPACES}]", "".join(texts)):
        texts = [text.translate(_TO_PYTHON[decimal or "."]) for text in texts]
    try:
        return list(map(int, texts))
    except ValueError:
        return list(map(float, texts))


def date_formats(values: Values, bare: bool = False) -> list[str] | None:
    """The formats that read all the values, or None if these are not dates."""
    if all(map(_ISO_DATE.fullmatch, values.texts)):
        return [ISO] if _dates(values.texts, [ISO]).notna().all() else None
    if not re.fullmatch(r"(?=.*\d)[\w ,./:-]{4,40}", values.texts[0]):
        return None
    for day in _DAYS + _BARE_DAYS if bare else _DAYS:
        formats = [day + time for time in _TIMES]
        # One value rules out nearly every format, at little cost.
        if _dates(values.texts[:1], formats).isna().any():
            continue
        dates = _dates(values.texts, formats)
        if (dates.dt.year <= _LAST_YEAR).all():
            _refuse_ambiguous_dates(values, day, dates)
            return formats
    return None


def _refuse_ambiguous_dates(values: Values, day: str, dates: Any) -> None:
    def refuse(doubtful: Any, reason: str) -> None:
        if doubtful.any():
            text = values.texts[doubtful.idxmax()]
            raise Ambiguous(f"`{text}` in the column `{values.name}` {reason}. {_DATE_REMEDY}")

    # Nobody who puts the month first writes dots.
    if day.startswith(("%d/%m", "%d-%m")) and dates.dt.day.max() <= 12:
        refuse(dates.dt.day != dates.dt.month, "may start with the day or the month")
    if "%y" in day:
        refuse(dates.dt.year >= 2040, "does not tell its century")


def parse_dates(values: Values, formats: Sequence[str]) -> Any:
    """Without formats, the values must tell their own."""
    dates = _dates(values.texts, formats or date_formats(values, bare=True) or [ISO])
    if dates.isna().any():
        text = values.texts[dates.isna().idxmax()]
        raise ParseError(f"`{text}` in the column `{values.name}` is not a date in the column's format. {_DATE_REMEDY}")
    return dates


def _dates(texts: Sequence[str], formats: Sequence[str]) -> Any:
    """NaT where no format fits. Times with an offset become UTC, since offsets change in summer."""
    left = pd.Series(texts, dtype=object)
    parts = []
    for form in formats:
        dates = _parse_iso(left) if form == ISO else pd.to_datetime(left, format=form, errors="coerce", utc=True)
        parts.append(dates.dropna().dt.tz_localize(None).astype("datetime64[us]"))
        left = left[dates.isna()]
        if left.empty:
            break
    return pd.concat(parts).reindex(range(len(texts)))


def _parse_iso(texts: Any) -> Any:
    if int(pd.__version__.split(".")[0]) >= 2:
        return pd.to_datetime(texts, format=ISO, errors="coerce", utc=True)
    # Here pandas has no name for the format, and without one would guess at other dates too.
    return pd.to_datetime(texts.where(texts.map(_ISO_DATE.fullmatch).notna()), errors="coerce", utc=True)
