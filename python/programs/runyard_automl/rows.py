"""A table's rows as models take them, for every task."""

from __future__ import annotations

import numpy as np
import pandas as pd
from runyard_tables.parsing import ParseError

from . import targets
from .messages import InputError, listed
from .model.members import Rows
from .model.values import Array, Column, read_columns
from .settings import Settings


def require_variation(values: pd.Series, name: str) -> None:
    if values.nunique() < 2:
        raise InputError(f"The target `{name}` is {values.iloc[0]:g} in every row, so there is nothing to learn.")


def require_features(table: pd.DataFrame, source: str, names: list[str]) -> None:
    missing = [name for name in names if name not in table]
    if missing:
        raise InputError(f"`{source}` lacks {listed(missing)}. It needs the columns of `training_data`.")


def rows_of(table: pd.DataFrame, source: str, features: list[Column], labels: Array, settings: Settings) -> Rows:
    require_features(table, source, [column.name for column in features])
    values = table[settings.target]
    target = targets.class_numbers(values, labels) if len(labels) else values.to_numpy(float)
    try:
        return Rows(read_columns(table, features), target, targets.weights_of(table, source, settings))
    except ParseError as error:
        raise InputError(f"`{source}` cannot be read: {error}") from error


def joined(first: Rows, second: Rows) -> Rows:
    return Rows(
        pd.concat([first.table, second.table], ignore_index=True),
        np.concatenate([first.target, second.target]),
        np.concatenate([first.weights, second.weights]),
    )
