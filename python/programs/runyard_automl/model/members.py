"""One fitted learner, with the view through which it sees a table. An ensemble has several."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.utils.validation import has_fit_parameter

from .features import Featuriser
from .timeline import History
from .values import Array


@dataclass
class Rows:
    table: pd.DataFrame
    # Classes are numbered from 0.
    target: Array
    weights: Array

    def __len__(self) -> int:
        return len(self.target)

    def take(self, chosen: Array) -> Rows:
        return Rows(self.table.iloc[chosen].reset_index(drop=True), self.target[chosen], self.weights[chosen])


@dataclass
class Examples:
    matrix: Array
    target: Array
    weights: Array

    def sample(self, most: int | None) -> Examples:
        if most is None or most >= len(self.target):
            return self
        chosen = np.random.default_rng(0).choice(len(self.target), most, replace=False)
        return Examples(self.matrix[chosen], self.target[chosen], self.weights[chosen])


@dataclass
class Features:
    matrix: Array
    # These take a learner's output back to the target's units.
    offset: Array | float
    scale: Array | float


@dataclass
class Query:
    """Rows to predict. Their features are kept, since many learners share a view."""

    table: pd.DataFrame
    history: History = field(default_factory=dict)
    _features: dict[View, Features] = field(default_factory=dict)

    def seen_through(self, view: View) -> Features:
        if view not in self._features:
            self._features[view] = view.transform(self)
        return self._features[view]


class View(Protocol):
    def fit(self, rows: Rows) -> Examples: ...

    def transform(self, query: Query) -> Features: ...


class Member(Protocol):
    def predict(self, query: Query) -> Array:
        """A value for each row, or a probability for each row and class."""


class TableView:
    """Standardises a numeric target, so that one range of penalties suits every table."""

    def __init__(self, featuriser: Featuriser, class_count: int) -> None:
        self.featuriser = featuriser
        self.class_count = class_count
        self.offset, self.scale = 0.0, 1.0

    def fit(self, rows: Rows) -> Examples:
        target = rows.target
        if not self.class_count:
            self.offset, self.scale = float(target.mean()), float(target.std()) or 1.0
            target = (target - self.offset) / self.scale
        return Examples(self.featuriser.fit_transform(rows.table, target), target, rows.weights)

    def transform(self, query: Query) -> Features:
        return Features(self.featuriser.transform(query.table), self.offset, self.scale)


class Learner:
    def __init__(self, view: View, scaler: Any, estimator: Any, class_count: int) -> None:
        self.view = view
        self.scaler = scaler
        self.estimator = estimator
        self.class_count = class_count

    def fit(self, examples: Examples) -> Learner:
        target = examples.target
        if self.class_count:
            # A fold can lack a rare class, and XGBoost wants no gaps in their numbers.
            self.classes, target = np.unique(target, return_inverse=True)
            if len(self.classes) == 1:
                return self
        matrix = self.scaler.fit_transform(examples.matrix) if self.scaler else examples.matrix
        weighted = np.ptp(examples.weights) > 0 and has_fit_parameter(self.estimator, "sample_weight")
        self.estimator.fit(matrix, target, **({"sample_weight": examples.weights} if weighted else {}))
        return self

    def predict(self, query: Query) -> Array:
        features = query.seen_through(self.view)
        if not self.class_count:
            return np.asarray(features.offset + features.scale * self.estimator.predict(self._scaled(features)))
        probabilities = np.zeros((len(features.matrix), self.class_count))
        probabilities[:, self.classes] = self._probabilities(self._scaled(features)) if len(self.classes) > 1 else 1
        return probabilities

    def _scaled(self, features: Features) -> Any:
        return self.scaler.transform(features.matrix) if self.scaler else features.matrix

    def _probabilities(self, matrix: Array) -> Any:
        if hasattr(self.estimator, "predict_proba"):
            return self.estimator.predict_proba(matrix)
        margins = self.estimator.decision_function(matrix)
        return softmax(np.column_stack([-margins, margins]) if margins.ndim == 1 else margins, axis=1)


@dataclass
class Vote:
    members: list[Member]
    weights: list[float]

    def predict(self, query: Query) -> Array:
        return np.asarray(np.average([member.predict(query) for member in self.members], axis=0, weights=self.weights))


@dataclass
class Stack:
    members: list[Member]
    # Fitted on the members' predictions for validation rows.
    judge: Learner

    def predict(self, query: Query) -> Array:
        return self.judge.predict(Query(side_by_side([member.predict(query) for member in self.members])))


def side_by_side(predictions: list[Array]) -> pd.DataFrame:
    """As the columns of a table. Probabilities become logarithms, on which a linear judge does better."""
    columns = [np.log(np.maximum(each, 1e-4)) if each.ndim == 2 else each for each in predictions]
    return pd.DataFrame(np.column_stack(columns), dtype=float).rename(columns=str)
