"""The three runs of a job in turn, and the model that they leave."""

import json
import os
import subprocess
import sys

import automl
import mlflow
import numpy as np
import pandas as pd
import pytest
from runyard_automl import ensembles, trial
from test_automl_forecasting import keys, sales


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a job in this process, and gives the MLflow data of its trials and of its last run."""
    store = (tmp_path / "mlruns").as_uri()
    client = mlflow.MlflowClient(store)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    # Each trial then ends after its first configuration.
    monkeypatch.setattr(trial, "SHORTEST", 0)

    def child(command):
        run_id = client.create_run("0").info.run_id
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        assert automl.main([*command.split(), "--prepared", "prepared"]) == 0
        data = client.get_run(run_id).data
        assert all(len(client.get_metric_history(run_id, name)) == 1 for name in data.metrics)
        return data

    def run(training, trials, /, **settings):
        monkeypatch.setenv("RUNYARD_AUTOML", json.dumps({"target_column_name": "y", **settings}))
        training.to_csv("training.csv", index=False)
        child("prepare --training-data training.csv")
        runs = [
            child(f"trial --number {n} --seconds 600 --earlier summaries --summary summaries/{n} --result results/{n}")
            for n in range(trials)
        ]
        os.mkdir("model")
        return runs, child("finish --trials results --best-model model")

    return run


def customers(rows=240):
    random = np.random.default_rng(0)
    age, plan = random.integers(18, 80, rows), random.choice(["basic", "gold"], rows)
    angry = random.random(rows) < 0.5
    return pd.DataFrame(
        {
            "age": age,
            "spend": np.where(random.random(rows) < 0.1, np.nan, random.random(rows)),
            "plan": plan,
            "joined": pd.date_range("2020-01-01", periods=rows).astype(str),
            "note": [f"call {n} was {'awful' if each else 'fine'} today" for n, each in enumerate(angry)],
            "id": [f"c{n}" for n in range(rows)],
            "y": age / 20 + (plan == "gold") + 2 * angry + random.normal(0, 0.3, rows),
        }
    )


# Stands in for a process with only the model's requirements.
LOAD = """
import json, sys
required = open("model/requirements.txt").read()
for package in ("flaml", "lightgbm", "xgboost", "statsmodels", "holidays", "runyard_tables"):
    if package not in required:
        sys.modules[package] = None
import mlflow, pandas
rows = pandas.read_csv("training.csv").head(20).drop(columns=["y", "id"])
model = mlflow.pyfunc.load_model("model")
odd = rows.iloc[::-1, ::-1].assign(age=rows["age"].astype(float), spend=None, plan="new")
assert len(model.predict(odd)) == 20
assert mlflow.sklearn.load_model("model").predict_proba(rows).shape == (20, 2)
assert "model/code" in sys.modules["runyard_automl"].__file__
print(json.dumps(model.predict(rows).tolist()))
"""


def test_a_classifier_loads_on_its_own_and_gives_the_original_labels(job):
    training = customers()
    training["y"] = np.where(training["y"] > 4, "leaves", "stays")
    trials, last = job(training, 3, task="classification", n_cross_validations=2, test_data_size=0.2)

    assert [run.tags["mlflow.runName"] for run in trials] == ["LightGBM", "LogisticRegression", "ExtremeRandomTrees"]
    assert trials[0].params["algorithm"] == "LightGBM" and "num_leaves" in trials[0].params
    assert last.metrics["auc_weighted"] >= max(run.metrics["auc_weighted"] for run in trials)
    assert last.metrics["test_auc_weighted"] > 0.9
    loaded = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True, check=False)
    assert loaded.returncode == 0, loaded.stderr
    assert (json.loads(loaded.stdout) == training["y"].head(20)).mean() > 0.8


@pytest.mark.parametrize("labels", [(False, True), (3, 10)])
def test_labels_keep_their_type_though_some_are_missing(job, labels):
    training = pd.DataFrame({"x": range(40), "y": [None, *[labels[0]] * 19, *[labels[1]] * 20]})
    job(training, 1, task="classification", training={"allowed_training_algorithms": ["SVM"]})
    predictions = mlflow.pyfunc.load_model("model").predict(pd.DataFrame({"x": [3, 36]}))
    assert json.dumps(predictions.tolist()) == json.dumps(labels)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("title", ["VotingEnsemble", "StackEnsemble"])
def test_an_ensemble_is_scored_and_saved(job, monkeypatch, task, title):
    plans = ensembles.plans
    monkeypatch.setattr(ensembles, "plans", lambda *given: [plan for plan in plans(*given) if plan.title == title])
    training = customers().drop(columns="note")
    training["y"] = training["age"] / 10 + 3 * ((training["age"] > 50) ^ (training["plan"] == "gold"))
    training["y"] += np.random.default_rng(1).normal(0, 0.7, len(training))
    if task == "classification":
        training["y"] = pd.qcut(training["y"], 3, labels=False)
    allowed = ["knn", "decision_tree", "sgd"]
    settings = {"allowed_training_algorithms": allowed, "enable_stack_ensemble": True}
    _, last = job(training, 4, task=task, n_cross_validations=2, training=settings)
    assert last.tags["mlflow.runName"] == title
    assert mlflow.sklearn.load_model("model").score(training, training["y"]) > 0.6


def test_a_forecaster_continues_each_series(job):
    _, last = job(sales(), 3, n_cross_validations=2, test_data_size=0.1, **keys(target_lags="auto"))
    assert last.metrics["test_normalized_root_mean_squared_error"] < 0.1
    model, later = mlflow.pyfunc.load_model("model"), sales(14, "2024-03-04")
    forecasts = model.predict(later.drop(columns="y"))
    assert np.abs(forecasts / later["y"] - 1).max() < 0.1

    first_week = later["date"] < "2024-03-11"
    informed = model.predict(later.assign(y=later["y"].where(first_week) * 2))
    assert (informed[~first_week] > forecasts[~first_week]).all()
    first_day = later["date"] == "2024-03-04"
    assert informed[first_day] == pytest.approx(forecasts[first_day])
    with pytest.raises(ValueError, match="shop=9 was not in the training data"):
        model.predict(later.drop(columns="y").assign(shop=9))


def test_bad_input_ends_with_one_line_and_keeps_the_notices(tmp_path):
    (tmp_path / "training.csv").write_text("a,b\n1,2\n")
    settings = {"task": "regression", "target_column_name": "y", "training": {"enable_dnn_training": True}}
    ended = subprocess.run(
        [sys.executable, automl.__file__, "prepare", "--training-data", "training.csv", "--prepared", "prepared"],
        cwd=tmp_path,
        env={**os.environ, "RUNYARD_AUTOML": json.dumps(settings)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    notice, error = ended.stdout.splitlines()
    assert ended.returncode == 1
    assert error == "`target_column_name` names `y`, which `training_data` lacks. Its columns are `a`, `b`."
    assert notice == "Notice: " + (tmp_path / "prepared" / "notices.txt").read_text().strip()
