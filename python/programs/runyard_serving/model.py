"""An MLflow model that takes what JSON and text files hold."""

from __future__ import annotations

import glob
import json
import os
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd


class Model:
    def __init__(self) -> None:
        around = glob.escape(os.environ["AZUREML_MODEL_DIR"])
        found = glob.glob(os.path.join(around, "MLmodel")) + glob.glob(os.path.join(around, "*", "MLmodel"))
        self._model = mlflow.pyfunc.load_model(os.path.dirname(found[0]))
        schema = self._model.metadata.get_input_schema()
        self._takes_tensors = bool(schema and schema.is_tensor_spec())
        self._inputs = list(schema.inputs) if schema else []
        self._has_names = bool(self._inputs) and all(isinstance(each.name, str) for each in self._inputs)

    def input_from(self, data: Any) -> Any:
        """A split table, a list of rows, or named tensors or columns."""
        if isinstance(data, dict) and "data" in data and set(data) <= {"columns", "index", "data"}:
            names = data.get("columns") or ([each.name for each in self._inputs] if self._has_names else None)
            return self.typed(pd.DataFrame(data["data"], data.get("index"), names))
        if isinstance(data, dict) and (self._takes_tensors or not self._inputs):
            types = {each.name: each.type for each in self._inputs}
            return {name: np.array(values, types.get(name)) for name, values in data.items()}
        if isinstance(data, dict):
            is_one_row = not any(isinstance(values, list) for values in data.values())
            return self.typed(pd.DataFrame([data] if is_one_row else data))
        if not isinstance(data, list):
            raise ValueError("it is neither a list nor an object")
        if data and isinstance(data[0], dict):
            return self.typed(pd.DataFrame(data))
        if self._takes_tensors or not self._inputs:
            return np.array(data, self._inputs[0].type if self._inputs else None)
        return self.typed(pd.DataFrame(data, columns=[each.name for each in self._inputs] if self._has_names else None))

    def typed(self, table: pd.DataFrame) -> Any:
        """JSON and CSV write 1.0 as 1, which MLflow refuses for a double."""
        if self._takes_tensors and not self._has_names:
            return table.to_numpy(self._inputs[0].type)
        for place, spec in enumerate(self._inputs):
            name = spec.name if self._has_names else table.columns[place]
            kind = getattr(spec.type, "name", "")
            if name not in table or self._takes_tensors:
                continue
            if kind in ("double", "float") or (
                kind in ("integer", "long") and _fits(table[name], spec.type.to_pandas())
            ):
                table[name] = table[name].astype(spec.type.to_pandas())
            elif kind == "datetime":
                table[name] = pd.to_datetime(table[name])
            elif kind == "string":
                table[name] = table[name].map(lambda value: value if pd.isna(value) else str(value)).astype(object)
        return table

    def predict(self, data: Any, parameters: Any = None) -> Any:
        """As lists and dictionaries, with a row for each of the input's."""
        return _plain(self._model.predict(data, params=parameters) if parameters else self._model.predict(data))


def _fits(column: pd.Series, whole_type: Any) -> bool:
    return column.dtype.kind in "iuf" and bool(column.notna().all() and (column.astype(whole_type) == column).all())


def _plain(value: Any) -> Any:
    if isinstance(value, (pd.DataFrame, pd.Series)):
        return json.loads(value.to_json(orient="records", date_format="iso", double_precision=15))
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
