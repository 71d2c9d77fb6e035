"""Reads a plain file, or a folder of them, as one table. What pandas would get wrong in silence is refused."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .artifacts import local_files

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMATS = (*_DELIMITERS, ".jsonl", ".parquet")
# pandas unpacks these by itself.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_NOTES = ("readme", "license")
_REMEDY = "Read the input's path with pandas yourself, or describe it in an MLTable."


def read_table(path: Path) -> Any:
    files = [file for file in local_files(path) if _is_data(file, path)]
    if not files:
        raise ValueError(f"{path} holds no table: to_pandas_dataframe() reads {', '.join(_FORMATS)} and MLTable")
    for file in files:
        if _suffix(file) not in _FORMATS:
            raise ValueError(f"{file} is none of {', '.join(_FORMATS)}, so it would be left out. {_REMEDY}")

    import pandas

    codes = {column for file in files if _suffix(file) in _DELIMITERS for column in _code_columns(file)}
    frames = [_read(file, dict.fromkeys(codes, str)) for file in files]
    for file, frame in zip(files, frames):
        # JSON leaves out what a row lacks.
        if _suffix(file) != ".jsonl" and set(frame.columns) != set(frames[0].columns):
            raise ValueError(f"{file} has other columns than {files[0]}. {_REMEDY}")
    return frames[0] if len(frames) == 1 else pandas.concat(frames, ignore_index=True, sort=False)


def _is_data(file: Path, root: Path) -> bool:
    """Not so what Spark, notebooks and people put beside data, such as `_SUCCESS` and `README.md`."""
    parts = file.relative_to(root).parts
    if any(part.startswith(".") or part in ("_temporary", "__MACOSX") for part in parts):
        return False
    return _suffix(file) in _FORMATS or not (file.name.startswith("_") or file.stem.lower() in _NOTES)


def _read(file: Path, types: Any) -> Any:
    import pandas

    suffix = _suffix(file)
    if suffix == ".parquet":
        return pandas.read_parquet(str(file))
    if suffix == ".jsonl":
        # Otherwise the string "007" becomes a number, and a number under a name such as `modified` a date.
        return pandas.read_json(str(file), lines=True, dtype=False, convert_dates=False, precise_float=True)
    frame = pandas.read_csv(str(file), sep=_DELIMITERS[suffix], dtype=types)
    if not isinstance(frame.index, pandas.RangeIndex) and len(frame):
        raise ValueError(f"{file} has rows with more cells than its header. {_REMEDY}")
    if len(frame.columns) == 1 and any(delimiter in frame.columns[0] for delimiter in ",;\t|"):
        raise ValueError(f"{file} seems to have another delimiter than {_DELIMITERS[suffix]!r}. {_REMEDY}")
    return frame


def _code_columns(file: Path) -> list[str]:
    """Those with a value such as 007, which as a number would equal 7."""
    texts = _read(file, str)
    return [column for column in texts.columns if texts[column].fillna("").str.match(r"0\d+$").any()]


def _suffix(file: Path) -> str:
    return (Path(file.stem) if file.suffix.lower() in _COMPRESSED else file).suffix.lower()
