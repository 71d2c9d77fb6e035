"""Fits configurations on one set of rows, and poses other rows to them."""

from __future__ import annotations

from typing import Any

import joblib
import pandas as pd

from . import estimators
from .algorithms import ALGORITHMS
from .columns import blocked_transformers
from .model.classical import Classical
from .model.features import Featuriser
from .model.lags import SeriesView
from .model.members import Examples, Learner, Member, Query, Rows, TableView, View
from .model.timeline import ORIGIN, SERIES, STEP, history_of
from .prepared import Prepared

# In a forecasting configuration: whether the learner sees the target's past. It is no parameter of the estimator.
LAGGED = "lagged"
# With fewer cells in the table, threads wait for each other longer than they work.
CELLS_A_CORE = 50_000


def cores_for(prepared: Prepared) -> int:
    limit = int(prepared.settings.number("limits.max_cores_per_trial") or -1)
    available = int(joblib.cpu_count(only_physical_cores=True))
    return max(1, min(available, limit if limit > 0 else available, prepared.rows.table.size // CELLS_A_CORE))


class Fitter:
    """Sees no rows but its own, and featurises them once."""

    def __init__(self, prepared: Prepared, rows: Rows) -> None:
        self.prepared = prepared
        self.rows = rows
        self._cores = cores_for(prepared)
        self._views: dict[bool, tuple[View, Examples]] = {}

    def fit(self, algorithm: str, config: dict[str, Any], most_rows: int | None = None) -> Member:
        if self.prepared.timeline and ALGORITHMS[algorithm].classical:
            return Classical(algorithm, config, self.prepared.timeline)
        options = dict(config)
        view, examples = self.view(options.pop(LAGGED, False))
        examples = examples.sample(ALGORITHMS[algorithm].most_rows).sample(most_rows)
        class_count = len(self.prepared.labels)
        scaler, estimator = estimators.build(algorithm, options, examples, class_count > 0, self._cores)
        return Learner(view, scaler, estimator, class_count).fit(examples)

    def view(self, lagged: bool) -> tuple[View, Examples]:
        if lagged not in self._views:
            prepared, class_count = self.prepared, len(self.prepared.labels)
            featuriser = Featuriser(prepared.columns, blocked_transformers(prepared.settings), class_count)
            timeline = prepared.timeline
            view = SeriesView(featuriser, timeline, lagged) if timeline else TableView(featuriser, class_count)
            self._views[lagged] = view, view.fit(self.rows)
        return self._views[lagged]

    def query(self, later: Rows) -> Query:
        """A forecast goes one horizon at a time, and learns the true values of each before the next."""
        if not self.prepared.timeline:
            return Query(later.table)
        horizon, table = self.prepared.timeline.horizon, later.table
        ends: pd.Series = table[SERIES].map(self.rows.table.groupby(SERIES)[STEP].max())
        # Counted from the first period that is scored, so that a gap before it does not shorten the horizon.
        first = ends.clip(lower=table[STEP].min() - 1)
        origins = first + (table[STEP] - first - 1) // horizon * horizon
        history = history_of(table, later.target, history_of(self.rows.table, self.rows.target))
        return Query(table.assign(**{ORIGIN: origins.where(origins > first, ends)}), history)
