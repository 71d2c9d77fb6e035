"""Reads a column the same way whichever type it arrives in, since a CSV, Parquet and JSON each give another.

A value that cannot be read is a `ParseError`, and never a gap that the model would fill.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .parsing import ISO, ParseError, Values, parse_dates, parse_numbers

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["number", "category", "date", "text"]

# pandas.read_csv makes gaps of these, so a model must not tell them from gaps.
GAP_WORDS = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    # How the training data wrote numbers and dates, for values that do not tell by themselves.
    decimal: str | None = None
    date_formats: tuple[str, ...] = ()
    # The few values of the training data that were no numbers, and count as missing.
    noise: frozenset[str] = frozenset()
    # Other ways to write a category, such as `yes` for `true`.
    spellings: dict[str, str] = field(default_factory=dict)
    # The categories that a number may have been before it was read as one, such as `007` for 7.
    codes: dict[str, list[str]] = field(default_factory=dict)
    # mean, median, most_frequent, constant or ffill. Without one, a number gets the mean and a category stays missing.
    imputer: str | None = None
    fill_value: object = None

    def read(self, values: pd.Series) -> pd.Series:
        values = values.rename(self.name)
        if self.kind == "number":
            return as_numbers(values.mask(values.isin(self.noise)) if self.noise else values, self.decimal)
        if self.kind == "date":
            return as_dates(values, self.date_formats)
        return as_texts(values, self._category)

    def _category(self, value: object) -> str:
        text = as_text(value)
        if not isinstance(value, str):
            text, *others = self.codes.get(text, [text])
            if others:
                raise ParseError(
                    f"The number {as_text(value)} in the column `{self.name}` may be the category `{text}` or"
                    f" `{others[0]}`. Pass the column as text, as pandas.read_csv does with `dtype=str`."
                )
        return "" if text in GAP_WORDS else self.spellings.get(text, text)


def read_columns(table: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
    missing = [column.name for column in columns if column.name not in table]
    if missing:
        raise ValueError(f"The model needs columns that the table lacks: {', '.join(missing)}.")
    return pd.DataFrame({column.name: column.read(table[column.name]) for column in columns}, index=table.index)


def as_table(data: object) -> pd.DataFrame:
    return pd.DataFrame(data).rename(columns=str).reset_index(drop=True)


def as_numbers(values: pd.Series, decimal: str | None = None) -> pd.Series:
    """NaN for a missing or infinite value."""
    if not pd.api.types.is_numeric_dtype(values):
        values = values.astype(object)
        is_text = values.map(lambda value: not isinstance(value, Number | np.bool_)).astype(bool) & values.notna()
        texts = Values(values.where(is_text).map(str, na_action="ignore"))
        values = values.mask(is_text, texts.column(parse_numbers(texts, decimal), "float64"))
    numbers = values.to_numpy(dtype=float, na_value=np.nan)
    return pd.Series(np.where(np.isfinite(numbers), numbers, np.nan), index=values.index)


def as_text(value: object) -> str:
    # One missing value turns a column's 1 into 1.0.
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value)).replace("\u00a0", " ").strip()
    if re.fullmatch(r"-?\d+\.0", text):
        return text.removesuffix(".0")
    return text.lower() if text.lower() in ("true", "false") else text


def as_texts(values: pd.Series, text_of: Callable[[object], str] = as_text) -> pd.Series:
    """None for a missing or empty value."""
    codes, distinct = pd.factorize(values)
    texts = np.array([text_of(value) or None for value in distinct] + [None], dtype=object)
    return pd.Series(texts[codes], index=values.index, dtype=object, name=values.name)


def as_dates(values: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    """In UTC where a zone is given."""
    if pd.api.types.is_datetime64_any_dtype(values):
        return pd.to_datetime(values, utc=True).dt.tz_localize(None).astype("datetime64[us]")
    texts = Values(as_texts(values))
    return texts.column(parse_dates(texts, [*formats, ISO] if formats else []), "datetime64[us]")
