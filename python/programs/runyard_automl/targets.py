"""Checks the target and the weights."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
from runyard_tables.parsing import ParseError, Values

from .messages import InputError, Notices, counted, listed, require_column
from .model.values import Array, as_numbers, as_text, as_texts
from .settings import Settings


def with_targets(table: pd.DataFrame, source: str, settings: Settings, notices: Notices) -> pd.DataFrame:
    """The rows that have a target, and a weight above zero."""
    name = settings.target
    if settings.task == "classification":
        values = _as_labels(table[name])
    else:
        try:
            values = as_numbers(table[name])
        except ParseError as error:
            raise InputError(
                f"The target of `{source}` must be numeric for {settings.task}. {error} If it holds classes, use"
                " `task: classification`."
            ) from error
    table = table.assign(**{name: values})
    known = values.notna()
    if not known.any():
        raise InputError(f"No row of `{source}` has a value in the target `{name}`. Check `target_column_name`.")
    if not known.all():
        notices.add(f"Left out of `{source}`: {counted(int((~known).sum()), 'row')} with no `{name}`.")
    table = table[known]
    return table[weights_of(table, source, settings) > 0].reset_index(drop=True)


def _as_labels(values: pd.Series) -> pd.Series:
    """Text, unless all are booleans or numbers that are written back the same, as 007 and 3.10 are not."""
    texts = as_texts(values)
    distinct = Values(texts)
    if not distinct.texts:
        return texts
    if set(distinct.texts) <= {"true", "false"}:
        return distinct.column([text == "true" for text in distinct.texts], object)
    if all(re.fullmatch(r"-?\d+(\.\d+)?", text) and as_text(float(text)) == text for text in distinct.texts):
        return distinct.column(list(map(float, distinct.texts)), "float64")
    return texts


def weights_of(table: pd.DataFrame, source: str, settings: Settings) -> Array:
    name = settings.text("weight_column_name")
    if name and source == "training_data":
        require_column(table, name, "weight_column_name", source)
    if not name or name not in table:
        return np.ones(len(table))
    weights = np.asarray(as_numbers(table[name]))
    if not (weights >= 0).all() or not weights.any():
        raise InputError(
            f"The weights in `{name}` of `{source}` must be numbers, none of them missing or negative and not all "
            "zero. Correct them, or remove `weight_column_name`."
        )
    # A learner's penalties are relative to the sum of the weights.
    return np.asarray(weights / weights[weights > 0].mean())


def labels_of(values: pd.Series, name: str) -> Array:
    """The classes in order, each as the table has it."""
    distinct = values[~as_texts(values).duplicated()].astype(object).infer_objects()
    if len(distinct) < 2:
        raise InputError(
            f"The target `{name}` has only the class `{as_text(distinct.iloc[0])}`. "
            "Classification needs rows of at least two classes."
        )
    if len(distinct) > max(20, len(values) / 2):
        raise InputError(
            f"The target `{name}` has {len(distinct):,} classes in {len(values):,} rows, too few of each to learn "
            "from. If it is a quantity, use `task: regression`."
        )
    if pd.api.types.is_float_dtype(distinct) and (distinct % 1 == 0).all():
        distinct = distinct.astype(np.int64)
    if not pd.api.types.is_numeric_dtype(distinct):
        distinct = as_texts(distinct)
    return np.sort(distinct.to_numpy())


def class_numbers(values: pd.Series, labels: Array) -> Array:
    """Values that are none of the labels get the numbers after theirs."""
    classes = pd.concat([as_texts(pd.Series(labels)), as_texts(values)], ignore_index=True)
    return np.asarray(pd.factorize(classes)[0][len(labels) :])


def positive_class(settings: Settings, labels: Array) -> int | None:
    label = settings.text("positive_label")
    if label is None:
        return 1 if len(labels) == 2 else None
    number = int(class_numbers(pd.Series([label]), labels)[0])
    if not 0 <= number < len(labels):
        raise InputError(f"`positive_label` is `{label}`, but the classes are {listed(labels, 50)}.")
    return number
