"""Forecasts made from a series' own past alone. They are fitted when asked, so that they use its newest values."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .members import Query
from .timeline import ORIGIN, STEP, Timeline, rows_by_series
from .values import Array

MIN_FIT, MAX_FIT = 10, 500


@dataclass
class Classical:
    algorithm: str
    config: dict[str, Any]
    timeline: Timeline

    def predict(self, query: Query) -> Array:
        forecasts = np.empty(len(query.table))
        for name, own in rows_by_series(query.table).items():
            series = query.history[name]
            values = series.filled(self.timeline.gap)
            steps, origins = (query.table[column].to_numpy()[own] - series.first for column in (STEP, ORIGIN))
            origins = np.minimum(origins, len(values) - 1)
            for origin in np.unique(origins):
                distances = steps[origins == origin] - origin
                ahead = self._forecast(values[: origin + 1], int(distances.max()))
                forecasts[own[origins == origin]] = ahead[distances - 1]
        return forecasts

    def _forecast(self, past: Array, count: int) -> Array:
        season = self.timeline.season if len(past) >= self.timeline.season else 1
        if self.algorithm == "average":
            return np.full(count, past.mean())
        if self.algorithm == "seasonal_average":
            return np.full(count, past[-season:].mean())
        if self.algorithm == "seasonal_naive":
            return np.resize(past[-season:], count)
        if self.algorithm != "naive" and len(past) >= MIN_FIT and np.ptp(past) > 0:
            recent = past[-max(MAX_FIT, 4 * season) :]
            seasonal = self.config["seasonal"] and season > 1 and len(recent) > 2 * season + MIN_FIT // 2
            fit = self._arima if self.algorithm == "auto_arima" else self._smoothing
            mean, scale = recent.mean(), recent.std() or 1.0
            try:
                ahead = fit((recent - mean) / scale, season if seasonal else 0, count)
            except (ValueError, np.linalg.LinAlgError):  # One odd series must not cost the others their forecasts.
                ahead = np.full(count, np.nan)
            if np.isfinite(ahead).all():
                return np.asarray(mean + scale * ahead)
        return np.full(count, past[-1])

    def _smoothing(self, past: Array, season: int, count: int) -> Array:
        from statsmodels.tsa.holtwinters import ExponentialSmoothing

        with warnings.catch_warnings(action="ignore"):
            model = ExponentialSmoothing(
                past,
                trend="add" if self.config["trend"] else None,
                damped_trend=self.config["trend"] and self.config["damped"],
                seasonal="add" if season else None,
                seasonal_periods=season or None,
                initialization_method="heuristic",
            )
            return np.asarray(model.fit(use_brute=False).forecast(count))

    def _arima(self, past: Array, season: int, count: int) -> Array:
        from statsmodels.tsa.arima.model import ARIMA

        # Differenced here, since within the model a season's length multiplies the size of its state.
        changes = past[season:] - past[:-season] if season else past
        with warnings.catch_warnings(action="ignore"):
            model = ARIMA(changes, order=(self.config["p"], self.config["d"], self.config["q"]))
            ahead = np.array(model.fit(cov_type="none").forecast(count))
        if season:
            for step in range(count):
                ahead[step] += ahead[step - season] if step >= season else past[step - season]
        return ahead
