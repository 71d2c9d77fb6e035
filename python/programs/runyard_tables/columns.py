"""Gives columns their types, as inferred or as an MLTable declares them."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import pandas as pd

from . import dates, numerals
from .errors import TableError, Unsupported, warn

# Only among numbers, dates and booleans: in a column of text, NA may be Namibia.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "?", "-", "#div/0!", "#value!"}
_BOOLEANS = {"true": True, "false": False}
_DECLARED_BOOLEANS = {**_BOOLEANS, "1": True, "0": False, "yes": True, "no": False}
_SAMPLE_ROWS = 2000


class Types:
    """Made from the whole table, so that columns that are dropped later still tell its decimal mark."""

    def __init__(self, text_columns: Sequence[Any], semicolons: bool) -> None:
        self._semicolons = semicolons
        samples = (column.iloc[:: len(column) // _SAMPLE_ROWS + 1] for column in text_columns)
        self._mark = numerals.shown_mark(map(_present, samples))

    def infer(self, column: Any) -> Any:
        """None for a column of text."""
        floats = None if self._semicolons else _plain_floats(column)
        if floats is not None:
            return floats
        values = _present(column)
        if not values:
            return None if any(column.dropna()) else _mapped(column, [], [], "float64")
        numbers = numerals.parse(column.name, values, self._mark, self._semicolons)
        if numbers is not None:
            if isinstance(numbers[0], float):
                return _mapped(column, values, numbers, "float64")
            # Long whole numbers are identifiers, which a float would round.
            largest = max(map(abs, numbers))
            if largest >= 2**63:
                return None
            return _narrowed(
                _mapped(column, values, numbers, "Int64"), "int64", "float64" if largest < 2**53 else "Int64"
            )
        if all(value.lower() in _BOOLEANS for value in values):
            return _booleans(column, values, _BOOLEANS)
        try:
            stamps = dates.parse(column.name, values)
        except dates.AmbiguousDates as error:
            warn(f"{error} The column is left as text.")
            return None
        if stamps is None:
            _warn_of_strays(column.name, values)
            return None
        return _mapped(column, values, stamps, stamps.dtype)

    def convert(self, column: Any, declared: Any) -> Any:
        kind, options = next(iter(declared.items())) if isinstance(declared, dict) and declared else (declared, None)
        options = options if isinstance(options, dict) else {}
        if kind == "string":
            return column.astype(object).map(str, na_action="ignore").astype(object).where(column.notna(), None)
        if kind == "datetime" and column.dtype.kind == "M":
            return column
        if column.dtype.kind in "biuf" and kind in ("int", "float"):
            return _as_number(column, kind)
        text = self.convert(column, "string")
        values = _present(text)
        if kind in ("int", "float"):
            numbers = numerals.parse(column.name, values, self._mark, self._semicolons)
            if numbers is None:
                raise _misfit(column.name, values, numerals.is_number, kind)
            whole = all(isinstance(number, int) and abs(number) < 2**63 for number in numbers)
            return _as_number(_mapped(text, values, numbers, "Int64" if whole else "float64"), kind)
        if kind in ("boolean", "bool"):
            return _declared_booleans(text, values, options)
        if kind != "datetime":
            raise Unsupported(f"`{column.name}` has the type `{kind}`", "Use int, float, string, boolean or datetime")
        formats = options.get("formats")
        if formats:
            stamps = dates.parse_as(column.name, values, [formats] if isinstance(formats, str) else formats)
        else:
            stamps = dates.parse(column.name, values)
        if stamps is None:
            raise TableError(
                f"The column `{column.name}`, which starts with `{values[0]}`, does not hold dates of one known form."
                " Give `column_type: {datetime: {formats: [...]}}`."
            )
        return _mapped(text, values, stamps, stamps.dtype)


def _plain_floats(column: Any) -> Any:
    """A shortcut for the columns that cost most otherwise, because nearly all their values differ."""
    try:
        joined = "".join(column.tolist())
        if "." not in joined or re.search(r"[^-+.0-9eE]", joined):
            return None
        return column.where(column != "").astype("float64")
    except (TypeError, ValueError):
        return None


def _present(column: Any) -> list[str]:
    return [value for value in column.dropna().unique() if value.lower() not in _MISSING]


def _mapped(column: Any, values: Sequence[str], parsed: Any, dtype: Any) -> Any:
    """Whatever is not among `values` becomes missing."""
    positions = pd.Index(values, dtype=object).get_indexer(pd.Index(column, dtype=object))
    taken = pd.Series(parsed, dtype=dtype).array.take(positions, allow_fill=True)
    return pd.Series(taken, index=column.index, name=column.name)


def _narrowed(column: Any, complete: str, with_gaps: str) -> Any:
    return column.astype(with_gaps if column.isna().any() else complete)


def _as_number(column: Any, kind: str) -> Any:
    if kind == "float":
        return column.astype("float64")
    if column.dtype.kind == "f":
        present = column.dropna()
        for value in present[(present % 1 != 0) | (present.abs() >= 2**63)].head(1):
            raise TableError(f"`{value}` in the column `{column.name}` does not fit the type int. Declare it as float.")
    return _narrowed(column, "int64", "float64" if column.astype("float64").abs().max() < 2**53 else "Int64")


def _booleans(column: Any, values: Sequence[str], meanings: dict[str, Any]) -> Any:
    return _narrowed(_mapped(column, values, [meanings[value.lower()] for value in values], object), "bool", "object")


def _declared_booleans(column: Any, values: Sequence[str], options: dict[str, Any]) -> Any:
    meanings: dict[str, Any] = {
        str(value).lower(): truth
        for key, truth in (("true_values", True), ("false_values", False))
        for value in options.get(key) or []
    } or dict(_DECLARED_BOOLEANS)
    mismatch = _BOOLEANS.get(str(options.get("mismatch_as")).lower())
    if mismatch is not None:
        meanings = {**{value.lower(): mismatch for value in values}, **meanings}
    if not all(value.lower() in meanings for value in values):
        raise _misfit(column.name, values, lambda value: value.lower() in meanings, "boolean")
    return _booleans(column, [value for value in column.dropna().unique() if value.lower() in meanings], meanings)


def _misfit(name: str, values: Sequence[str], fits: Callable[[str], bool], kind: str) -> TableError:
    value = next(value for value in values if not fits(value))
    return TableError(f"`{value}` in the column `{name}` does not fit the type {kind}. Correct the value or the type.")


def _warn_of_strays(name: str, values: Sequence[str]) -> None:
    """Text is a faithful reading of such a column, but seldom the one that was meant."""
    sample = values[:_SAMPLE_ROWS]
    bare = [value.strip("$€£¥%()= \u00a0\"'") for value in sample]
    if sum(map(numerals.is_number, bare)) >= 0.8 * len(sample):
        stray = next(value for value in values if not numerals.is_number(value))
        warn(f"The column `{name}` is read as text because of `{stray}`. If it holds numbers, write them plainly.")
