"""The scoring script of a batch deployment that has only an MLflow model."""

from __future__ import annotations

import csv
import io
import json
import os
from typing import Any

from runyard_serving.model import Model
from runyard_tables.definition import Definition, is_hidden
from runyard_tables.table import load, load_part

model: Model
root: str
# The input folder's MLTable, if it has one, and the files that it names.
definition: Definition | None
defined_files: set[str]


def init() -> None:
    global model, root, definition, defined_files
    model = Model()
    root = os.path.abspath(os.environ["AZURE_ML_INPUT_JOB_DATA_PATH"])
    definition = Definition.find(root) if os.path.isdir(root) else None
    defined_files = set(definition.files()) if definition else set()
    if not os.path.isdir(root):
        root = os.path.dirname(root)


def run(paths: list[str]) -> list[str]:
    """A line for each row: its number within its file, the prediction's values, and the file."""
    lines = []
    for path in filter(_is_data, paths):
        name = os.path.relpath(path, root)
        table = load_part(definition, path) if definition else load(path)
        rows = table.typed(model.column_types, strict=True)
        if len(rows):
            predictions = _by_row(model.predict(model.typed(rows)), len(rows), name)
            lines += [_line([number, *values, name]) for number, values in enumerate(predictions)]
    return lines


def _is_data(path: str) -> bool:
    return path in defined_files if definition else not is_hidden(path, root)


def _by_row(predictions: Any, count: int, name: str) -> list[list[Any]]:
    """The values that the model gave for each of `count` rows."""
    is_named = isinstance(predictions, dict)
    for output in predictions.values() if is_named else [predictions]:
        given = len(output) if isinstance(output, list) else 1
        if given != count or not isinstance(output, list):
            raise ValueError(
                f"The model gave {given} predictions for the {count} rows of {name}, so they cannot be matched. Make"
                " it return a list with one for each row, or give the deployment a scoring script."
            )
    if is_named:
        return [list(row) for row in zip(*predictions.values())]
    if all(isinstance(row, dict) for row in predictions):
        keys = list(dict.fromkeys(key for row in predictions for key in row))
        return [[row.get(key) for key in keys] for row in predictions]
    return [[row] for row in predictions]


def _line(cells: list[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(json.dumps(cell) if isinstance(cell, (list, dict)) else cell for cell in cells)
    return text.getvalue()[: -len("\r\n")]
