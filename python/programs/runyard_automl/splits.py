"""Chooses the rows that validate and test a classification or a regression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .messages import InputError, Notices, listed, require_column
from .model.values import Array, as_texts
from .settings import Settings

VALIDATION_KEYS = ("cv_split_column_names", "n_cross_validations", "validation_data_size")


@dataclass
class Fold:
    training: Array
    validation: Array


def fold_of(validates: Array) -> Fold:
    return Fold(np.flatnonzero(~validates), np.flatnonzero(validates))


def note_overridden(settings: Settings, keys: tuple[str, ...], winner: str, notices: Notices) -> None:
    for key in keys:
        if settings.get(key) and settings.choice(key) != "auto":
            notices.add(f"`{key}` has no effect, because `{winner}` is given.")


def held_out(strata: Array, share: float, seed: int) -> Array:
    """Marks a share of each stratum: at least one of its rows, and never all."""
    random = np.random.default_rng(seed)
    marked = np.zeros(len(strata), dtype=bool)
    for stratum in np.unique(strata):
        rows = random.permutation(np.flatnonzero(strata == stratum))
        marked[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
    return marked


def folds(table: pd.DataFrame, strata: Array, settings: Settings, notices: Notices) -> tuple[list[Fold], str]:
    """With a description. A stratum is a class, and a regression has only one."""
    names = settings.texts("cv_split_column_names")
    if names:
        note_overridden(settings, VALIDATION_KEYS[1:], "cv_split_column_names", notices)
        return [_from_column(table, name) for name in names], f"the splits in {listed(names)}"

    count, share = settings.count("n_cross_validations"), settings.share("validation_data_size")
    if share is None and count is None and len(strata) > 20_000:
        share = 0.1
    if share is not None:
        chosen = [fold_of(held_out(strata, share, seed)) for seed in range(1, (count or 1) + 1)]
        return chosen, f"a random {share:.0%} of the rows" + (f", {count} times" if len(chosen) > 1 else "")
    if count == 1:
        raise InputError("`n_cross_validations` must be at least 2. For one split, use `validation_data_size`.")

    # The only row of a class is always trained on.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.bincount(strata)[strata] > 1))
    if count and count > len(rows):
        notices.add(f"`n_cross_validations` is lowered to {len(rows)}, the number of rows that can validate.")
    count = min(count or (10 if len(strata) < 1000 else 3), len(rows))
    dealt = np.full(len(strata), -1)
    dealt[rows[np.argsort(strata[rows], kind="stable")]] = np.arange(len(rows)) % count
    return [fold_of(dealt == number) for number in range(count)], f"{count} folds"


def _from_column(table: pd.DataFrame, name: str) -> Fold:
    require_column(table, name, "cv_split_column_names", "training_data")
    marks = as_texts(table[name]).replace({"true": "1", "false": "0"})
    if set(marks) != {"0", "1"}:
        raise InputError(
            f"The split column `{name}` must hold 1 for rows that train and 0 for rows that validate, with some of "
            f"each. It holds {listed(marks.fillna('').unique(), 5)}."
        )
    return fold_of((marks == "0").to_numpy())
