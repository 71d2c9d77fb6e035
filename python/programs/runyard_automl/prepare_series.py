"""Prepares a forecast. Whatever validates or tests a model is later than all that trained it."""

from __future__ import annotations

import numpy as np
import pandas as pd
from runyard_tables.columns import Notation

from . import columns, frequency, periods, splits, targets
from .messages import InputError, Notices, counted, listed, require_column
from .model.members import Rows
from .model.timeline import SERIES, STEP, Frequency, Timeline, carried_forward, history_of
from .model.values import Array, Column
from .prepared import Prepared
from .rows import joined, require_features, require_variation, rows_of
from .settings import Settings, fold
from .splits import Fold

# What a series needs before the first origin, besides one horizon.
FEWEST_PERIODS = 4


def prepare(tables: dict[str, pd.DataFrame], notation: Notation, settings: Settings, notices: Notices) -> Prepared:
    """`tables` are under their keys in the job file."""
    time_name = settings.required("forecasting.time_column_name")
    identifiers = settings.texts("forecasting.time_series_id_column_names")
    unknown = settings.texts("forecasting.features_unknown_at_forecast_time")
    raw = tables["training_data"]
    for key in ("time_column_name", "time_series_id_column_names", "features_unknown_at_forecast_time"):
        for name in settings.texts(f"forecasting.{key}"):
            require_column(raw, name, key, "training_data")
    if len({settings.target, time_name, *identifiers}) < 2 + len(identifiers):
        raise InputError("The target, the time column and the series' id columns must all be different columns.")
    if unknown:
        notices.add(f"Left out, as `features_unknown_at_forecast_time`: {listed(unknown)}. Their past is not used.")
    if settings.texts("cv_split_column_names"):
        notices.add("`cv_split_column_names` has no effect in forecasting, which validates on later dates.")

    time = columns.column_of(raw[time_name], "date", notation)
    target = columns.column_of(raw[settings.target], "number", notation)
    keys = [columns.column_of(raw[name], "category", notation) for name in identifiers]
    gap = columns.target_filler(raw, settings, notices)
    for source, table in tables.items():
        require_features(table, source, [time_name, *identifiers])
        if gap is not None:
            table = table.assign(**{target.name: target.read(table[target.name]).fillna(gap)})
        table = targets.with_targets(table, source, settings, notices)
        tables[source] = periods.dated(table, source, time, keys)
    times, alias = tables["training_data"][time_name], settings.text("forecasting.frequency")
    period = frequency.named(alias, times) if alias else frequency.inferred(times, tables["training_data"][SERIES])
    for source, table in tables.items():
        tables[source] = periods.one_row_a_period(table, source, time_name, period, settings, notices)

    horizon = settings.count("forecasting.forecast_horizon") or 1
    _split_off(tables, "test_data", settings, notices)
    _split_off(tables, "validation_data", settings, notices)
    training = tables["training_data"] = _long_enough(tables["training_data"], horizon, settings, notices)
    require_variation(training[settings.target], settings.target)
    _keep_later(tables, time_name, settings, notices)

    reserved = {settings.target, time_name, SERIES, STEP, *identifiers, *unknown}
    reserved.update(settings.texts("weight_column_name"), settings.texts("cv_split_column_names"))
    features = [time, *keys, *columns.decide(training, reserved, notation, settings, notices)]
    rows = {}
    for source, table in tables.items():
        own = rows[source] = rows_of(table, source, features, np.empty(0), settings)
        own.table = carried_forward(own.table.assign(**{key: table[key].array for key in (SERIES, STEP)}), features)

    everything = rows["training_data"]
    if "validation_data" in rows:
        everything = joined(everything, rows["validation_data"])
        folds = [splits.fold_of(np.arange(len(everything)) >= len(training))]
        description = f"the dates from {tables['validation_data'][time_name].min()}, one horizon at a time"
    else:
        folds = _rolling_origins(training, horizon, settings, notices)
        description = counted(len(folds), "rolling origin")
    earliest = everything.take(folds[0].training)
    timeline = _timeline(earliest, time, target, period, horizon, gap, settings, notices)
    return Prepared(settings, features, everything, folds, description, rows.get("test_data"), timeline=timeline)


def _split_off(tables: dict[str, pd.DataFrame], source: str, settings: Settings, notices: Notices) -> None:
    """Moves the last periods of the training data to `source`, if the job gives their share."""
    key, training = f"{source}_size", tables["training_data"]
    others = ("n_cross_validations",) if source == "validation_data" else ()
    if source in tables:
        splits.note_overridden(settings, (key, *others), source, notices)
    elif share := settings.share(key):
        splits.note_overridden(settings, others, key, notices)
        steps = np.unique(training[STEP])
        later = training[STEP] >= steps[-max(1, min(round(share * len(steps)), len(steps) - 1))]
        tables["training_data"], tables[source] = training[~later], training[later]


def _long_enough(table: pd.DataFrame, horizon: int, settings: Settings, notices: Notices) -> pd.DataFrame:
    needed = horizon + FEWEST_PERIODS
    sizes = table.groupby(SERIES).size()
    short = sizes.index[sizes < needed]
    if len(short) == len(sizes):
        raise InputError(
            f"A `forecast_horizon` of {horizon} needs a series of {needed} periods to train on, but the longest has "
            f"{max(sizes, default=0)}. Add rows, or lower the horizon."
        )
    if not len(short):
        return table
    handling = fold(settings.get("forecasting.short_series_handling_config") or "auto")
    problem = f"Some series have fewer than {needed} periods: {listed(short, 5)}."
    if handling == "none":
        raise InputError(f"{problem} Add rows, or set `short_series_handling_config` to `auto` or `drop`.")
    if handling == "drop":
        notices.add(f"{problem} They are left out.")
        return table[~table[SERIES].isin(short)]
    notices.add(f"{problem} They are not padded, but forecast from what they have.")
    return table


def _keep_later(tables: dict[str, pd.DataFrame], time: str, settings: Settings, notices: Notices) -> None:
    """Checks that each table continues the series of those before it."""
    earlier = tables["training_data"]
    for source in ("validation_data", "test_data"):
        if source not in tables:
            continue
        table = tables[source]
        ends = table[SERIES].map(earlier.groupby(SERIES)[STEP].max())
        if ends.isna().all():
            raise InputError(f"`{source}` has none of the series in `training_data`. Check the series' id columns.")
        if ends.isna().any():
            names = listed(table[SERIES][ends.isna()].unique(), 5)
            if settings.choice("forecasting.short_series_handling_config") != "drop":
                raise InputError(
                    f"`{source}` has series with no earlier rows to forecast from: {names}. Add their past to "
                    "`training_data`, or set `short_series_handling_config` to `drop` to score without them."
                )
            notices.add(f"Left out of `{source}`: series with no rows to train on ({names}).")
        early = table[table[STEP] <= ends]
        if len(early):
            raise InputError(
                f"`{source}` has a row for {early[time].iloc[0]}, which is not after the rows that train the model. "
                "A forecast is scored on later dates only, so split the tables by time."
            )
        tables[source] = table[ends.notna()]
        earlier = pd.concat([earlier[[SERIES, STEP]], tables[source][[SERIES, STEP]]])


def _rolling_origins(table: pd.DataFrame, horizon: int, settings: Settings, notices: Notices) -> list[Fold]:
    """Oldest first. All series share an origin, or a learner could see one's future in another."""
    steps: Array = table[STEP].to_numpy()
    starts = table.groupby(SERIES)[STEP].transform("min").to_numpy()
    asked = settings.count("n_cross_validations")
    # A short horizon gives few rows to score, so it gets more origins.
    count = asked or (5 if horizon > 3 else 10)
    # By default the folds do not overlap, unless they would then take more than a third of the periods.
    spare = int(np.ptp(steps) + 1) // 3 - horizon
    stride = settings.count("forecasting.cv_step_size") or int(np.clip(spare // max(count - 1, 1), 1, horizon))
    folds = []
    for origin in steps.max() - horizon - stride * np.arange(count)[::-1]:
        trains = steps <= origin
        validates = ~trains & (steps <= origin + horizon) & (starts <= origin)
        if validates.any() and (steps - starts)[trains].max(initial=0) + 1 >= FEWEST_PERIODS:
            folds.append(Fold(np.flatnonzero(trains), np.flatnonzero(validates)))
    if not folds:
        raise InputError(
            f"No series that reaches the last {counted(horizon, 'period')} has enough rows before them. "
            "Add rows, or lower `forecast_horizon`."
        )
    if asked and len(folds) < asked:
        notices.add(f"`n_cross_validations` is lowered to {len(folds)}, since the series have room for no more.")
    return folds


def _timeline(
    rows: Rows,
    time: Column,
    target: Column,
    period: Frequency,
    horizon: int,
    gap: float | None,
    settings: Settings,
    notices: Notices,
) -> Timeline:
    history = history_of(rows.table, rows.target)
    season = settings.count("forecasting.seasonality") or frequency.season_of(period, history)
    lags = [int(float(lag)) for lag in settings.texts("forecasting.target_lags") if fold(lag) != "auto"]
    if any(lag < 1 for lag in lags):
        raise InputError("`forecasting.target_lags` must be at least 1, since lag 0 would be the target itself.")
    window = settings.count("forecasting.target_rolling_window_size")
    return Timeline(
        time,
        target,
        settings.texts("forecasting.time_series_id_column_names"),
        period,
        horizon,
        season,
        lags or [1, 2, 3],
        window or max(season, 4),
        lags_required=bool(lags or window),
        country=_country(period, settings, notices),
        gap=gap,
    )


def _country(period: Frequency, settings: Settings, notices: Notices) -> str | None:
    key = "forecasting.country_or_region_for_holidays"
    # YAML reads Norway's code as false.
    country = "NO" if settings.get(key) is False else settings.text(key)
    if not country:
        return None
    if period.unit == "month" or period.count > frequency.DAY:
        notices.add(f"`{key}` has no effect, because a period is longer than a day.")
        return None
    import holidays

    if country.upper() not in holidays.list_supported_countries():
        raise InputError(f"`{key}` is `{country}`. Use a country's ISO code, such as `US` or `GB`.")
    return country.upper()
