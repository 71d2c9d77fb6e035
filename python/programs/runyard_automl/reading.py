"""Reads a job's tables, each with the types that the job's settings and its training data call for."""

from __future__ import annotations

import pandas as pd
from runyard_tables import TableError
from runyard_tables.columns import Notation
from runyard_tables.parsing import Ambiguous
from runyard_tables.table import load

from .columns import KIND_REMEDY, KINDS
from .messages import InputError, listed
from .settings import Settings, fold


def read_tables(paths: dict[str, str], settings: Settings) -> tuple[dict[str, pd.DataFrame], Notation]:
    """Under their keys in the job file, with the notation of the training data."""
    types = _types_of(settings)
    training, notation = _read("training_data", paths["training_data"], types)
    # A smaller table may lack the value that makes a column text, or that tells days from months.
    types |= dict.fromkeys(training.select_dtypes([object, "datetime"]), "string")
    tables = {source: _read(source, path, types)[0] for source, path in paths.items() if source != "training_data"}
    return {"training_data": training, **tables}, notation


def _types_of(settings: Settings) -> dict[str, str]:
    types = dict.fromkeys(settings.texts("forecasting.time_series_id_column_names"), "string")
    for name, kind in (settings.get("featurization.column_name_and_types") or {}).items():
        if KINDS.get(fold(kind)) != "date":
            types[name] = "float" if KINDS.get(fold(kind)) == "number" else "string"
    if settings.task == "classification":
        types[settings.target] = "string"
    return types


def _read(source: str, path: str, types: dict[str, str]) -> tuple[pd.DataFrame, Notation]:
    try:
        loaded = load(path)
        table = loaded.typed(types, strict=True)
    except TableError as error:
        remedy = f" {KIND_REMEDY}" if isinstance(error.__cause__, Ambiguous) else ""
        raise InputError(f"`{source}` cannot be read: {error}{remedy}") from error
    table = table.rename(columns=str)
    if table.columns.has_duplicates:
        repeated = listed(table.columns[table.columns.duplicated()])
        raise InputError(f"`{source}` has more than one column named {repeated}. Rename them.")
    # Lists and maps, from JSON or Parquet, can be neither compared nor counted.
    for name in table.select_dtypes(object):
        if pd.api.types.infer_dtype(table[name]).startswith("mixed"):
            table[name] = table[name].map(lambda value: value if pd.api.types.is_scalar(value) else str(value))
    return table, loaded.notation
