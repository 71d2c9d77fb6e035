"""Gives a configuration's predictions for the validation rows, within a trial's time."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from .algorithms import ALGORITHMS
from .fitting import LAGGED, Fitter
from .model.values import Array
from .prepared import Prepared
from .records import compact

FIRST_SAMPLE, GROWTH = 500, 4


class Validator:
    def __init__(self, prepared: Prepared, algorithm: str) -> None:
        self.algorithm = algorithm
        self.most_rows: int | None = None
        self._fitters = [Fitter(prepared, prepared.rows.take(fold.training)) for fold in prepared.folds]
        self._queries = [
            fitter.query(prepared.rows.take(fold.validation))
            for fitter, fold in zip(self._fitters, prepared.folds, strict=True)
        ]

    def limit_rows(self, config: dict[str, Any], seconds: float) -> None:
        """Times fits on growing samples, and limits later ones to as many rows as all folds can fit in `seconds`."""
        if ALGORITHMS[self.algorithm].classical:
            return
        fitter, rows = self._fitters[0], FIRST_SAMPLE
        total = len(fitter.view(config.get(LAGGED, False))[1].target)
        total = min(total, ALGORITHMS[self.algorithm].most_rows or total)
        power = 2 if ALGORITHMS[self.algorithm].most_rows else 1.2
        while rows * 2 < total:
            began = time.monotonic()
            fitter.fit(self.algorithm, config, rows)
            cost = max(time.monotonic() - began, 1e-6) * len(self._fitters)
            affordable = int(rows * (max(seconds, 0) / cost) ** (1 / power))
            if affordable >= total:
                return
            if affordable < rows * GROWTH * 2 or rows * GROWTH * 2 >= total:
                self.most_rows = max(affordable, FIRST_SAMPLE)
                return
            rows *= GROWTH

    def predictions(self, config: dict[str, Any], deadline: float | None) -> Array | None:
        """None once the folds so far show that the rest would end after the deadline."""
        parts: list[Array] = []
        began = time.monotonic()
        for fitter, query in zip(self._fitters, self._queries, strict=True):
            if parts and deadline and began + (time.monotonic() - began) / len(parts) * len(self._fitters) > deadline:
                return None
            parts.append(fitter.fit(self.algorithm, config, self.most_rows).predict(query))
        predictions = np.concatenate(parts)
        if not np.isfinite(predictions).all():
            raise ValueError("some predictions are not finite")
        return compact(predictions)
