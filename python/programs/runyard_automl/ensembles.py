"""Chooses the final model from the trials' validation predictions, with no need to fit their learners."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from . import records
from .algorithms import ALGORITHMS
from .metrics import Scorer
from .model.features import Featuriser
from .model.members import Learner, Query, Rows, TableView, side_by_side
from .model.values import Array, Column
from .prepared import Prepared
from .records import Summary

MAX_CANDIDATES, MAX_OF_AN_ALGORITHM = 20, 3
VOTES = 15
MAX_STACKED, STACK_FOLDS = 6, 5


@dataclass
class Plan:
    title: str
    trials: list[Summary]
    predictions: Array
    # A stack has a judge in place of weights.
    weights: list[float]
    judge: Learner | None = None


def plans(prepared: Prepared, scorer: Scorer, summaries: dict[Path, Summary]) -> list[Plan]:
    """The best single model, and then the ensembles that the job allows."""
    singles = _candidates(summaries)
    settings, found = prepared.settings, singles[:1]
    if settings.flag("training.enable_vote_ensemble", True):
        found += _vote(singles, scorer)
    if settings.flag("training.enable_stack_ensemble", False) and not prepared.timeline:
        found += _stack(singles, prepared)
    return found


def _candidates(summaries: dict[Path, Summary]) -> list[Plan]:
    """The best first, with room for every algorithm, since like models make like errors."""
    chosen: list[Plan] = []
    for folder, trial in sorted(summaries.items(), key=lambda item: (item[1].shortfall, item[1].loss)):
        alike = [plan.trials[0].config for plan in chosen if plan.trials[0].algorithm == trial.algorithm]
        if len(chosen) < MAX_CANDIDATES and len(alike) < MAX_OF_AN_ALGORITHM and trial.config not in alike:
            chosen.append(Plan(ALGORITHMS[trial.algorithm].title, [trial], records.load_predictions(folder), [1.0]))
    return chosen


def _vote(singles: list[Plan], scorer: Scorer) -> list[Plan]:
    """Caruana's selection: each vote goes to the model that helps most, which may have had some already."""
    total = np.zeros_like(singles[0].predictions)
    votes: list[int] = []
    losses = []
    for count in range(1, VOTES + 1):
        loss, index = min((scorer.loss((total + each.predictions) / count), at) for at, each in enumerate(singles))
        total += singles[index].predictions
        votes.append(index)
        losses.append(loss)
    counts = Counter(votes[: int(np.argmin(losses)) + 1])
    if len(counts) < 2:
        return []
    members = [singles[index] for index, _ in counts.most_common()]
    weights = [count / counts.total() for _, count in counts.most_common()]
    predictions = np.average([member.predictions for member in members], axis=0, weights=weights)
    return [Plan("VotingEnsemble", [member.trials[0] for member in members], predictions, weights)]


def _stack(singles: list[Plan], prepared: Prepared) -> list[Plan]:
    """Its own predictions are cross-validated too, so that its score compares with the others'."""
    members, validated = singles[:MAX_STACKED], prepared.validated
    distinct, positions = np.unique(validated, return_inverse=True)
    if len(members) < 2 or len(distinct) < 2 * STACK_FOLDS:
        return []
    table = side_by_side([member.predictions for member in members])
    rows = Rows(table, prepared.rows.target[validated], prepared.rows.weights[validated])
    # A row that validates several times stays in one fold.
    folds = np.random.default_rng(0).permutation(len(distinct))[positions] % STACK_FOLDS
    predictions = np.empty_like(members[0].predictions)
    for fold in range(STACK_FOLDS):
        judge = _judge(rows.take(np.flatnonzero(folds != fold)), len(prepared.labels))
        predictions[folds == fold] = judge.predict(Query(table[folds == fold]))
    trials = [member.trials[0] for member in members]
    return [Plan("StackEnsemble", trials, predictions, [], _judge(rows, len(prepared.labels)))]


def _judge(rows: Rows, class_count: int) -> Learner:
    columns = [Column(name, "number") for name in rows.table]
    view = TableView(Featuriser(columns, frozenset(), class_count), class_count)
    estimator = LogisticRegression(max_iter=300) if class_count else Ridge(positive=True)
    return Learner(view, StandardScaler(), estimator, class_count).fit(view.fit(rows))
