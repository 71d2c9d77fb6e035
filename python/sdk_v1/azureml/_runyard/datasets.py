"""A job's inputs and outputs under their SDK v1 names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping, NoReturn

from .unserved import refuse

_FORMATS: dict[str, tuple[str, dict[str, object]]] = {
    ".csv": ("read_csv", {}),
    ".tsv": ("read_csv", {"sep": "\t"}),
    ".jsonl": ("read_json", {"lines": True}),
    ".parquet": ("read_parquet", {}),
}
# pandas unpacks these by itself.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


class Dataset(str):
    """A path that can also be read as a table: SDK v1 gives one or the other, and a job's file does not say which."""

    def to_pandas_dataframe(self, on_error: str = "null", out_of_range_datetime: str = "null") -> Any:
        path = Path(self)
        if (path / "MLTable").is_file():
            return _read_mltable(path)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        files = [file for file in (_data_files(path) if path.is_dir() else [path]) if _suffix(file) in _FORMATS]
        if not files:
            raise ValueError(f"{path} holds no table: to_pandas_dataframe() reads {', '.join(_FORMATS)} and MLTable")

        import pandas

        frames = []
        for file in files:
            reader, options = _FORMATS[_suffix(file)]
            frames.append(getattr(pandas, reader)(str(file), **options))
        return frames[0] if len(frames) == 1 else pandas.concat(frames, ignore_index=True, sort=False)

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


def _data_files(root: Path) -> list[Path]:
    """Leaves out what Spark and notebooks put beside data, such as `_temporary` and `.ipynb_checkpoints`."""
    files = []
    for path in sorted(root.iterdir()):
        if not path.name.startswith((".", "_")):
            files += _data_files(path) if path.is_dir() else [path]
    return files


def _suffix(file: Path) -> str:
    return (Path(file.stem) if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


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
