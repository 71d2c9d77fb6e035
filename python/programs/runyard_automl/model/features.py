"""Turns a table of numbers, categories, dates and text into one matrix with no gaps."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from .values import Array, Column

MAX_INDICATORS = 32
MAX_TERMS = 500
# Bounds what one text column adds to the matrix, which is dense.
MAX_TERM_CELLS = 50_000_000
MAX_VALUE = 1e30


class Featuriser:
    """Takes tables that `read_columns` has read."""

    def __init__(self, columns: list[Column], blocked: frozenset[str], class_count: int) -> None:
        self.encoders = {column.name: ENCODERS[column.kind](column, blocked, class_count) for column in columns}

    def fit_transform(self, table: pd.DataFrame, target: Array) -> Array:
        return _joined([encoder.fit(table[name], target) for name, encoder in self.encoders.items()], len(table))

    def transform(self, table: pd.DataFrame) -> Array:
        return _joined([encoder.encode(table[name]) for name, encoder in self.encoders.items()], len(table))


def _joined(parts: list[Array], rows: int) -> Array:
    matrix = np.column_stack([np.empty((rows, 0)), *parts])
    # Some learners compute in 32 bits, and none takes a matrix without columns.
    return matrix.clip(-MAX_VALUE, MAX_VALUE, out=matrix) if matrix.shape[1] else np.zeros((rows, 1))


class Encoder:
    def __init__(self, column: Column, blocked: frozenset[str], class_count: int) -> None:
        self.column = column
        self.blocked = blocked
        self.class_count = class_count

    def fit(self, values: pd.Series, target: Array) -> Array:
        """Also encodes the training rows."""
        raise NotImplementedError

    def encode(self, values: pd.Series) -> Array:
        raise NotImplementedError

    def filler(self, values: pd.Series, otherwise: Any) -> Any:
        if self.column.imputer == "constant":
            # A word such as NA reads as missing, which is a category of its own.
            fill = self.column.read(pd.Series([self.column.fill_value])).iloc[0]
            return otherwise if fill is None else fill
        known = values.dropna()
        if self.column.imputer == "most_frequent" and len(known):
            return known.mode().iloc[0]
        return known.median() if self.column.imputer == "median" and len(known) else otherwise


class Numbers(Encoder):
    def fit(self, values: pd.Series, target: Array) -> Array:
        self.fill = self.filler(values, values.mean() if values.notna().any() else 0.0)
        self.marks_gaps = bool(values.isna().any())
        return self.encode(values)

    def encode(self, values: pd.Series) -> Array:
        numbers = values.to_numpy(float)
        gaps = np.isnan(numbers)
        filled = np.where(gaps, self.fill, numbers)
        return np.column_stack([filled, gaps]) if self.marks_gaps else filled


class Dates(Encoder):
    def fit(self, values: pd.Series, target: Array) -> Array:
        self.fill = self.filler(values, values.median() if values.notna().any() else pd.Timestamp(0))
        self.varying: Array | slice = slice(None)
        parts = self.encode(values)
        self.varying = np.ptp(parts, axis=0) > 0
        return parts[:, self.varying]

    def encode(self, values: pd.Series) -> Array:
        dates = pd.DatetimeIndex(values.fillna(self.fill))
        days = dates.to_numpy("datetime64[s]").astype(float) / 86400
        hour = dates.hour + dates.minute / 60
        parts = [values.isna(), days, dates.year, dates.month, dates.day, dates.dayofyear, dates.dayofweek, hour]
        # For the linear learners, to which December is otherwise far from January.
        parts += [dates.dayofweek == day for day in range(7)]
        for turns in (dates.dayofyear / 365.25, hour / 24):
            parts += [wave(2 * np.pi * harmonic * turns) for wave in (np.sin, np.cos) for harmonic in (1, 2)]
        return np.column_stack(parts).astype(float)[:, self.varying]


class Categories(Encoder):
    """Indicators for the commonest values. Where these leave some out, each value's mean target as well."""

    def fit(self, values: pd.Series, target: Array) -> Array:
        self.fill = self.filler(values, "")
        counts = values.fillna(self.fill).value_counts()
        self.known = counts.index
        self.indicators = 0 if "one_hot_encoder" in self.blocked else min(int((counts > 1).sum()), MAX_INDICATORS)
        self.means = None
        needs_more = self.indicators < (counts > 1).sum()
        if needs_more and "cat_target_encoder" not in self.blocked and len(values) >= 10:
            kind = "multiclass" if self.class_count > 2 else "continuous"
            self.means = TargetEncoder(target_type=kind, cv=KFold(5, shuffle=True, random_state=0))
        self.numbered = needs_more and self.means is None and "label_encoder" not in self.blocked
        codes = self._codes(values)
        # Unlike `fit` and then `transform`, this keeps each row's own target out of its mean.
        return self._matrix(codes, [self.means.fit_transform(codes, target)] if self.means else [])

    def encode(self, values: pd.Series) -> Array:
        codes = self._codes(values)
        return self._matrix(codes, [self.means.transform(codes)] if self.means else [])

    def _codes(self, values: pd.Series) -> Array:
        return np.asarray(self.known.get_indexer(values.fillna(self.fill)))[:, None]

    def _matrix(self, codes: Array, means: list[Array]) -> Array:
        return np.column_stack([codes == np.arange(self.indicators), *means, *([codes] if self.numbered else [])])


class Texts(Encoder):
    """The words and pairs of words that say most about the target."""

    def fit(self, values: pd.Series, target: Array) -> Array:
        self.fill = self.filler(values, "")
        vectoriser = CountVectorizer if "tf_idf" in self.blocked else TfidfVectorizer
        self.terms = vectoriser(ngram_range=(1, 2), min_df=2, max_features=50_000)
        try:
            counts = self.terms.fit_transform(values.fillna(self.fill)).astype(float)
        except ValueError:  # No word occurs twice.
            self.terms = None
            return self.encode(values)
        wanted = min(counts.shape[1], MAX_TERMS, max(20, MAX_TERM_CELLS // len(values)))
        with warnings.catch_warnings(action="ignore"):
            selector = SelectKBest(f_classif if self.class_count else f_regression, k=wanted).fit(counts, target)
        self.chosen = selector.get_support(indices=True)
        return np.asarray(counts[:, self.chosen].toarray())

    def encode(self, values: pd.Series) -> Array:
        if self.terms is None:
            return np.empty((len(values), 0))
        return np.asarray(self.terms.transform(values.fillna(self.fill))[:, self.chosen].toarray())


ENCODERS: dict[str, type[Encoder]] = {"number": Numbers, "date": Dates, "category": Categories, "text": Texts}
