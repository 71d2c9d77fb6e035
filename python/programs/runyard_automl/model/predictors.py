"""What loading a saved model gives. Each takes the raw table's columns."""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from .members import Member, Query
from .timeline import ORIGIN, SERIES, STEP, History, Timeline, carried_forward, history_of, rows_by_series, series_names
from .values import Array, Column, as_table, read_columns


class Predictor(BaseEstimator):  # type: ignore[misc]
    columns: list[Column]

    def fit(self, table: object, target: object) -> None:
        """scikit-learn's tools take nothing for an estimator that lacks this."""
        raise NotImplementedError("An AutoML model is trained by running its job again.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(column.name for column in self.columns)})"


class Classifier(ClassifierMixin, Predictor):  # type: ignore[misc]
    def __init__(self, columns: list[Column], member: Member, labels: Array) -> None:
        self.columns = columns
        self.member = member
        self.labels = self.classes_ = labels

    def predict_proba(self, data: object) -> Array:
        """A column for each of `classes_`."""
        table = read_columns(as_table(data), self.columns)
        return self.member.predict(Query(table)) if len(table) else np.empty((0, len(self.labels)))

    def predict(self, data: object) -> Array:
        return np.asarray(self.labels[self.predict_proba(data).argmax(axis=1)])


class Regressor(RegressorMixin, Predictor):  # type: ignore[misc]
    def __init__(self, columns: list[Column], member: Member) -> None:
        self.columns = columns
        self.member = member

    def predict(self, data: object) -> Array:
        table = read_columns(as_table(data), self.columns)
        return self.member.predict(Query(table)) if len(table) else np.empty(0)


class Forecaster(RegressorMixin, Predictor):  # type: ignore[misc]
    def __init__(self, columns: list[Column], member: Member, timeline: Timeline, history: History) -> None:
        self.columns = columns
        self.member = member
        self.timeline = timeline
        self.history = history

    def predict(self, data: object) -> Array:
        """Forecasts each row from the targets known before it: those of training, and any in the table itself.

        A row with none before it gets NaN.
        """
        raw = as_table(data)
        table = self._placed(raw)
        target = self.timeline.target
        known = target.read(raw.get(target.name, pd.Series(np.nan, raw.index))).to_numpy()
        history = history_of(table, known, self.history)
        origins, has_past = np.zeros(len(table), dtype=np.int64), np.zeros(len(table), dtype=bool)
        for name, own in rows_by_series(table).items():
            if name not in history:
                raise ValueError(
                    f"The series {name} was not in the training data. Add rows with its earlier `{target.name}`."
                )
            origins[own] = history[name].last_known_before(table[STEP].to_numpy()[own])
            has_past[own] = origins[own] >= history[name].first
        table[ORIGIN] = origins
        forecasts = np.full(len(table), np.nan)
        if has_past.any():
            forecasts[has_past] = self.member.predict(Query(table[has_past], history))
        return forecasts

    def _placed(self, raw: pd.DataFrame) -> pd.DataFrame:
        table = read_columns(raw, self.columns)
        time = self.timeline.time.name
        if table[time].isna().any():
            raise ValueError(f"A row has no `{time}`. Give every row its date.")
        table[SERIES] = series_names(table, self.timeline.identifiers)
        table[STEP] = self.timeline.frequency.steps(table[time])
        return carried_forward(table, self.columns)
