"""Scores, under Azure's names. The predictions of all folds are scored together, so a fold may be tiny."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn import metrics

from .messages import InputError, listed
from .model.members import Rows
from .model.timeline import SERIES, rows_by_series
from .model.values import Array
from .prepared import Prepared
from .settings import Settings, fold

CLASSIFICATION = (
    "auc_weighted",
    "accuracy",
    "norm_macro_recall",
    "average_precision_score_weighted",
    "precision_score_weighted",
)
REGRESSION = (
    "normalized_root_mean_squared_error",
    "r2_score",
    "normalized_mean_absolute_error",
    "spearman_correlation",
)
# Accuracy and AUC tie often on a small table. A little of the log loss prefers the better probabilities.
LOG_LOSS_SHARE = 0.02

Metric = Callable[[Array], float]


def primary_metric(settings: Settings) -> str:
    names = CLASSIFICATION if settings.task == "classification" else REGRESSION
    asked = settings.text("primary_metric") or names[0]
    for name in names:
        if fold(name) == fold(asked):
            return name
    raise InputError(f"`primary_metric` is `{asked}`. For {settings.task}, use one of {listed(names)}.")


class Scorer:
    def __init__(self, prepared: Prepared, rows: Rows) -> None:
        self.primary = primary_metric(prepared.settings)
        self._metrics: Mapping[str, Metric]
        if len(prepared.labels):
            # Test rows may have classes that the model lacks. It gives those no probability.
            unseen = max(int(rows.target.max()) + 1 - len(prepared.labels), 0)
            found = _classification(rows, len(prepared.labels) + unseen, prepared.positive)
            self._metrics = {name: partial(_padded, metric, unseen) for name, metric in found.items()}
        else:
            self._metrics = _regression(rows, prepared.rows)

    def score(self, predictions: Array) -> float:
        return float(self._metrics[self.primary](predictions))

    def shortfall(self, predictions: Array) -> float:
        """The primary metric, signed so that less is better."""
        return self.score(predictions) * (1 if self.primary.startswith("normalized") else -1)

    def loss(self, predictions: Array) -> float:
        """What the search minimises."""
        tie_break = LOG_LOSS_SHARE * self._metrics["log_loss"](predictions) if predictions.ndim == 2 else 0
        return self.shortfall(predictions) + tie_break

    def all(self, predictions: Array) -> dict[str, float]:
        """Without those that these rows leave undefined."""
        with warnings.catch_warnings(action="ignore"):
            scores = {name: float(metric(predictions)) for name, metric in self._metrics.items()}
        return {name: score for name, score in scores.items() if np.isfinite(score)}


def _padded(metric: Metric, unseen: int, probabilities: Array) -> float:
    return metric(np.pad(probabilities, ((0, 0), (0, unseen))) if unseen else probabilities)


def _classification(rows: Rows, class_count: int, positive: int | None) -> dict[str, Metric]:
    truth, weights = rows.target, rows.weights
    support = np.bincount(truth, weights, class_count)
    present = np.flatnonzero(support)

    def of_labels(metric: Callable[..., float], **options: object) -> Metric:
        return lambda probabilities: metric(truth, probabilities.argmax(axis=1), sample_weight=weights, **options)

    def ranked(metric: Callable[..., float], average: str, probabilities: Array) -> float:
        if average == "micro":
            hits = truth[:, None] == np.arange(class_count)
            return metric(hits.ravel(), probabilities.ravel(), sample_weight=np.repeat(weights, class_count))
        classes = [positive] if average == "binary" else list(present)
        scores = [metric(truth == each, probabilities[:, each], sample_weight=weights) for each in classes]
        return float(np.average(scores, weights=support[present] if average == "weighted" else None))

    def log_loss(probabilities: Array) -> float:
        return -float(np.average(np.log(probabilities[np.arange(len(truth)), truth].clip(1e-15)), weights=weights))

    recall = of_labels(metrics.recall_score, average="macro", labels=present)
    chance = 1 / max(len(present), 2)
    found: dict[str, Metric] = {
        "accuracy": of_labels(metrics.accuracy_score),
        "balanced_accuracy": recall,
        "norm_macro_recall": lambda probabilities: max(0, (recall(probabilities) - chance) / (1 - chance)),
        "weighted_accuracy": lambda each: np.average(each.argmax(axis=1) == truth, weights=weights * support[truth]),
        "matthews_correlation": of_labels(metrics.matthews_corrcoef),
        "log_loss": log_loss,
    }
    for average in ("macro", "micro", "weighted", *(() if positive is None else ("binary",))):
        found[f"auc_{average}"] = partial(ranked, _auc, average)
        found[f"average_precision_score_{average}"] = partial(ranked, metrics.average_precision_score, average)
        options = {"average": "macro", "labels": [positive]} if average == "binary" else {"average": average}
        for name in ("precision_score", "recall_score", "f1_score"):
            found[f"{name}_{average}"] = of_labels(getattr(metrics, name), zero_division=0, **options)
    return found


def _auc(hits: Array, scores: Array, sample_weight: Array) -> float:
    """scikit-learn's spends longer on checks than on the sum, and choosing an ensemble takes thousands."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, sample_weight * hits), np.bincount(ranks, sample_weight * ~hits)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs) if pairs else np.nan


def _regression(rows: Rows, training: Rows) -> dict[str, Metric]:
    truth, weights = rows.target, rows.weights
    whole = float(np.ptp(training.target)) or 1.0
    groups = [(np.arange(len(truth)), whole)]
    if SERIES in rows.table:
        # Each series counts the same, whatever its size.
        ranges = pd.Series(training.target).groupby(training.table[SERIES]).agg(np.ptp)
        groups = [(own, ranges[name] or whole) for name, own in rows_by_series(rows.table).items()]

    def spearman(predictions: Array) -> float:
        varies = np.ptp(predictions) > 0 and np.ptp(truth) > 0
        return float(np.corrcoef(rankdata(truth), rankdata(predictions))[0, 1]) if varies else 0.0

    def percentage(predictions: Array) -> float:
        return 100 * float(np.mean(np.abs(predictions - truth)[truth != 0] / np.abs(truth[truth != 0])))

    def logarithmic(predictions: Array) -> float:
        return _root_mean_square(np.log1p(predictions.clip(0)) - np.log1p(truth), weights)

    def plain(error: Callable[[Array, Array], float], predictions: Array) -> float:
        return error(predictions - truth, weights)

    def normalised(error: Callable[[Array, Array], float], predictions: Array) -> float:
        return float(np.mean([error(predictions[own] - truth[own], weights[own]) / span for own, span in groups]))

    found: dict[str, Metric] = {
        "r2_score": lambda each: metrics.r2_score(truth, each, sample_weight=weights) if len(truth) > 1 else 0.0,
        "explained_variance": lambda each: metrics.explained_variance_score(truth, each, sample_weight=weights),
        "spearman_correlation": spearman,
        "mean_absolute_percentage_error": percentage,
    }
    if truth.min() >= 0:
        found["root_mean_squared_log_error"] = logarithmic
    for name, error in ERRORS.items():
        found[name], found[f"normalized_{name}"] = partial(plain, error), partial(normalised, error)
    return found


def _root_mean_square(errors: Array, weights: Array) -> float:
    return float(np.sqrt(np.average(errors**2, weights=weights)))


ERRORS: dict[str, Callable[[Array, Array], float]] = {
    "root_mean_squared_error": _root_mean_square,
    "mean_absolute_error": lambda errors, weights: float(np.average(np.abs(errors), weights=weights)),
    "median_absolute_error": lambda errors, weights: float(
        np.quantile(np.abs(errors), 0.5, weights=weights, method="inverted_cdf")
    ),
}
