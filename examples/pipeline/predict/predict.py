"""A parallel step's entry script: `init` runs once in each process, and `run` once for each mini-batch."""

import argparse
from pathlib import Path

import joblib
import numpy as np
from sklearn.pipeline import Pipeline

model: Pipeline


def init() -> None:
    global model
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, required=True)
    model = joblib.load(parser.parse_known_args()[0].model / "model.joblib")


def run(mini_batch: list[str]) -> list[str]:
    predictions = model.predict([np.loadtxt(path, delimiter=",") for path in mini_batch])
    return [f"{Path(path).stem},{prediction:.1f}" for path, prediction in zip(mini_batch, predictions)]
