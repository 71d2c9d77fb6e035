"""Answers {"data": [[age, sex, bmi, bp, s1, ..., s6], ...]} with a prediction for each row."""

import json
import os
from pathlib import Path

import joblib
from sklearn.pipeline import Pipeline

model: Pipeline


def init() -> None:
    global model
    model = joblib.load(next(Path(os.environ["AZUREML_MODEL_DIR"]).rglob("model.joblib")))


def run(body: str) -> list[float]:
    return [round(float(value), 1) for value in model.predict(json.loads(body)["data"])]
