"""The three runs of a job in turn, and the model that they leave."""

import json
import os
import subprocess
import sys
from pathlib import Path

import automl
import mlflow
import numpy as np
import pandas as pd
import pytest
import score_mlflow_batch
from runyard_automl import ensembles, trial
from runyard_serving.model import Model
from test_automl_forecasting import keys, sales


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a job in this process, and gives the MLflow data of its trials and of its last run."""
    store = (tmp_path / "mlruns").as_uri()
    client = mlflow.MlflowClient(store)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    # Each trial then ends after its first configuration.
    monkeypatch.setattr(trial, "MIN_SECONDS", 0)

    def child(command):
        run_id = client.create_run("0").info.run_id
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        assert automl.main([*command.split(), "--prepared", "prepared"]) == 0
        data = client.get_run(run_id).data
        assert all(len(client.get_metric_history(run_id, name)) == 1 for name in data.metrics)
        return data

    def run(training, trials, /, *, tables=None, **settings):
        """`training` is a frame or a path, and `tables` has more frames by the name of their option."""
        monkeypatch.setenv("RUNYARD_AUTOML", json.dumps({"target_column_name": "y", **settings}))
        options = ""
        for name, table in {"training": training, **(tables or {})}.items():
            if not isinstance(table, str):
                table.to_csv(f"{name}.csv", index=False)
            options += f" --{name}-data {table if isinstance(table, str) else name + '.csv'}"
        child("prepare" + options)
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


TREE = {"n_cross_validations": 2, "training": {"allowed_training_algorithms": ["extreme_random_trees"]}}


@pytest.mark.parametrize(("source", "prefix"), [("validation", ""), ("test", "test_")])
def test_rows_of_an_unseen_class_count_as_errors(job, source, prefix):
    training = pd.DataFrame({"x": [0, 10] * 20, "y": ["a", "b"] * 20})
    held_out = pd.DataFrame({"x": [0, 10, 0, 10], "y": ["a", "b", "c", "d"]})
    _, last = job(training, 1, tables={source: held_out}, task="classification", **TREE)
    assert last.metrics[f"{prefix}accuracy"] == 0.5
    assert last.metrics[f"{prefix}balanced_accuracy"] == 0.5
    assert last.metrics[f"{prefix}auc_weighted"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("labels", [["3,10", "3,1"], ["3.10", "3.1"], ["007", "7"], ["None", "NA"]])
def test_labels_that_look_alike_stay_apart(job, labels):
    job(pd.DataFrame({"x": [0, 10] * 20, "y": labels * 20}), 1, task="classification", **TREE)
    assert list(mlflow.pyfunc.load_model("model").predict(pd.DataFrame({"x": [0, 10]}))) == labels


@pytest.mark.parametrize(
    "written",
    [
        ["1,234.50", "9,000.25", "12,000"],
        ["25/01/2024", "01/02/2024", "02/01/2024"],
        ["007", "010", "011"],
        ["NA", "EU", "AS"],
    ],
)
def test_a_model_reads_values_as_its_training_did(job, monkeypatch, written):
    job(pd.DataFrame({"x": written * 20, "y": ["a", "b", "c"] * 20}), 1, task="classification", **TREE)
    model = mlflow.pyfunc.load_model("model")
    for value, label in zip(written, "abc", strict=True):
        pd.DataFrame({"x": [value]}).to_csv("new.csv", index=False)
        assert list(model.predict(pd.read_csv("new.csv"))) == [label]

    monkeypatch.setenv("AZUREML_MODEL_DIR", "model")
    monkeypatch.setenv("AZURE_ML_INPUT_JOB_DATA_PATH", "training.csv")
    score_mlflow_batch.init()
    lines = score_mlflow_batch.run([os.path.abspath("training.csv")])
    assert lines[:3] == ["0,a,training.csv", "1,b,training.csv", "2,c,training.csv"]


def test_a_model_refuses_what_it_cannot_read(job):
    training = pd.DataFrame({"code": ["007", "7"] * 20, "n": np.arange(40) % 3, "y": ["a", "b"] * 20})
    job(training, 1, task="classification", **TREE)
    model = mlflow.pyfunc.load_model("model")
    assert list(model.predict(training.head(2))) == ["a", "b"]
    with pytest.raises(ValueError, match="may be the category `007` or `7`"):
        model.predict(pd.read_csv("training.csv"))
    with pytest.raises(ValueError, match="`n` holds `two`"):
        model.predict(training.assign(n="two"))


def test_a_model_knows_the_types_that_its_mltable_declared(job):
    os.mkdir("data")
    rows = pd.DataFrame({"ok": ["ja", "nein"] * 20, "version": ["3.1"] * 20 + ["3.10"] * 20})
    rows.assign(y=rows["ok"] + rows["version"]).to_csv("data/rows.csv", index=False)
    Path("data/MLTable").write_text("""
        paths: [file: rows.csv]
        transformations:
        - read_delimited
        - convert_column_types:
          - {columns: ok, column_type: {boolean: {true_values: [ja], false_values: [nein]}}}
          - {columns: version, column_type: string}
    """)
    job("data", 1, task="classification", **TREE)
    assert list(mlflow.pyfunc.load_model("model").predict(rows)) == list(rows["ok"] + rows["version"])


def test_unnamed_rows_are_in_the_order_of_the_training_data(job, monkeypatch):
    training = pd.DataFrame({"same": 1, "y": ["a", "b"] * 20, "x": [0, 10] * 20})
    job(training, 1, task="classification", **TREE)
    monkeypatch.setenv("AZUREML_MODEL_DIR", "model")
    model = Model()
    for rows in ([[1, None, 0], [1, None, 10]], [[1, 0], [1, 10]], [[0], [10]]):
        assert model.predict(model.input_from(rows)) == ["a", "b"]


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
