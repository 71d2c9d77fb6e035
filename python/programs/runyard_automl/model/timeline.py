"""Numbers the periods of a forecasting table, and holds what is known of each series."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from .values import Array, Column, as_texts

# Columns added to a forecasting table. A row is forecast from what was known up to and including its origin.
SERIES, STEP, ORIGIN = "runyard:series", "runyard:step", "runyard:origin"


@dataclass(frozen=True)
class Frequency:
    unit: Literal["second", "business day", "month"]
    count: int
    # Where one period begins. Months follow the calendar instead.
    start: pd.Timestamp

    def steps(self, times: pd.Series) -> Array:
        if self.unit == "month":
            units = times.dt.year * 12 + times.dt.month - 1
        elif self.unit == "business day":
            units = np.busday_count(self.start.date(), times.to_numpy("datetime64[D]"))
        else:
            units = (times - self.start) // pd.Timedelta(seconds=1)
        return np.asarray(units, dtype=np.int64) // self.count

    def __str__(self) -> str:
        count, unit = self.count, str(self.unit)
        for name, seconds in (("week", 604800), ("day", 86400), ("hour", 3600), ("minute", 60)):
            if unit == "second" and count % seconds == 0:
                count, unit = count // seconds, name
        return unit if count == 1 else f"{count} {unit}s"


@dataclass(frozen=True)
class Series:
    first: int
    # One for each step from the first, and NaN where the target is not known.
    values: Array

    def filled(self, gap: float | None) -> Array:
        """Never from a later value."""
        values = pd.Series(self.values)
        return np.asarray(values.ffill() if gap is None else values.fillna(gap))

    def last_known_before(self, steps: Array) -> Array:
        """`first - 1` where there is none."""
        known = np.concatenate([[-1], np.flatnonzero(~np.isnan(self.values))]) + self.first
        return np.asarray(known[np.maximum(np.searchsorted(known, steps) - 1, 0)])


History: TypeAlias = dict[str, Series]


def history_of(table: pd.DataFrame, target: Array, earlier: History | None = None) -> History:
    """The table's known targets, laid over the earlier ones."""
    history = dict(earlier or {})
    known = ~np.isnan(target)
    table, target = table[known], target[known]
    for name, rows in rows_by_series(table).items():
        steps = table[STEP].to_numpy()[rows]
        old = history.get(name, Series(int(steps.min()), np.empty(0)))
        first = min(old.first, int(steps.min()))
        values = np.full(max(old.first + len(old.values), steps.max() + 1) - first, np.nan)
        values[old.first - first :][: len(old.values)] = old.values
        values[steps - first] = target[rows]
        history[name] = Series(first, values)
    return history


def rows_by_series(table: pd.DataFrame) -> dict[str, Array]:
    return dict(table.groupby(SERIES, sort=False).indices)


def series_names(table: pd.DataFrame, identifiers: list[str]) -> pd.Series:
    names = pd.Series("", index=table.index, dtype=object)
    for position, name in enumerate(identifiers):
        names = names + (", " if position else "") + f"{name}=" + as_texts(table[name]).fillna("")
    return names


@dataclass(frozen=True)
class Timeline:
    time: Column
    target: Column
    identifiers: list[str]
    frequency: Frequency
    horizon: int
    season: int
    # Lag 1 is the value at the origin.
    lags: list[int]
    window: int
    # Whether the job asked for lags or a window. If not, the search tries with and without.
    lags_required: bool
    country: str | None
    # The target of a period without one, or None to carry the last one forward.
    gap: float | None


def carried_forward(table: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
    """Applies the `ffill` imputer, within each series."""
    names = [column.name for column in columns if column.imputer == "ffill"]
    if not names:
        return table
    filled = table.sort_values(STEP, kind="stable").groupby(SERIES)[names].ffill()
    return table.assign(**{name: filled[name] for name in names})
