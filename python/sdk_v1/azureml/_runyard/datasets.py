"""A job's inputs and outputs under their SDK v1 names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping, NoReturn

from .tables import read_table
from .unserved import refuse


class Dataset(str):
    """A path that can also be read as a table: SDK v1 gives one or the other, and a job's file does not say which."""

    def to_pandas_dataframe(self, on_error: str = "null", out_of_range_datetime: str = "null") -> Any:
        path = Path(self)
        if (path / "MLTable").is_file():
            return _read_mltable(path)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        return read_table(path)

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"Dataset.{name}")


class Datasets(Mapping[str, Dataset]):
    def __init__(self, kind: str) -> None:
        """`kind` is "input" or "output"."""
        prefix = f"AZURE_ML_{kind.upper()}_"
        self._kind = kind
        self._paths = {key[len(prefix) :]: path for key, path in os.environ.items() if key.startswith(prefix)}
        # Each is also set under its name in upper case.
        copies = {name.upper() for name in self._paths if name != name.upper()}
        self._names = sorted(self._paths.keys() - copies)

    def __getitem__(self, name: str) -> Dataset:
        path = self._paths.get(name) or self._paths.get(str(name).upper())
        if not path:
            raise KeyError(f"the job has no data {self._kind} named {name!r}; it has {self._names or 'none'}")
        return Dataset(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _read_mltable(folder: Path) -> Any:
    try:
        import mltable
    except ModuleNotFoundError as error:
        if error.name != "mltable":
            raise
        raise ModuleNotFoundError(
            f"{folder} is an MLTable, and reading one needs the `mltable` package in the job's environment"
        ) from None
    return mltable.load(str(folder)).to_pandas_dataframe()
