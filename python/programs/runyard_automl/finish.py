"""The last run: chooses the model, fits it on all rows but the test's, and saves it."""

from __future__ import annotations

from pathlib import Path

from threadpoolctl import threadpool_limits

from . import ensembles, export, records, tracking
from .algorithms import ALGORITHMS
from .ensembles import Plan
from .fitting import Fitter, cores_for
from .messages import InputError
from .metrics import Scorer
from .model.members import Member, Stack, Vote
from .model.predictors import Classifier, Forecaster, Predictor, Regressor
from .model.timeline import history_of
from .prepared import Prepared


def run(prepared: Prepared, trials: Path, folder: Path) -> None:
    summaries = records.summaries_in(trials)
    if not summaries:
        raise InputError("No trial completed, so there is no model. The trials' logs say why.")
    scorer = Scorer(prepared, prepared.rows.take(prepared.validated))
    with threadpool_limits(cores_for(prepared)):
        plans = ensembles.plans(prepared, scorer, summaries)
        for plan in plans:
            print(f"{plan.title}: {scorer.primary} {scorer.score(plan.predictions):.5f}")
        winner = min(plans, key=lambda plan: (scorer.shortfall(plan.predictions), scorer.loss(plan.predictions)))
        parameters = _parameters(winner)
        print(f"The best model is {winner.title}, from {parameters['trials']}.", flush=True)

        fitter = Fitter(prepared, prepared.rows)
        member = _fitted(winner, fitter)
        metrics = scorer.all(winner.predictions)
        if prepared.test:
            tested = Scorer(prepared, prepared.test).all(member.predict(fitter.query(prepared.test)))
            metrics.update({f"test_{name}": value for name, value in tested.items()})
            if scorer.primary in tested:
                print(f"On the test data: {scorer.primary} {tested[scorer.primary]:.5f}")
    export.save(_predictor(member, prepared), prepared, [trial.algorithm for trial in winner.trials], folder)
    tracking.record(winner.title, metrics, parameters)


def _fitted(plan: Plan, fitter: Fitter) -> Member:
    members = [fitter.fit(trial.algorithm, trial.config) for trial in plan.trials]
    if plan.judge:
        return Stack(members, plan.judge)
    return Vote(members, plan.weights) if len(members) > 1 else members[0]


def _predictor(member: Member, prepared: Prepared) -> Predictor:
    if prepared.timeline:
        history = history_of(prepared.rows.table, prepared.rows.target)
        return Forecaster(prepared.columns, member, prepared.timeline, history)
    if len(prepared.labels):
        return Classifier(prepared.columns, member, prepared.labels)
    return Regressor(prepared.columns, member)


def _parameters(plan: Plan) -> dict[str, object]:
    trials = ", ".join(f"trial {trial.number} ({ALGORITHMS[trial.algorithm].title})" for trial in plan.trials)
    parameters: dict[str, object] = {"algorithm": plan.title, "trials": trials}
    if len(plan.trials) == 1:
        parameters.update(plan.trials[0].config)
    elif plan.weights:
        parameters["weights"] = ", ".join(f"{weight:.2f}" for weight in plan.weights)
    return parameters
