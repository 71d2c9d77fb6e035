"""Featurising, scoring, and the choice of what to try."""

import time
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from runyard_automl.algorithms import ALGORITHMS
from runyard_automl.choice import Choice, choose
from runyard_automl.metrics import Scorer
from runyard_automl.model.features import Featuriser
from runyard_automl.model.values import Column
from runyard_automl.records import Summary
from runyard_automl.search import Search
from runyard_automl.spaces import space_of
from runyard_automl.validation import Validator
from sklearn import metrics
from test_automl_prepare import decided, table

TABULAR = [(task, name) for task in ("classification", "regression") for name in ALGORITHMS]


@pytest.mark.parametrize(("task", "name"), [(task, name) for task, name in TABULAR if task in ALGORITHMS[name].tasks])
def test_every_algorithm_learns_with_weights_and_a_class_missing_from_a_fold(task, name):
    x = np.arange(80.0)
    y = np.where(x > 40, "high", "low") if task == "classification" else 1e6 + x
    training = table(80, x=x, z=-x, y=y, w=1 + x % 2)
    if task == "classification":
        training.loc[0, "y"] = "absent"
    training["cv"] = (x % 4 > 0).astype(int)
    prepared, _ = decided(training, task=task, weight_column_name="w", cv_split_column_names=["cv"])
    scorer = Scorer(prepared, prepared.rows.take(prepared.validated))
    space = space_of(name, 60, task == "classification")
    for start in space.starts:
        assert all(space.domains[key].is_valid(value) for key, value in start.items())
    scores = scorer.all(Validator(prepared, name).predictions(space.starts[0], None))
    assert scores["auc_weighted" if task == "classification" else "r2_score"] > 0.8


def test_validation_targets_do_not_reach_the_featuriser():
    random = np.random.default_rng(0)
    words = [" ".join(random.choice([f"w{n}" for n in range(900)], 8)) for _ in range(300)]
    training = table(300, y=random.normal(size=300), shop=[f"s{n % 70}" for n in range(300)], note=words)
    prepared, _ = decided(training, task="regression", validation_data_size=0.3)
    config = {"alpha": 0.01}
    before = Validator(prepared, "elastic_net").predictions(config, None)
    prepared.rows.target[prepared.validated] += 100
    assert np.array_equal(before, Validator(prepared, "elastic_net").predictions(config, None))


@pytest.mark.parametrize(("strategy", "filled"), [(None, 4), ("median", 3), ("most_frequent", 1), ("constant", 7)])
def test_a_gap_is_filled_as_asked_and_marked(strategy, filled):
    featuriser = Featuriser([Column("x", "number", imputer=strategy, fill_value="7")], frozenset(), 0)
    matrix = featuriser.fit_transform(pd.DataFrame({"x": [1, 1, 5, 9, None]}), np.zeros(5))
    assert list(matrix[-1]) == [filled, 1]


@pytest.mark.parametrize(("blocked", "width"), [((), 3), (("one_hot_encoder", "cat_target_encoder"), 1)])
def test_a_blocked_encoder_gives_way_to_the_next(blocked, width):
    featuriser = Featuriser([Column("c", "category")], frozenset(blocked), 0)
    assert featuriser.fit_transform(pd.DataFrame({"c": list("abc") * 5}), np.arange(15.0)).shape == (15, width)


def test_metrics_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    prepared, _ = decided(
        table(y=random.integers(3, size=60), w=random.uniform(1, 3, 60)), weight_column_name="w", positive_label=2
    )
    truth, weights = prepared.rows.target, prepared.rows.weights
    tied = random.integers(1, 4, (60, 3))
    tied = tied / tied.sum(axis=1, keepdims=True)
    scores = Scorer(prepared, prepared.rows).all(tied)
    for average in ("weighted", "macro", "micro"):
        expected = metrics.roc_auc_score(truth, tied, average=average, multi_class="ovr", sample_weight=weights)
        assert scores[f"auc_{average}"] == pytest.approx(expected)
    assert scores["auc_binary"] == pytest.approx(metrics.roc_auc_score(truth == 2, tied[:, 2], sample_weight=weights))
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(truth, tied, sample_weight=weights))


def test_normalised_errors_are_shares_of_the_range_and_are_minimised():
    prepared, _ = decided(table(51, y=np.arange(51.0)), task="regression")
    scorer, truth = Scorer(prepared, prepared.rows), prepared.rows.target
    assert scorer.score(truth + 5) == pytest.approx(0.1)
    assert scorer.loss(truth + 1) < scorer.loss(truth + 5)


def test_every_algorithm_opens_once_and_the_best_gets_most_trials():
    names = [name for name, algorithm in ALGORITHMS.items() if "classification" in algorithm.tasks]
    earlier, opened = [], []
    for number in range(60):
        choice = choose(number, names, earlier)
        opened += [choice.algorithm] if choice.opens else []
        earlier.append(Summary(number, choice.algorithm, {}, (choice.algorithm != "svm") - number / 1000, 0))
    assert opened == names
    assert Counter(summary.algorithm for summary in earlier).most_common(1)[0][0] == "svm"


def searched(prepared, choice, seed, seconds=600):
    scorer = Scorer(prepared, prepared.rows.take(prepared.validated))
    search = Search(prepared, choice, scorer, seconds, time.monotonic() + seconds)
    search.run(seed)
    return search


def test_trials_that_see_the_same_summaries_try_different_configurations():
    prepared, _ = decided(table(y=np.sin(np.arange(60) / 20)), task="regression", n_cross_validations=2)
    best = Summary(0, "elastic_net", {"alpha": 0.1, "l1_ratio": 0.5}, 1.0, 1.0)
    first, second = (searched(prepared, Choice("elastic_net", False, best), seed) for seed in (1, 2))
    assert len(set(first.losses) & set(second.losses)) < len(first.losses) / 4


def test_a_trial_with_no_time_gives_one_result_from_a_sample():
    prepared, _ = decided(table(3000), n_cross_validations=2)
    search = searched(prepared, Choice("decision_tree", opens=True), 0, seconds=0)
    assert len(search.losses) == 1
    assert search.validator.most_rows < 1500
