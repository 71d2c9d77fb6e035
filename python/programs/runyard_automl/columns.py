"""Decides what kind each column is, and which are of no use."""

from __future__ import annotations

import warnings
from dataclasses import replace

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from .messages import InputError, Notices, listed, require_column
from .model.values import Column, Kind, as_dates, as_numbers, as_texts
from .settings import Settings, fold, name_of

KINDS: dict[str, Kind | None] = {
    "numeric": "number",
    "categorical": "category",
    "categoricalhash": "category",
    "datetime": "date",
    "text": "text",
    "ignore": None,
}
BLOCKABLE = ("one_hot_encoder", "cat_target_encoder", "label_encoder", "tf_idf", "count_vectorizer")
IMPUTERS = ("mean", "median", "most_frequent", "constant", "ffill")
# The share of a column's values that must read as numbers, or as dates, for the rest to count as missing.
MOSTLY = 0.9


def blocked_transformers(settings: Settings) -> frozenset[str]:
    """The others that a job can block are never used."""
    names = {fold(name) for name in settings.texts("featurization.blocked_transformers")}
    return frozenset(name for name in BLOCKABLE if fold(name) in names)


def decide(table: pd.DataFrame, reserved: set[str], settings: Settings, notices: Notices) -> list[Column]:
    names = [name for name in table if name not in reserved]
    if not settings.featurises:
        for key in ("column_name_and_types", "transformer_params", "blocked_transformers"):
            if settings.get(f"featurization.{key}"):
                notices.add(f"`featurization.{key}` has no effect, because `featurization.mode` is `off`.")
        return [_untouched(name, table[name]) for name in names]

    given = _given_kinds(table, settings)
    imputers = _imputers(table, settings, notices)
    columns = []
    for name in names:
        kind = given[name] if name in given else _guess(name, table[name], notices)
        if kind is None:
            continue
        if _all_blocked(kind, blocked_transformers(settings)):
            notices.add(f"`{name}` is left out, because `blocked_transformers` leaves no way to encode it.")
            continue
        column = date_column(name, table[name]) if kind == "date" else Column(name, kind)
        _check_readable(column, table[name], notices)
        columns.append(_with_imputer(column, *imputers[name], settings, notices) if name in imputers else column)
    return columns


def target_filler(table: pd.DataFrame, settings: Settings, notices: Notices) -> float | None:
    """What a forecasting job wants in place of a missing target."""
    if not settings.featurises:
        return None
    strategy, value = _imputers(table, settings, notices).get(settings.target, (None, None))
    if settings.task == "forecasting" and strategy in ("constant", "ffill"):
        column = _with_imputer(Column(settings.target, "number"), strategy, value, settings, notices)
        return float(str(column.fill_value)) if strategy == "constant" else None
    if strategy:
        notices.add(f"The imputer of the target `{settings.target}` has no effect: rows without one are left out.")
    return None


def date_column(name: str, values: pd.Series) -> Column:
    """With the format that reads the most values. Month comes before day where both orders read as many."""
    if pd.api.types.is_datetime64_any_dtype(values):
        return Column(name, "date")
    sample = _sample(as_texts(values).dropna().drop_duplicates())
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst=first) for first in (False, True) for text in sample[:5]]
    formats = dict.fromkeys(["ISO8601", *filter(None, guesses)])
    return Column(name, "date", max(formats, key=lambda each: int(as_dates(sample, each).notna().sum())))


def _sample(values: pd.Series) -> pd.Series:
    return values.sample(min(len(values), 1000), random_state=0)


def _guess(name: str, values: pd.Series, notices: Notices) -> Kind | None:
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        return "number" if _varies(name, as_numbers(values), notices) else None
    if pd.api.types.is_datetime64_any_dtype(values):
        return "date" if _varies(name, values, notices) else None
    texts = as_texts(values)
    if not _varies(name, texts, notices):
        return None
    texts = texts.dropna()
    sample = _sample(texts)
    # With few distinct numbers, such as 0, 1, 2 and `3+`, the others are categories rather than gaps.
    numbers = as_numbers(sample)
    if numbers.notna().all() or (numbers.notna().mean() >= MOSTLY and numbers.nunique() > 10):
        return "number"
    if sample.str.contains(r"\d").mean() >= MOSTLY and date_column(name, sample).read(sample).notna().mean() >= MOSTLY:
        return "date"
    distinct = texts.nunique()
    if sample.str.split().str.len().mean() >= 3 and distinct > min(50, len(texts) / 2):
        return "text"
    if distinct > 0.95 * len(values):
        notices.add(f"`{name}` is left out, because nearly every row has a value of its own.")
        return None
    return "category"


def _varies(name: str, values: pd.Series, notices: Notices) -> bool:
    if values.nunique(dropna=False) > 1:
        return True
    notices.add(f"`{name}` is left out, because it is {'empty' if values.isna().all() else 'the same in every row'}.")
    return False


def _all_blocked(kind: Kind, blocked: frozenset[str]) -> bool:
    return kind in ("category", "text") and blocked.issuperset(BLOCKABLE[:3] if kind == "category" else BLOCKABLE[3:])


def unreadable(column: Column, values: pd.Series) -> pd.Series:
    failed = values[column.read(values).isna()]
    return as_texts(failed).dropna()


def _check_readable(column: Column, values: pd.Series, notices: Notices) -> None:
    bad = unreadable(column, values)
    if len(bad) and column.read(values).isna().all():
        raise InputError(
            f"No value of `{column.name}` is a {column.kind}: it holds {listed(bad.unique(), 3)}. "
            "Give it another type in `featurization.column_name_and_types`."
        )
    if len(bad):
        notices.add(
            f"In `{column.name}`, what is not a {column.kind} counts as missing: "
            f"{len(bad):,} of its values, such as `{bad.iloc[0]}`."
        )


def _untouched(name: str, values: pd.Series) -> Column:
    if pd.api.types.is_datetime64_any_dtype(values) or as_numbers(values).isna().any():
        raise InputError(
            f"`featurization.mode` is `off`, but `{name}` has values that are missing or are not numbers. "
            "Set the mode to `auto`, or make the column numeric."
        )
    return Column(name, "number")


def _given_kinds(table: pd.DataFrame, settings: Settings) -> dict[str, Kind | None]:
    kinds = {}
    for name, kind in (settings.get("featurization.column_name_and_types") or {}).items():
        require_column(table, name, "column_name_and_types", "training_data")
        if fold(kind) not in KINDS:
            raise InputError(
                f"`column_name_and_types` gives `{name}` the type `{kind}`. "
                "Use Numeric, Categorical, CategoricalHash, DateTime, Text or Ignore."
            )
        kinds[name] = KINDS[fold(kind)]
    return kinds


def _imputers(table: pd.DataFrame, settings: Settings, notices: Notices) -> dict[str, tuple[str, object]]:
    """A strategy and a fill value, by column."""
    imputers = {}
    for transformer, entries in (settings.get("featurization.transformer_params") or {}).items():
        if fold(transformer) != "imputer":
            notices.add(f"`transformer_params.{transformer}` has no effect: only the imputer takes parameters.")
            continue
        for entry in entries or []:
            parameters = dict(entry.get("parameters") or {})
            asked, value = parameters.pop("strategy", "mean"), parameters.pop("fill_value", None)
            strategy = next((each for each in IMPUTERS if fold(each) == fold(asked)), None)
            if strategy is None:
                raise InputError(f"The imputer has no strategy `{asked}`. Use one of {listed(IMPUTERS)}.")
            if parameters:
                notices.add(f"The imputer takes only `strategy` and `fill_value`, not {listed(parameters)}.")
            for name in map(name_of, entry.get("fields") or []):
                require_column(table, name, "transformer_params", "training_data")
                imputers[name] = (strategy, value)
    return imputers


def _with_imputer(column: Column, strategy: str, value: object, settings: Settings, notices: Notices) -> Column:
    if strategy == "constant" and column.read(pd.Series([value], dtype=object)).isna().all():
        raise InputError(f"The `constant` imputer of `{column.name}` needs a `fill_value` that is a {column.kind}.")
    if strategy == "ffill" and settings.task != "forecasting":
        notices.add(f"The `ffill` imputer of `{column.name}` has no effect: only in forecasting have rows an order.")
        return column
    if strategy in ("mean", "median") and column.kind in ("category", "text"):
        notices.add(f"The `{strategy}` imputer of `{column.name}` has no effect: the column is not numeric.")
        return column
    return replace(column, imputer=strategy, fill_value=value)
