"""Where each algorithm's search may go, and where it starts.

FLAML's own searches start from four trees of four leaves. A trial has time for few steps, so these start from
configurations that are usually good.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from flaml.tune import choice, lograndint, loguniform, randint, uniform

Config: TypeAlias = dict[str, Any]


@dataclass
class Space:
    domains: dict[str, Any]
    starts: list[Config]


def _space(*variations: Config, **parameters: tuple[Any, object]) -> Space:
    """Each parameter has a domain and its first value. Each variation of those values is a further start."""
    first = {name: value for name, (_, value) in parameters.items()}
    domains = {name: domain for name, (domain, _) in parameters.items()}
    return Space(domains, [first, *({**first, **variation} for variation in variations)])


def _switch(first: bool) -> tuple[Any, bool]:
    return choice([False, True], order=True), first


def space_of(algorithm: str, rows: int, classifies: bool) -> Space:
    leaves = 8 if rows < 2000 else 24 if rows < 50_000 else 96
    leaf_rows = max(2, min(20, rows // 30))
    trees = (lograndint(10, 4000), 80 if rows < 2000 else 150)
    rate = (loguniform(0.005, 0.6), 0.08)
    penalty = (loguniform(0.001, 300), 1.0)
    match algorithm:
        case "light_gbm":
            return _space(
                {"extra_trees": True, "learning_rate": 0.15},
                {"num_leaves": max(3, leaves // 3)},
                n_estimators=trees,
                learning_rate=rate,
                num_leaves=(lograndint(2, 2048), leaves),
                min_child_samples=(lograndint(1, 256), leaf_rows),
                colsample_bytree=(uniform(0.1, 1), 0.6),
                subsample=(uniform(0.4, 1), 0.8),
                reg_lambda=penalty,
                extra_trees=_switch(False),
            )
        case "xg_boost_classifier" | "xg_boost_regressor":
            return _space(
                {"max_depth": 2 if rows < 2000 else 3, "colsample_bytree": 1.0},
                n_estimators=trees,
                learning_rate=rate,
                max_depth=(lograndint(1, 15), 4 if rows < 2000 else 6),
                min_child_weight=(loguniform(0.01, 128), 1.0),
                colsample_bytree=(uniform(0.1, 1), 0.6),
                subsample=(uniform(0.4, 1), 0.8),
                reg_lambda=penalty,
            )
        case "gradient_boosting":
            return _space(
                max_iter=trees,
                learning_rate=rate,
                max_leaf_nodes=(lograndint(2, 1024), leaves),
                min_samples_leaf=(lograndint(1, 256), leaf_rows),
                max_features=(uniform(0.1, 1), 0.6),
                l2_regularization=penalty,
            )
        case "extreme_random_trees" | "random_forest":
            return _space(
                {"min_samples_leaf": 5, "max_features": 0.5},
                n_estimators=(lograndint(50, 500), 80),
                max_features=(loguniform(0.03, 1), 0.2 if classifies else 0.7),
                min_samples_leaf=(lograndint(1, 128), 1),
            )
        case "decision_tree":
            return _space(max_depth=(lograndint(1, 40), 6), min_samples_leaf=(lograndint(1, 256), leaf_rows))
        case "knn":
            return _space(
                {"scale_by_range": True, "n_neighbors": 5},
                n_neighbors=(lograndint(1, 256), 15),
                weights=(choice(["uniform", "distance"], order=True), "distance"),
                scale_by_range=_switch(False),
            )
        case "svm":
            return _space(
                {"scale_by_range": True, "C": 10.0, "relative_gamma": 2.0},
                C=(loguniform(0.03, 3000), 3.0),
                relative_gamma=(loguniform(0.003, 30), 0.5),
                scale_by_range=_switch(False),
            )
        case "logistic_regression" | "linear_svm":
            return _space(
                {"C": 0.05}, {"scale_by_range": True}, C=(loguniform(1e-4, 1000), 1.0), scale_by_range=_switch(False)
            )
        case "elastic_net":
            return _space({"alpha": 0.001}, alpha=(loguniform(1e-5, 3), 0.02), l1_ratio=(uniform(0.01, 1), 0.5))
        case "lasso_lars" | "sgd":
            return _space({"alpha": 0.0003}, alpha=(loguniform(1e-6, 1), 0.01))
        case "bernoulli_naive_bayes" | "multinomial_naive_bayes":
            return _space(alpha=(loguniform(0.001, 100), 1.0))
        case "exponential_smoothing":
            return _space(
                {"trend": False},
                {"damped": False},
                {"seasonal": False},
                {"trend": False, "seasonal": False},
                trend=_switch(True),
                damped=_switch(True),
                seasonal=_switch(True),
            )
        case "auto_arima":
            return _space(
                {"d": 0, "seasonal": True},
                {"d": 0},
                p=(randint(0, 6), 1),
                d=(randint(0, 2), 1),
                q=(randint(0, 4), 1),
                seasonal=_switch(False),
            )
    return _space()
