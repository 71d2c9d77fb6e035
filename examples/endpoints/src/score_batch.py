"""Predicts for each row of CSV files whose first ten columns are the measurements."""

import os
from pathlib import Path

import joblib
import numpy as np
from sklearn.pipeline import Pipeline

model: Pipeline


def init() -> None:
    global model
    model = joblib.load(next(Path(os.environ["AZUREML_MODEL_DIR"]).rglob("model.joblib")))


def run(paths: list[str]) -> list[str]:
    lines = []
    for path in map(Path, paths):
        table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(10), ndmin=2)
        lines += [f"{path.name},{row},{value:.1f}" for row, value in enumerate(model.predict(table))]
    return lines
