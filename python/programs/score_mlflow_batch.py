"""The scoring script of a batch deployment that has only an MLflow model."""

from __future__ import annotations

import csv
import io
import json
import os

from runyard_serving.model import Model
from runyard_tables import read_table

model: Model


def init() -> None:
    global model
    model = Model()


def run(paths: list[str]) -> list[str]:
    """A line for each row: its number within its file, the prediction's values, and the file."""
    root, lines = os.environ["AZURE_ML_INPUT_JOB_DATA_PATH"], []
    for path in paths:
        name = os.path.relpath(path, root) if os.path.isdir(root) else os.path.basename(path)
        if name == "MLTable":
            continue
        predictions = model.predict(model.typed(read_table(path)))
        rows = zip(*predictions.values()) if isinstance(predictions, dict) else predictions
        for number, row in enumerate(rows):
            values = list(row.values()) if isinstance(row, dict) else list(row) if isinstance(row, tuple) else [row]
            lines.append(_line([number, *values, name]))
    return lines


def _line(cells: list[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(json.dumps(cell) if isinstance(cell, (list, dict)) else cell for cell in cells)
    return text.getvalue()[: -len("\r\n")]
