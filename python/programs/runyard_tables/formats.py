"""Reads the files of one format into one frame."""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple, Sequence

import pandas as pd

from . import delimited, layout
from .columns import whole_numbers
from .errors import TableError, require
from .records import Dialect
from .text import first_bytes, read_text, refuse_other_formats

READERS_BY_SUFFIX = {
    ".csv": "read_delimited",
    ".tsv": "read_delimited",
    ".parquet": "read_parquet",
    ".pq": "read_parquet",
    ".jsonl": "read_json_lines",
    ".ndjson": "read_json_lines",
}
_HEADERS = ("all_files_same_headers", "all_files_different_headers", "from_first_file", "no_header")


class Rows(NamedTuple):
    """The frame's index holds the file of each row."""

    frame: Any
    # Whether its columns are strings that have yet to get their types.
    is_text: bool = False
    semicolons: bool = False


def reader_for(file: str) -> str:
    """By content where the name says nothing, as with the file output of an earlier step."""
    start = first_bytes(file)
    if start.startswith(b"PAR1\x15"):
        return "read_parquet"
    suffix = os.path.splitext(file)[1].lower()
    looks_like_json = suffix == ".json" or start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
    return READERS_BY_SUFFIX.get(suffix, "read_json_lines" if looks_like_json else "read_delimited")


def read(reader: str, files: Sequence[str], options: dict[str, Any] | None) -> Rows:
    """`options` are those of an MLTable's step, or None if there is no such step."""
    if reader == "read_delimited":
        return _delimited(files, options)
    if reader == "read_parquet":
        frame = _joined(files, [_parquet(file) for file in files], same_columns=True)
    else:
        frame = _joined(files, [_json_lines(file, options or {}) for file in files], same_columns=False)
    # Whole numbers are Python's until here, since pandas would make floats of them at the first gap.
    for name in frame.select_dtypes(object):
        column = frame[name]
        kind = pd.api.types.infer_dtype(column, skipna=True)
        if kind == "integer" and column.dropna().abs().max() < 2**63:
            frame[name] = whole_numbers(column)
        elif kind in ("floating", "mixed-integer-float"):
            frame[name] = column.astype("float64")
        elif kind == "boolean":
            frame[name] = column.infer_objects()
    return Rows(frame)


def _delimited(files: Sequence[str], options: dict[str, Any] | None) -> Rows:
    header = (options or {}).get("header", _HEADERS[0])
    if isinstance(header, bool):
        header = _HEADERS[0] if header else "no_header"
    if header not in _HEADERS:
        raise TableError(f"`header: {header}` is unknown. Use one of {', '.join(_HEADERS)}.")
    frames: list[Any] = []
    semicolons = False
    for file in files:
        named = next((frame for frame in frames if len(frame.columns)), None) if header == "from_first_file" else None
        frame, delimiter = _delimited_file(file, options, has_header=header != "no_header" and named is None)
        frames.append(frame if named is None or frame.empty else _named_like(named, frame, file))
        semicolons |= delimiter == ";"
    same_columns = header not in ("all_files_different_headers", "no_header")
    return Rows(_joined(files, frames, same_columns), is_text=True, semicolons=semicolons)


def _delimited_file(file: str, options: dict[str, Any] | None, has_header: bool) -> tuple[Any, str]:
    is_declared = options is not None
    options = options or {}
    lines = read_text(file, str(options.get("encoding") or "utf8")).split("\n")
    delimiter = str(options.get("delimiter") or "").replace("\\t", "\t")
    excel_hint = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*', lines[0])
    if excel_hint:
        lines[0] = ""
        delimiter = delimiter or excel_hint.group(1)
    if not delimiter:
        delimiter = delimited.find_delimiter(file, lines) or ("\t" if file.lower().endswith(".tsv") else ",")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise TableError(f"The delimiter {delimiter!r} cannot be used. Give one character, such as ',' or \"\\t\".")
    if has_header:
        _refuse_other_delimiter(file, lines, delimiter)
    dialect = Dialect(delimiter, options.get("support_multi_line"), trims=not is_declared)
    frame = delimited.split(file, lines, dialect, has_header, prefers_lines=is_declared)
    if "header" not in options:
        layout.refuse_data_as_header(file, frame)
    if not is_declared:
        layout.refuse_other_rows(file, frame)
    return frame, delimiter


def _refuse_other_delimiter(file: str, lines: list[str], delimiter: str) -> None:
    """Tools write `delimiter: ','` into an MLTable by default, and the whole header would become one name."""
    header = re.sub('"[^"]*"', "", next(filter(str.strip, lines), ""))
    if delimiter in header or not re.search("[,;\t|]", header):
        return
    found = delimited.find_delimiter(file, lines)
    if found and found in header:
        raise TableError(
            f"The delimiter is {delimiter!r}, but the fields of {file} are separated by {found!r}. Correct `delimiter`"
            " in the MLTable. If the file has one column, put its name in quotes."
        )


def _named_like(first: Any, frame: Any, file: str) -> Any:
    names = list(first.columns)
    if len(frame.columns) != len(names):
        raise TableError(
            f"{file} has {len(frame.columns)} columns, but the first file names {len(names)}. Make them agree."
        )
    if list(frame.iloc[0]) == names:
        raise TableError(f"{file} starts with the header too. Change `from_first_file` to `all_files_same_headers`.")
    frame.columns = names
    return frame


def _parquet(file: str) -> Any:
    start = first_bytes(file)
    if not start.startswith(b"PAR1"):
        refuse_other_formats(file)
        raise TableError(f"{file} is {'not parquet' if start else 'empty'}. Leave it out, or read it as what it is.")
    parquet = require("pyarrow.parquet", "pyarrow", f"Reading {file}")
    try:
        frame = parquet.ParquetFile(file).read().to_pandas(integer_object_nulls=True)
    except (OSError, ValueError, NotImplementedError) as error:
        raise TableError(f"{file} cannot be read as parquet ({error}). Write or copy it again.") from None
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(level=named) if named else frame


def _json_lines(file: str, options: dict[str, Any]) -> Any:
    records = []
    for number, line in enumerate(read_text(file, str(options.get("encoding") or "utf8")).split("\n"), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            records.append(record)
        elif line.strip() and options.get("invalid_lines") != "drop":
            raise TableError(
                f"Line {number} of {file} is not a JSON object. Write one object on each line, or set"
                " `invalid_lines: drop` in an MLTable."
            )
    return pd.DataFrame(records, dtype=object)


def _joined(files: Sequence[str], frames: Sequence[Any], same_columns: bool) -> Any:
    """Empty files are passed over, since Spark writes one for each part that has no rows."""
    parts = [(file, frame) for file, frame in zip(files, frames) if len(frame.columns)]
    if not parts:
        raise TableError(f"{files[0]} is empty. Put rows in it, or leave it out of the data.")
    first_file, first = parts[0]
    for file, frame in parts:
        different = sorted(map(str, set(frame.columns) ^ set(first.columns)))
        if same_columns and different:
            raise TableError(
                f"{first_file} and {file} do not have the same columns: only one has `{different[0]}`. Make them agree,"
                " or name the right files in an MLTable, where `header: all_files_different_headers` allows this."
            )
        frame.index = pd.Index([file] * len(frame), dtype=object)
    # A frame without rows would have a say in the types.
    filled = [frame for _, frame in parts if len(frame)] or [first]
    return filled[0] if len(filled) == 1 else pd.concat(filled, sort=False)
