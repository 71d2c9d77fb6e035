"""Which algorithms there are, and which of them a job may use."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from .messages import InputError, Notices, listed
from .settings import Settings, fold

CLASSES = frozenset({"classification"})
SERIES = frozenset({"forecasting"})
NUMBERS = SERIES | {"regression"}
ANY = CLASSES | NUMBERS


@dataclass(frozen=True)
class Algorithm:
    title: str
    tasks: frozenset[str]
    # Its cost grows too fast to give it more rows. With a larger table, it runs only if the job names it.
    most_rows: int | None = None
    takes_weights: bool = True
    tunable: bool = True

    @property
    def classical(self) -> bool:
        return self.tasks == SERIES


# In the order of their first trials: the strongest first, and unlike ones early, since those make the best ensemble.
ALGORITHMS = {
    "light_gbm": Algorithm("LightGBM", ANY),
    "logistic_regression": Algorithm("LogisticRegression", CLASSES),
    "elastic_net": Algorithm("ElasticNet", NUMBERS),
    "exponential_smoothing": Algorithm("ExponentialSmoothing", SERIES, takes_weights=False),
    "extreme_random_trees": Algorithm("ExtremeRandomTrees", ANY),
    "svm": Algorithm("SVM", CLASSES, most_rows=10_000),
    "xg_boost_classifier": Algorithm("XGBoostClassifier", CLASSES),
    "xg_boost_regressor": Algorithm("XGBoostRegressor", NUMBERS),
    "seasonal_naive": Algorithm("SeasonalNaive", SERIES, takes_weights=False, tunable=False),
    "auto_arima": Algorithm("AutoArima", SERIES, takes_weights=False),
    "random_forest": Algorithm("RandomForest", ANY),
    "gradient_boosting": Algorithm("GradientBoosting", ANY),
    "knn": Algorithm("KNN", ANY, most_rows=50_000, takes_weights=False),
    "naive": Algorithm("Naive", SERIES, takes_weights=False, tunable=False),
    "seasonal_average": Algorithm("SeasonalAverage", SERIES, takes_weights=False, tunable=False),
    "average": Algorithm("Average", SERIES, takes_weights=False, tunable=False),
    "linear_svm": Algorithm("LinearSVM", CLASSES),
    "lasso_lars": Algorithm("LassoLars", NUMBERS, takes_weights=False),
    "sgd": Algorithm("SGD", ANY),
    "decision_tree": Algorithm("DecisionTree", ANY),
    "bernoulli_naive_bayes": Algorithm("BernoulliNaiveBayes", CLASSES),
    "multinomial_naive_bayes": Algorithm("MultinomialNaiveBayes", CLASSES),
}

# Smoothing and ARIMA are fitted once for each series and origin.
MAX_CLASSICAL_FITS = 500


def usable(settings: Settings, rows: int, classical_fits: int, notices: Notices) -> list[str]:
    served = {fold(name): name for name, algorithm in ALGORITHMS.items() if settings.task in algorithm.tasks}
    allowed = settings.texts("training.allowed_training_algorithms")
    blocked = {fold(name) for name in settings.texts("training.blocked_training_algorithms")}
    unserved = [name for name in allowed if fold(name) not in served]
    if unserved:
        notices.add(f"`allowed_training_algorithms` names {listed(unserved)}, which Runyard lacks for {settings.task}.")

    names = [name for folded, name in served.items() if folded not in blocked]
    if "light_gbm" in names and not lightgbm_loads():
        notices.add("LightGBM is left out, because it cannot load here. It needs the system's `libgomp.so.1`.")
        names.remove("light_gbm")
    if allowed:
        names = [name for name in names if fold(name) in map(fold, allowed)]
    else:
        names = [name for name in names if _affordable(ALGORITHMS[name], rows, classical_fits)] or names
    if not names:
        raise InputError(
            "`allowed_training_algorithms` and `blocked_training_algorithms` leave no algorithm to try. "
            f"For {settings.task}, Runyard has {listed(served.values(), len(served))}."
        )
    unweighted = [name for name in names if not ALGORITHMS[name].takes_weights]
    if unweighted and settings.text("weight_column_name"):
        notices.add(f"Weights count in the scores of {listed(unweighted)}, but not in their fitting.")
    return names


def _affordable(algorithm: Algorithm, rows: int, classical_fits: int) -> bool:
    if algorithm.classical and algorithm.tunable:
        return classical_fits <= MAX_CLASSICAL_FITS
    return rows <= (algorithm.most_rows or rows)


def lightgbm_loads() -> bool:
    try:
        import lightgbm  # noqa: F401
    except (ImportError, OSError):
        # FLAML imports it too, and expects nothing but an ImportError.
        sys.modules["lightgbm"] = None  # type: ignore[assignment]
        return False
    return True
