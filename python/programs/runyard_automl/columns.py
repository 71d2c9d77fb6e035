"""Decides what kind each column is, and which are of no use."""

from __future__ import annotations

import re
from dataclasses import replace

import pandas as pd
from runyard_tables import parsing
from runyard_tables.columns import Notation
from runyard_tables.parsing import ParseError, Values

from .messages import InputError, Notices, listed, require_column
from .model.values import Column, Kind, as_text, as_texts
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
KIND_REMEDY = "`featurization.column_name_and_types` can also make the column `Categorical`, or `Ignore` it."
# Where this share of a text column's values are numbers or dates, the rest are probably mistakes.
MOSTLY = 0.9
# Up to this share, mistakes among numbers are filled in like gaps, which hardly changes a model.
MAX_NOISE = 0.002
DATE_SHAPE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ].*)?")
# `Column1` and `Unnamed: 0` are what the table reader and pandas call an index that was saved with the table.
ROW_NUMBER_NAME = re.compile(r"(?i:(.*[_ ])?id|index|row)|.*[a-z]I[dD]|Column1|Unnamed: 0")


def blocked_transformers(settings: Settings) -> frozenset[str]:
    """The others that a job can block are never used."""
    names = {fold(name) for name in settings.texts("featurization.blocked_transformers")}
    return frozenset(name for name in BLOCKABLE if fold(name) in names)


def decide(
    table: pd.DataFrame, reserved: set[str], notation: Notation, settings: Settings, notices: Notices
) -> list[Column]:
    names = [name for name in table if name not in reserved]
    if not settings.featurises:
        for key in ("column_name_and_types", "transformer_params"):
            if settings.get(f"featurization.{key}"):
                raise InputError(f"`featurization.{key}` needs `featurization.mode` to be `custom`, but it is `off`.")
        return [_untouched(table[name], notation) for name in names]

    given = _given_kinds(table, settings)
    imputers = _imputers(table, settings, notices)
    columns = []
    for name in names:
        may_be_number = given.get(name, "number") == "number" and name not in notation.declared_strings
        noise = _noise(table[name]) if may_be_number else frozenset()
        values = table[name].mask(table[name].isin(noise)) if noise else table[name]
        kind = given[name] if name in given else _guess(name, values, notation, notices)
        if kind is None:
            continue
        if _all_blocked(kind, blocked_transformers(settings)):
            notices.add(f"`{name}` is left out, because `blocked_transformers` leaves no way to encode it.")
            continue
        column = column_of(table[name], kind, notation)
        if noise and kind == "number":
            notices.add(f"In `{name}`, a few values that are not numbers count as missing: {listed(sorted(noise), 3)}.")
            column = replace(column, noise=noise)
        columns.append(_with_imputer(column, *imputers[name], settings) if name in imputers else column)
    return columns


def target_filler(table: pd.DataFrame, settings: Settings, notices: Notices) -> float | None:
    """What a forecasting job wants in place of a missing target."""
    if not settings.featurises:
        return None
    strategy, value = _imputers(table, settings, notices).get(settings.target, (None, None))
    if strategy is None:
        return None
    if settings.task != "forecasting" or strategy not in ("constant", "ffill"):
        raise InputError(
            f"The target `{settings.target}` cannot have the `{strategy}` imputer. Only a forecast's target can have"
            " one, `constant` or `ffill`. Without one, rows that lack the target are left out."
        )
    column = _with_imputer(Column(settings.target, "number"), strategy, value, settings)
    return float(column.read(pd.Series([value])).iloc[0]) if strategy == "constant" else None


def column_of(values: pd.Series, kind: Kind, notation: Notation) -> Column:
    """With what a model must know to read new values as these were read."""
    name = str(values.name)
    if kind == "number":
        return Column(name, kind, decimal=notation.decimals.get(name, notation.decimal))
    if kind == "date":
        formats = notation.date_formats.get(name)
        if formats is None and not pd.api.types.is_datetime64_any_dtype(values):
            formats = parsing.date_formats(Values(as_texts(values)), bare=True)
        # ISO dates are always understood, and say nothing about how others are meant.
        return Column(name, kind, date_formats=tuple(form for form in formats or () if form != parsing.ISO))
    if pd.api.types.infer_dtype(values) == "boolean":
        meanings = {"1": True, "0": False, **notation.booleans.get(name, {})}
        return Column(name, kind, spellings={as_text(word): as_text(meaning) for word, meaning in meanings.items()})
    return Column(name, kind, codes=_codes(as_texts(values).dropna().unique()))


def _codes(categories: list[str]) -> dict[str, list[str]]:
    """Those that pandas.read_csv would change, by the number that it would make of them."""
    by_number: dict[str, list[str]] = {}
    for text in categories:
        if re.fullmatch(r"[-+]?\d+(\.\d*)?", text):
            by_number.setdefault(as_text(float(text) if "." in text else int(text)), []).append(text)
    return {number: texts for number, texts in by_number.items() if texts != [number]}


def _noise(values: pd.Series) -> frozenset[str]:
    if pd.api.types.infer_dtype(values) != "string":
        return frozenset()
    texts = values.dropna()
    words = {text for text in texts.unique() if not parsing.is_number(text.strip())}
    numbers = texts[~texts.isin(words)]
    strays = frozenset(word for word in words if word.strip().lower() not in parsing.MISSING)
    return strays if texts.isin(strays).sum() <= MAX_NOISE * len(numbers) else frozenset()


def _guess(name: str, values: pd.Series, notation: Notation, notices: Notices) -> Kind | None:
    if values.dtype.kind not in "iufM":
        values = as_texts(values)
        if name not in notation.declared_strings:
            values = _inferred(values, notation)
    if not _varies(name, values, notices):
        return None
    if values.dtype.kind == "M":
        return "date"
    if values.dtype.kind in "iuf":
        if not _numbers_the_rows(name, values):
            return "number"
        notices.add(f"`{name}` is left out, because it numbers the rows.")
        return None
    texts = as_texts(values).dropna()
    distinct = texts.nunique()
    if _sample(texts).str.split().str.len().mean() >= 3 and distinct > min(50, len(texts) / 2):
        return "text"
    if distinct > 0.95 * len(values):
        notices.add(
            f"`{name}` is left out, because nearly every row has a value of its own. "
            "If it holds amounts, `featurization.column_name_and_types` can make it `Numeric`."
        )
        return None
    return "category"


def _inferred(texts: pd.Series, notation: Notation) -> pd.Series:
    """Parquet and JSON may hold numbers and dates as text, and the table reader takes no month for a date."""
    try:
        typed = notation.infer(texts)
        values = Values(texts)
        if typed is not texts or values.marks:
            return typed
        if min(map(len, values.texts)) >= len("2024-01") and parsing.date_formats(values, bare=True):
            return notation.convert(texts, "datetime")
    except ParseError as error:
        raise InputError(f"{error} {KIND_REMEDY}") from error
    _refuse_strays(texts, values)
    return texts


def _refuse_strays(texts: pd.Series, values: Values) -> None:
    """As categories, such a column's numbers or dates would be lost on the model."""
    sample = _sample(texts[texts.isin(values.texts)])
    for kind, fits in (("numbers", parsing.is_number), ("dates", DATE_SHAPE.fullmatch)):
        fitting = sample[sample.map(fits).astype(bool)]
        # With few distinct values, such as 0, 1, 2 and `3+`, they are categories indeed.
        if len(fitting) >= MOSTLY * len(sample) and fitting.nunique() > 10:
            stray = next((f"`{text}`" for text in values.texts if not fits(text)), "some of another form, or invalid")
            raise InputError(
                f"The column `{texts.name}` holds {kind}, but also {stray}. Correct such values, or leave them empty."
                f" {KIND_REMEDY}"
            )


def _numbers_the_rows(name: str, values: pd.Series) -> bool:
    """In a table that is sorted by its target, such a column would give the answer away."""
    is_dense = values.dtype.kind != "f" and values.is_unique and int(values.max()) - int(values.min()) < 2 * len(values)
    return bool(is_dense and ROW_NUMBER_NAME.fullmatch(name))


def _sample(values: pd.Series) -> pd.Series:
    return values.sample(min(len(values), 1000), random_state=0)


def _varies(name: str, values: pd.Series, notices: Notices) -> bool:
    if values.nunique(dropna=False) > 1:
        return True
    notices.add(f"`{name}` is left out, because it is {'empty' if values.isna().all() else 'the same in every row'}.")
    return False


def _all_blocked(kind: Kind, blocked: frozenset[str]) -> bool:
    return kind in ("category", "text") and blocked.issuperset(BLOCKABLE[:3] if kind == "category" else BLOCKABLE[3:])


def _untouched(values: pd.Series, notation: Notation) -> Column:
    column = column_of(values, "number", notation)
    try:
        if values.dtype.kind != "M" and column.read(values).notna().all():
            return column
    except ParseError:
        pass
    raise InputError(
        f"`featurization.mode` is `off`, but `{values.name}` has values that are missing or are not numbers. "
        "Set the mode to `auto`, or make the column numeric."
    )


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
                raise InputError(f"The imputer takes only `strategy` and `fill_value`. Remove {listed(parameters)}.")
            for name in map(name_of, entry.get("fields") or []):
                require_column(table, name, "transformer_params", "training_data")
                imputers[name] = (strategy, value)
    return imputers


def _with_imputer(column: Column, strategy: str, value: object, settings: Settings) -> Column:
    is_text = column.kind in ("category", "text")
    fill = pd.Series([value], dtype=object)
    if strategy == "constant" and (as_texts(fill) if is_text else column.read(fill)).isna().all():
        raise InputError(f"The `constant` imputer of `{column.name}` needs a `fill_value` that is a {column.kind}.")
    if strategy == "ffill" and settings.task != "forecasting":
        raise InputError(f"`{column.name}` cannot have the `ffill` imputer outside forecasting. Choose another.")
    if strategy in ("mean", "median") and is_text:
        raise InputError(f"`{column.name}` is not numeric, so it has no {strategy}. Use `most_frequent` or `constant`.")
    return replace(column, imputer=strategy, fill_value=value)
