"""Prepares a classification or a regression."""

from __future__ import annotations

import numpy as np
import pandas as pd
from runyard_tables.columns import Notation

from . import columns, splits, targets
from .messages import InputError, Notices, counted, listed
from .model.values import Array, as_texts
from .prepared import Prepared
from .rows import joined, require_variation, rows_of
from .settings import Settings

FEWEST_ROWS = 5


def prepare(tables: dict[str, pd.DataFrame], notation: Notation, settings: Settings, notices: Notices) -> Prepared:
    """`tables` are under their keys in the job file."""
    target, classifies = settings.target, settings.task == "classification"
    # For its refusal of an imputer.
    columns.target_filler(tables["training_data"], settings, notices)
    tables = {source: targets.with_targets(table, source, settings, notices) for source, table in tables.items()}
    training = tables["training_data"]
    if len(training) < FEWEST_ROWS:
        raise InputError(f"`training_data` has {counted(len(training), 'usable row')}. It needs {FEWEST_ROWS} or more.")
    labels = _labels(tables, target, notices) if classifies else np.empty(0)
    if not classifies:
        require_variation(training[target], target)

    def strata(table: pd.DataFrame) -> Array:
        return targets.class_numbers(table[target], labels) if classifies else np.zeros(len(table), dtype=int)

    if "test_data" in tables:
        splits.note_overridden(settings, ("test_data_size",), "test_data", notices)
    elif share := settings.share("test_data_size"):
        tested = splits.held_out(strata(training), share, seed=0)
        tables["test_data"], tables["training_data"] = training[tested], training[~tested]
        training = tables["training_data"]

    reserved = {target, *settings.texts("weight_column_name"), *settings.texts("cv_split_column_names")}
    features = columns.decide(training, reserved, notation, settings, notices)
    if not features:
        raise InputError(f"No column is left to predict `{target}` from. Check the table's columns and its delimiter.")
    rows = {source: rows_of(table, source, features, labels, settings) for source, table in tables.items()}

    everything = rows["training_data"]
    if "validation_data" in rows:
        splits.note_overridden(settings, splits.VALIDATION_KEYS, "validation_data", notices)
        everything = joined(everything, rows["validation_data"])
        folds, description = [splits.fold_of(np.arange(len(everything)) >= len(training))], "`validation_data`"
    else:
        if classifies and (np.bincount(everything.target) > 1).sum() < 2:
            raise InputError(
                f"Fewer than two classes of `{target}` have two rows, one to train and one to validate. Add rows."
            )
        if not classifies and len(training) < 2:
            raise InputError("`test_data_size` leaves one row to train on. Lower it.")
        folds, description = splits.folds(training, strata(training), settings, notices)

    prepared = Prepared(settings, features, everything, folds, description, rows.get("test_data"), labels)
    if classifies:
        prepared.positive = targets.positive_class(settings, labels)
        _check_classes(prepared, notices)
    return prepared


def _labels(tables: dict[str, pd.DataFrame], target: str, notices: Notices) -> Array:
    """The saved model's classes, which learns from the validation data too."""
    trained = targets.labels_of(tables["training_data"][target], target)
    for source, table in tables.items():
        unseen = targets.class_numbers(table[target], trained) >= len(trained)
        if unseen.all():
            raise InputError(
                f"`{source}` has no row of the classes in `training_data`, which are {listed(trained)}. "
                "Use the same labels in both."
            )
        if unseen.any():
            names = listed(as_texts(table[target][unseen]).unique())
            notices.add(
                f"`{source}` has {counted(int(unseen.sum()), 'row')} of classes that `training_data` lacks ({names}). "
                "A model that has not seen a class gets its rows wrong, and the scores count that."
            )
    learned = [table[target].astype(object) for source, table in tables.items() if source != "test_data"]
    return targets.labels_of(pd.concat(learned, ignore_index=True), target)


def _check_classes(prepared: Prepared, notices: Notices) -> None:
    labels, target = prepared.labels, prepared.rows.target
    validated = np.bincount(target[prepared.validated], minlength=len(labels))
    if (validated > 0).sum() < 2:
        raise InputError(
            f"The validation rows all have the class `{labels[validated.argmax()]}`, so they cannot tell models "
            "apart. Validate on rows of at least two classes."
        )
    if (validated == 0).any():
        notices.add(f"No row of {listed(labels[validated == 0])} validates, so the scores say nothing of it. Add rows.")
    rare = (validated > 0) & (validated < len(prepared.folds))
    if rare.any():
        notices.add(
            f"There are fewer rows of {listed(labels[rare])} than the {len(prepared.folds)} folds, so their scores are "
            "rough. Add rows, or merge rare classes."
        )
