"""An MLflow model that takes what JSON and text files hold."""

from __future__ import annotations

import datetime
import glob
import math
import os
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.types import DataType
from runyard_tables.columns import Notation, whole_numbers

# An MLTable's names for the types of a signature.
_COLUMN_TYPES = {
    "string": "string",
    "boolean": "boolean",
    "integer": "int",
    "long": "int",
    "float": "float",
    "double": "float",
    "datetime": "datetime",
}


class Model:
    def __init__(self) -> None:
        around = glob.escape(os.environ["AZUREML_MODEL_DIR"])
        found = glob.glob(os.path.join(around, "MLmodel")) + glob.glob(os.path.join(around, "*", "MLmodel"))
        self._model = mlflow.pyfunc.load_model(os.path.dirname(found[0]))
        metadata = self._model.metadata
        schema = metadata.get_input_schema()
        self._takes_tensors = bool(schema and schema.is_tensor_spec())
        self._inputs = list(schema.inputs) if schema else []
        self._has_names = bool(self._inputs) and all(isinstance(each.name, str) for each in self._inputs)
        outputs = metadata.get_output_schema()
        self._output_names = [each.name for each in outputs.inputs] if outputs else []
        # How to read a text file's columns, so that a string such as 007 reaches the model as it is written.
        self.column_types = {each.name: _column_type(each) for each in self._inputs if _column_type(each)}
        # An AutoML model's signature has no types.
        text_columns = (getattr(metadata, "metadata", None) or {}).get("runyard_text_columns", [])
        self.column_types.update(dict.fromkeys(text_columns, "string"))

    def input_from(self, data: Any) -> Any:
        """A split table, a list of rows, or named tensors or columns."""
        if isinstance(data, dict) and "data" in data and set(data) <= {"columns", "index", "data"}:
            return self.typed(self._table(data["data"], data.get("columns"), data.get("index")))
        if isinstance(data, dict) and (self._takes_tensors or not self._inputs):
            types = {each.name: each.type for each in self._inputs}
            return {name: _tensor(values, types.get(name)) for name, values in data.items()}
        if isinstance(data, dict):
            is_one_row = not any(isinstance(values, list) for values in data.values())
            return self.typed(pd.DataFrame([data] if is_one_row else data, dtype=object))
        if not isinstance(data, list):
            raise ValueError("it is neither a list nor an object")
        if data and isinstance(data[0], dict):
            return self.typed(pd.DataFrame(data, dtype=object))
        if self._takes_tensors or not self._inputs:
            return _tensor(data, self._inputs[0].type if self._inputs else None)
        return self.typed(self._table(data))

    def _table(self, rows: Any, names: Any = None, index: Any = None) -> pd.DataFrame:
        # pandas would pad the short ones.
        if len({len(row) for row in rows if isinstance(row, list)}) > 1:
            raise ValueError("its rows differ in length")
        table = pd.DataFrame(rows, index, names or None, dtype=object)
        if table.columns.has_duplicates:
            raise ValueError("two of its columns have the same name")
        if self._has_names and not names and len(table):
            table.columns = self._names_for(len(table.columns))
        return table

    def _names_for(self, width: int) -> list[str]:
        """Rows without names have all inputs, all but a target among them, or only the required ones."""
        every = [each.name for each in self._inputs]
        required = [each.name for each in self._inputs if getattr(each, "required", True)]
        without_target = [name for name in every if name in required or name not in self._output_names]
        for names in (every, without_target, required):
            if len(names) == width:
                return names
        raise ValueError(f"its rows have {width} values, but the model takes {', '.join(without_target)}")

    def typed(self, table: pd.DataFrame) -> Any:
        """With the signature's types. JSON and CSV write 1.0 as 1, which MLflow refuses for a double."""
        if self._takes_tensors and not self._has_names:
            return _tensor(table.to_numpy(object).tolist(), self._inputs[0].type)
        names = [each.name for each in self._inputs] if self._has_names else table.columns
        specs = dict(zip(names, self._inputs))
        for name in table.columns:
            if name in specs and _column_type(specs[name]):
                table[name] = _converted(table[name], specs[name])
            elif table[name].dtype == object:
                table[name] = _inferred(table[name])
        return table

    def predict(self, data: Any, parameters: Any = None) -> Any:
        """As lists and dictionaries."""
        return _plain(self._model.predict(data, params=parameters) if parameters else self._model.predict(data))


def _column_type(spec: Any) -> str:
    """Empty for tensors, arrays and the like."""
    return _COLUMN_TYPES.get(spec.type.name, "") if isinstance(spec.type, DataType) else ""


def _inferred(column: pd.Series) -> pd.Series:
    is_whole = pd.api.types.infer_dtype(column, skipna=True) == "integer"
    return whole_numbers(column) if is_whole else pd.Series(column.tolist(), column.index)


def _converted(column: pd.Series, spec: Any) -> pd.Series:
    kind = _column_type(spec)
    converted = Notation().convert(column if kind == "string" else column.infer_objects(), kind)
    if kind == "datetime":
        # pandas 1 and older MLflow know no other unit.
        return pd.to_datetime(converted, utc=True).dt.tz_localize(None).astype("datetime64[ns]")
    if kind == "float":
        return converted.astype(spec.type.to_numpy())
    # MLflow says what is wrong with whole numbers that have gaps or are too large.
    if kind == "int" and converted.notna().all() and (converted.astype(spec.type.to_numpy()) == converted).all():
        return converted.astype(spec.type.to_numpy())
    return converted


def _tensor(values: Any, dtype: Any) -> Any:
    """numpy would cut 1.5 to 1, wrap 256 around to 0, and make text of the numbers in a row that has a word."""
    given = np.array(values)
    if given.dtype.kind == "U" and not all(isinstance(value, str) for value in np.array(values, object).flat):
        given = np.array(values, object)
    if dtype is None:
        return given
    tensor = given.astype(dtype)
    if tensor.dtype.kind in "biu" and not np.array_equal(tensor, given.astype(float)):
        raise ValueError(f"some of its values do not fit the model's type {dtype}")
    return tensor


def _plain(value: Any) -> Any:
    """Not by `to_json`, which rounds small numbers."""
    if isinstance(value, pd.DataFrame):
        if value.columns.has_duplicates:
            raise ValueError("The model's predictions have two columns of one name. Rename them in the model.")
        return _plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, (np.ndarray, np.datetime64)) and value.dtype.kind == "M":
        value = value.astype("datetime64[us]")
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if value is pd.NaT or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
