"""What a trial leaves for later trials and for the last run."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .model.values import Array

SUMMARY, PREDICTIONS = "trial.json", "predictions.npy"


@dataclass
class Summary:
    number: int
    algorithm: str
    config: dict[str, Any]
    # What the search minimises, and the primary metric signed so that less is better.
    loss: float
    shortfall: float

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SUMMARY).write_text(json.dumps(asdict(self)))


def summaries_in(folder: Path) -> dict[Path, Summary]:
    """By the folder of each, in the order of their numbers."""
    found = {path.parent: Summary(**json.loads(path.read_text())) for path in folder.glob(f"*/{SUMMARY}")}
    return dict(sorted(found.items(), key=lambda item: item[1].number))


def compact(predictions: Array) -> Array:
    """As they are stored. A target's values keep their precision, since they can be large and close together."""
    return predictions.astype(np.float32).astype(float) if predictions.ndim == 2 else predictions


def save_predictions(folder: Path, predictions: Array) -> None:
    np.save(folder / PREDICTIONS, predictions.astype(np.float32) if predictions.ndim == 2 else predictions)


def load_predictions(folder: Path) -> Array:
    return np.asarray(np.load(folder / PREDICTIONS), dtype=float)
