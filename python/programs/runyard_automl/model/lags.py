"""Shows a forecasting table to a regression learner. No feature reads a target later than its row's origin."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .features import Featuriser
from .members import Examples, Features, Query, Rows
from .timeline import ORIGIN, SERIES, STEP, Timeline, history_of, rows_by_series
from .values import Array

# A short table is repeated up to this size, with each row at several distances from its origin.
ENOUGH_EXAMPLES = 3000


class SeriesView:
    """One learner serves every series and every distance, so targets and lags are in units of their own series."""

    def __init__(self, featuriser: Featuriser, timeline: Timeline, lagged: bool) -> None:
        self.featuriser = featuriser
        self.timeline = timeline
        self.lagged = lagged

    def fit(self, rows: Rows) -> Examples:
        self.units = {name: _units(rows.target[own]) for name, own in rows_by_series(rows.table).items()}
        means, scales = np.array([self.units[name] for name in rows.table[SERIES]]).T
        matrix = self.featuriser.fit_transform(rows.table, (rows.target - means) / scales)
        history = history_of(rows.table, rows.target)

        horizon = self.timeline.horizon
        copies = int(np.clip(ENOUGH_EXAMPLES // len(rows), 1, horizon)) if self.lagged else 1
        chosen = np.repeat(np.arange(len(rows)), copies)
        shifts = np.random.default_rng(0).integers(horizon, size=len(rows))
        distances = 1 + (shifts[:, None] + np.arange(copies) * horizon // copies).ravel() % horizon
        table = rows.table.iloc[chosen].reset_index(drop=True)
        table[ORIGIN] = table[STEP] - distances
        if self.lagged:
            has_past = table[ORIGIN].to_numpy() >= [history[name].first for name in table[SERIES]]
            table, chosen = table[has_past], chosen[has_past]
        features = self._features(Query(table, history), matrix[chosen])
        return Examples(features.matrix, (rows.target[chosen] - features.offset) / features.scale, rows.weights[chosen])

    def transform(self, query: Query) -> Features:
        return self._features(query, self.featuriser.transform(query.table))

    def _features(self, query: Query, matrix: Array) -> Features:
        table, timeline = query.table, self.timeline
        offset, scale = np.empty(len(table)), np.empty(len(table))
        past = np.empty((len(table), len(timeline.lags) + 6 if self.lagged else 0))
        for name, own in rows_by_series(table).items():
            series = query.history[name]
            values = series.filled(timeline.gap)
            steps, origins = (table[column].to_numpy()[own] - series.first for column in (STEP, ORIGIN))
            offset[own], scale[own] = self.units.get(name) or _units(values[: origins.min() + 1])
            if self.lagged:
                # Trees cannot leave the range that they saw, so they learn the change from the recent level.
                offset[own], lags = self._lags(values, steps, origins)
                distances = np.minimum(steps - origins, timeline.horizon)
                past[own] = np.column_stack([(lags - offset[own, None]) / scale[own, None], distances])
        return Features(np.column_stack([matrix, past, self._holidays(table)]), offset, scale)

    def _lags(self, values: Array, steps: Array, origins: Array) -> tuple[Array, Array]:
        origins = np.minimum(origins, len(values) - 1)
        season = self.timeline.season
        window = pd.Series(values).rolling(self.timeline.window, min_periods=1)
        level, least, most = (each.to_numpy()[origins] for each in (window.mean(), window.min(), window.max()))
        overall = np.cumsum(values)[origins] / (origins + 1)
        same_phase = steps + season * ((origins - steps) // season)
        positions = [origins + 1 - lag for lag in self.timeline.lags] + [same_phase, same_phase - season]
        lags = [np.where(position >= 0, values[np.maximum(position, 0)], level) for position in positions]
        return level, np.column_stack([*lags, least, most, overall])

    def _holidays(self, table: pd.DataFrame) -> Array:
        if not self.timeline.country:
            return np.empty((len(table), 0))
        import holidays

        days = table[self.timeline.time.name].to_numpy("datetime64[D]")
        years = table[self.timeline.time.name].dt.year
        calendar = holidays.country_holidays(self.timeline.country, years=range(years.min() - 1, years.max() + 2))
        free = np.array(list(calendar), dtype="datetime64[D]")
        return np.column_stack([np.isin(days + np.timedelta64(shift, "D"), free) for shift in (-1, 0, 1)])


def _units(values: Array) -> tuple[float, float]:
    return float(values.mean()), float(values.std()) or 1.0
