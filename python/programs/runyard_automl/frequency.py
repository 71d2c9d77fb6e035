"""Finds the period of a forecasting table, and the length of its season."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from pandas import offsets

from .messages import InputError
from .model.timeline import Frequency, History

DAY = 86400
MONTHS = {
    1: (offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd),
    3: (offsets.QuarterBegin, offsets.QuarterEnd, offsets.BQuarterBegin, offsets.BQuarterEnd),
    12: (offsets.YearBegin, offsets.YearEnd, offsets.BYearBegin, offsets.BYearEnd),
}


def named(alias: str, times: pd.Series) -> Frequency:
    start = times.min().normalize()
    try:
        # Azure's spellings, such as `H` and `M`, are ones that pandas warns of.
        with warnings.catch_warnings(action="ignore"):
            offset = pd.tseries.frequencies.to_offset(alias)
    except ValueError:
        offset = None
    if offset is not None and offset.n > 0:
        if isinstance(offset, offsets.Tick) and offset.nanos % 10**9 == 0:
            return Frequency("second", offset.nanos // 10**9, start)
        if isinstance(offset, offsets.Week):
            # The day in `W-THU` ends its week.
            return Frequency("second", offset.n * 7 * DAY, offset.rollforward(start) - pd.Timedelta(days=6))
        if isinstance(offset, offsets.BusinessDay):
            return Frequency("business day", offset.n, start)
        for months, kinds in MONTHS.items():
            if isinstance(offset, kinds):
                return Frequency("month", offset.n * months, start)
    raise InputError(
        f"`forecasting.frequency` is `{alias}`. Use seconds, minutes, hours, days, business days, weeks, months, "
        "quarters or years as pandas writes them, such as `15min`, `H`, `D`, `B`, `W-THU`, `MS`, `Q` or `Y`."
    )


def inferred(times: pd.Series, series: pd.Series) -> Frequency:
    """From the commonest distance between neighbours in a series."""
    gaps = times.sort_values().groupby(series).diff().dt.total_seconds().round()
    gaps = gaps[gaps > 0]
    if gaps.empty:
        raise InputError(
            "No series has two times a second or more apart. Check `time_column_name` and "
            "`time_series_id_column_names`."
        )
    seconds, start = int(gaps.mode().iloc[0]), times.min().normalize()
    months = round(seconds / DAY / 30.44)
    if months and abs(seconds / DAY - months * 30.44) < 3 and (gaps % (7 * DAY) != 0).any():
        return Frequency("month", months, start)
    if seconds == DAY and times.dt.dayofweek.max() < 5 and (gaps == 3 * DAY).any():
        return Frequency("business day", 1, start)
    return Frequency("second", seconds, start)


def season_of(frequency: Frequency, history: History) -> int:
    """The calendar's shortest cycle, if a typical series covers it twice."""
    cycles = {"month": [12], "business day": [5], "second": [3600, DAY, 7 * DAY, 364 * DAY]}[frequency.unit]
    lengths = [cycle // frequency.count for cycle in cycles if cycle % frequency.count == 0 and cycle > frequency.count]
    typical = np.median([len(series.values) for series in history.values()])
    fitting = [length for length in lengths if 2 * length <= typical]
    # An hour is rarely the cycle that matters where there are whole days.
    daily = DAY // frequency.count
    return daily if frequency.unit == "second" and daily in fitting and daily <= 288 else next(iter(fitting), 1)
