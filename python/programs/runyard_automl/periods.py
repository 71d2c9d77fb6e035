"""Brings a forecasting table to at most one row for each series and period."""

from __future__ import annotations

import pandas as pd
from runyard_tables.parsing import ParseError

from .messages import InputError, Notices, counted
from .model.timeline import SERIES, STEP, Frequency, series_names
from .model.values import Column, read_columns
from .settings import Settings

# A series is held as one value for each period, so a wrong frequency or one wild date could fill the memory.
MAX_PERIODS_A_ROW = 1000


def dated(table: pd.DataFrame, source: str, time: Column, identifiers: list[Column]) -> pd.DataFrame:
    """With its times read, and its series named."""
    try:
        times = time.read(table[time.name])
    except ParseError as error:
        raise InputError(f"The times of `{source}` cannot be read as dates: {error}") from error
    if times.isna().any():
        raise InputError(
            f"`{source}` has {counted(int(times.isna().sum()), 'row')} with a target and no `{time.name}`. "
            "Give every row its date, or remove the row."
        )
    names = series_names(read_columns(table, identifiers), [column.name for column in identifiers])
    return table.assign(**{time.name: times, SERIES: names})


def one_row_a_period(
    table: pd.DataFrame, source: str, time: str, frequency: Frequency, settings: Settings, notices: Notices
) -> pd.DataFrame:
    table = table.assign(**{STEP: frequency.steps(table[time])}).sort_values(time, kind="stable")
    spans = table.groupby(SERIES)[STEP].agg(lambda steps: steps.max() - steps.min())
    if spans.sum() > MAX_PERIODS_A_ROW * len(table):
        raise InputError(
            f"`{source}` runs from {table[time].min()} to {table[time].max()}, so with one period every {frequency} "
            "nearly all are empty. Correct the dates, or set a longer `forecasting.frequency`."
        )
    keys = [SERIES, STEP]
    function = settings.choice("forecasting.target_aggregate_function")
    if function and table.duplicated(keys).any():
        notices.add(f"Rows of `{source}` in the same {frequency} are merged, with the {function} of their targets.")
        return _merged(table, function, settings)
    if table.duplicated().any():
        notices.add(f"Left out of `{source}`: {counted(int(table.duplicated().sum()), 'row')} repeating another.")
        table = table.drop_duplicates()
    clashes = table[table.duplicated(keys)]
    if len(clashes):
        first = clashes.iloc[0]
        raise InputError(
            f"`{source}` has duplicate time stamps: more than one row in the {frequency} of {first[time]}"
            + (f" for {first[SERIES]}" if first[SERIES] else "")
            + ". If they belong to different series, name the columns that tell them apart in "
            "`time_series_id_column_names`. To merge them, set `target_aggregate_function`."
        )
    return table.reset_index(drop=True)


def _merged(table: pd.DataFrame, function: str, settings: Settings) -> pd.DataFrame:
    """Other numbers are averaged, which keeps their scale. Anything else is that of the period's first row."""
    kept = {SERIES, STEP, *settings.texts("forecasting.time_series_id_column_names")}
    numeric = set(table.select_dtypes("number")) - kept
    functions = {name: "mean" if name in numeric else "first" for name in table if name not in (SERIES, STEP)}
    merged = table.groupby([SERIES, STEP], sort=False).agg({**functions, settings.target: function})
    return merged.reset_index()
