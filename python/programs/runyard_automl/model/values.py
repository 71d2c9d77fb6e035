"""Reads a column the same way whichever type it arrives in, since a CSV, Parquet and JSON each give another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["number", "category", "date", "text"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    date_format: str = "ISO8601"
    # mean, median, most_frequent, constant or ffill. Without one, a number gets the mean and a category stays missing.
    imputer: str | None = None
    fill_value: object = None

    def read(self, values: pd.Series) -> pd.Series:
        if self.kind == "number":
            return as_numbers(values)
        return as_dates(values, self.date_format) if self.kind == "date" else as_texts(values)


def read_columns(table: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
    missing = [column.name for column in columns if column.name not in table]
    if missing:
        raise ValueError(f"The model needs columns that the table lacks: {', '.join(missing)}.")
    return pd.DataFrame({column.name: column.read(table[column.name]) for column in columns}, index=table.index)


def as_table(data: object) -> pd.DataFrame:
    return pd.DataFrame(data).rename(columns=str).reset_index(drop=True)


def as_numbers(values: pd.Series) -> pd.Series:
    """NaN for whatever is not a finite number."""
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    return pd.Series(np.where(np.isfinite(numbers) & values.notna().to_numpy(), numbers, np.nan), index=values.index)


def as_texts(values: pd.Series) -> pd.Series:
    """None for a missing or empty value."""
    codes, distinct = pd.factorize(values)
    texts = np.array([as_text(value) or None for value in distinct] + [None], dtype=object)
    return pd.Series(texts[codes], index=values.index, dtype=object)


def as_text(value: object) -> str:
    # One missing value turns a column's 1 into 1.0.
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = str(value).strip()
    return text.lower() if text.lower() in ("true", "false") else text


def as_dates(values: pd.Series, date_format: str) -> pd.Series:
    """In UTC where a zone is given, and NaT for whatever is not a date."""
    if pd.api.types.is_datetime64_any_dtype(values):
        dates = pd.to_datetime(values, utc=True)
    else:
        texts = as_texts(values)
        dates = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
        if date_format != "ISO8601" and dates.isna().any():
            dates = dates.fillna(pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True))
    return dates.dt.tz_localize(None).astype("datetime64[us]")
