"""What `prepare` hands to the later runs. They all have the same environment, so a pickle does."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .model.members import Rows
from .model.timeline import Timeline
from .model.values import Array, Column
from .settings import Settings
from .splits import Fold

FILE = "prepared.pickle"


@dataclass
class Prepared:
    settings: Settings
    columns: list[Column]
    # Those of the training data, then those of the validation data.
    rows: Rows
    folds: list[Fold]
    validation: str
    test: Rows | None
    # Empty but in classification. Test rows of other classes have the numbers after theirs.
    labels: Array = field(default_factory=lambda: np.empty(0))
    positive: int | None = None
    timeline: Timeline | None = None
    algorithms: list[str] = field(default_factory=list)
    # The training data's columns. A model accepts them all, and reads only `columns`.
    inputs: list[str] = field(default_factory=list)

    @property
    def validated(self) -> Array:
        """The row of each validation prediction."""
        return np.concatenate([fold.validation for fold in self.folds])

    def save(self, folder: Path) -> None:
        with (folder / FILE).open("wb") as file:
            pickle.dump(self, file, pickle.HIGHEST_PROTOCOL)

    @staticmethod
    def load(folder: Path) -> Prepared:
        with (folder / FILE).open("rb") as file:
            prepared: Prepared = pickle.load(file)
        return prepared
