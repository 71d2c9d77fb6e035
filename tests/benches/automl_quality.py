"""Compares held-out scores of Runyard's AutoML and of FLAML alone, given the same CPU time on one core.

Run it with a Python that has python/tests/requirements.txt installed, and its bytecode compiled.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Before the libraries that read them are imported.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import mlflow
import pandas as pd
from sklearn import datasets, metrics
from sklearn.model_selection import train_test_split

PROGRAMS = Path(__file__).resolve().parents[2] / "python" / "programs"
TARGET = "target"
# The task, Runyard's name for the metric, and FLAML's.
TABLES = {
    "breast_cancer": ("classification", "auc_weighted", "roc_auc"),
    "digits": ("classification", "accuracy", "accuracy"),
    "diabetes": ("regression", "r2_score", "r2"),
    "randhie": ("regression", "r2_score", "r2"),
}


def load(name: str) -> pd.DataFrame:
    if name == "randhie":
        from statsmodels.datasets import randhie

        return randhie.load_pandas().data.rename(columns={"mdvis": TARGET})
    return getattr(datasets, f"load_{name}")(as_frame=True).frame


def score(name: str, model: object, test: pd.DataFrame) -> float:
    features, metric = test.drop(columns=TARGET), TABLES[name][1]
    if metric == "auc_weighted":
        return metrics.roc_auc_score(test[TARGET], model.predict_proba(features)[:, 1])
    return (metrics.accuracy_score if metric == "accuracy" else metrics.r2_score)(test[TARGET], model.predict(features))


def timed(arguments: list[object], folder: Path, **variables: str) -> float:
    """The CPU time of a Python process, from its start."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=folder, env={**os.environ, **variables}, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def runyard(name: str, folder: Path, trials: int) -> tuple[float, float]:
    task, metric, _ = TABLES[name]
    job = {"task": task, "primary_metric": metric, "target_column_name": TARGET, "limits": {"max_cores_per_trial": 1}}
    store = (folder / "mlruns").as_uri()
    client = mlflow.MlflowClient(store)
    commands = ["prepare --training-data training.csv"]
    for number in range(trials):
        folders = f"--earlier summaries --summary summaries/{number} --result results/{number}"
        commands.append(f"trial --number {number} --seconds 1200 {folders}")
    commands.append("finish --trials results --best-model model")
    seconds = 0.0
    for command in commands:
        seconds += timed(
            [PROGRAMS / "automl.py", *command.split(), "--prepared", "prepared"],
            folder,
            RUNYARD_AUTOML=json.dumps(job),
            MLFLOW_TRACKING_URI=store,
            MLFLOW_RUN_ID=client.create_run("0").info.run_id,
        )
    return score(name, mlflow.sklearn.load_model(str(folder / "model")), pd.read_csv(folder / "test.csv")), seconds


def flaml_alone(name: str, seconds: float, seed: int) -> None:
    """In a process of its own, whose start counts against its time as Runyard's do."""
    from flaml import AutoML

    # FLAML budgets by the wall clock, on which a busy machine would short it.
    epoch = time.time()
    time.time = lambda: epoch + time.process_time()
    task, _, metric = TABLES[name]
    model = AutoML(task=task, metric=metric, n_jobs=1, seed=seed, verbose=0, mlflow_logging=False)
    model.fit(dataframe=pd.read_csv("training.csv"), label=TARGET, time_budget=seconds - time.process_time())
    Path("score").write_text(str(score(name, model, pd.read_csv("test.csv"))))


def compare(name: str, seed: int, trials: int) -> tuple[float, float, float, float]:
    table = load(name)
    strata = table[TARGET] if TABLES[name][0] == "classification" else None
    training, test = train_test_split(table, test_size=0.25, random_state=seed, stratify=strata)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        training.to_csv(folder / "training.csv", index=False)
        test.to_csv(folder / "test.csv", index=False)
        ours, our_seconds = runyard(name, folder, trials)
        their_seconds = timed([Path(__file__).resolve(), "--flaml-alone", name, our_seconds, seed], folder)
        return ours, our_seconds, float((folder / "score").read_text()), their_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=3, help="how many random splits of each table")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--flaml-alone", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.flaml_alone:
        name, seconds, seed = arguments.flaml_alone
        flaml_alone(name, float(seconds), int(seed))
        return

    line = "{:<14} {:<13} {:>4} {:>8.4f} {:>6.1f} {:>8.4f} {:>6.1f}"
    print(f"{'table':<14} {'metric':<13} seed  Runyard  CPU s    FLAML  CPU s")
    for name in arguments.tables:
        results = []
        for seed in range(arguments.seeds):
            results.append(compare(name, seed, arguments.trials))
            print(line.format(name, TABLES[name][1], seed, *results[-1]), flush=True)
        print(line.format(name, TABLES[name][1], "mean", *map(statistics.mean, zip(*results))), flush=True)


if __name__ == "__main__":
    main()
