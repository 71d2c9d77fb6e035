"""Builds each algorithm's estimator from a configuration."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn import ensemble, linear_model, naive_bayes, neighbors, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from .model.members import Examples

SCALED = {"logistic_regression", "elastic_net", "lasso_lars", "sgd", "knn", "svm", "linear_svm"}
CALIBRATION_FOLDS = 3


def build(algorithm: str, config: dict[str, Any], examples: Examples, classifies: bool, cores: int) -> tuple[Any, Any]:
    """A scaler or None, and an estimator, neither yet fitted."""
    options = dict(config)
    by_range = options.pop("scale_by_range", False)
    scaler = None
    if algorithm == "multinomial_naive_bayes":
        scaler = MinMaxScaler(clip=True)
    elif algorithm in SCALED or algorithm == "bernoulli_naive_bayes":
        scaler = MinMaxScaler((-1, 1)) if by_range else StandardScaler()
    return scaler, _estimator(algorithm, options, examples, classifies, cores)


def _estimator(algorithm: str, options: dict[str, Any], examples: Examples, classifies: bool, cores: int) -> Any:
    def either(module: Any, stem: str, **fixed: object) -> Any:
        return getattr(module, stem + ("Classifier" if classifies else "Regressor"))(**{**options, **fixed})

    rows, width = examples.matrix.shape
    match algorithm:
        case "light_gbm":
            import lightgbm

            return either(lightgbm, "LGBM", subsample_freq=1, n_jobs=cores, random_state=0, verbose=-1)
        case "xg_boost_classifier" | "xg_boost_regressor":
            import xgboost

            # Finer bins than a small table has values only cost time.
            return either(xgboost, "XGB", max_bin=64 if rows < 5000 else 256, n_jobs=cores, random_state=0)
        case "extreme_random_trees":
            return either(ensemble, "ExtraTrees", n_jobs=cores, random_state=0, min_weight_fraction_leaf=1e-5)
        case "random_forest":
            return either(ensemble, "RandomForest", n_jobs=cores, random_state=0, min_weight_fraction_leaf=1e-5)
        case "gradient_boosting":
            return either(ensemble, "HistGradientBoosting", early_stopping=False, random_state=0)
        case "decision_tree":
            return either(tree, "DecisionTree", random_state=0)
        case "knn":
            return either(neighbors, "KNeighbors", n_neighbors=min(options["n_neighbors"], rows), n_jobs=cores)
        case "sgd":
            return either(linear_model, "SGD", loss="log_loss" if classifies else "huber", epsilon=1, random_state=0)
        case "logistic_regression":
            return linear_model.LogisticRegression(max_iter=300, **options)
        case "elastic_net":
            return linear_model.ElasticNet(precompute=rows > width, **options)
        case "lasso_lars":
            return linear_model.LassoLars(**options)
        case "bernoulli_naive_bayes":
            return naive_bayes.BernoulliNB(**options)
        case "multinomial_naive_bayes":
            return naive_bayes.MultinomialNB(**options)
        case "svm":
            return _calibrated(svm.SVC(C=options["C"], gamma=options["relative_gamma"] / width), examples)
        case "linear_svm":
            return _calibrated(svm.LinearSVC(random_state=0, **options), examples)
    raise ValueError(f"no estimator for {algorithm}")


def _calibrated(machine: Any, examples: Examples) -> Any:
    """Gives it probabilities, if every class has a row for each of the folds that this takes."""
    counts = np.unique(examples.target, return_counts=True)[1]
    if counts.min() < CALIBRATION_FOLDS:
        return machine
    method = "sigmoid" if len(counts) == 2 else "temperature"
    return CalibratedClassifierCV(machine, method=method, cv=CALIBRATION_FOLDS, ensemble=False)
