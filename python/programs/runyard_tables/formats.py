"""Reads the files of one format into one frame."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple, Sequence

import pandas as pd

from . import delimited
from .errors import TableError
from .text import read_bytes, read_text, refuse_other_formats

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
    """The frame's index holds the file of each row. Delimited files give strings only."""

    frame: Any
    semicolons: bool = False


def reader_for(file: str) -> str:
    """By content where the name says nothing, as with the file output of an earlier step."""
    start = read_bytes(file, 64)
    if start.startswith(b"PAR1\x15"):
        return "read_parquet"
    suffix = os.path.splitext(file)[1].lower()
    looks_like_json = suffix == ".json" or start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
    return READERS_BY_SUFFIX.get(suffix, "read_json_lines" if looks_like_json else "read_delimited")


def read(reader: str, files: Sequence[str], options: dict[str, Any]) -> Rows:
    if reader == "read_delimited":
        return _delimited(files, options)
    if reader == "read_parquet":
        return Rows(_joined(files, [_parquet(file) for file in files], same_columns=True))
    return Rows(_joined(files, [_json_lines(file, options) for file in files], same_columns=False))


def _delimited(files: Sequence[str], options: dict[str, Any]) -> Rows:
    header = options.get("header", _HEADERS[0])
    if isinstance(header, bool):
        header = _HEADERS[0] if header else "no_header"
    if header not in _HEADERS:
        raise TableError(f"`header: {header}` is unknown. Use one of {', '.join(_HEADERS)}.")
    declared = str(options.get("delimiter") or ",").replace("\\t", "\t")
    if len(declared) != 1 or declared in '"\r\n':
        raise TableError(f"The delimiter {declared!r} cannot be used. Give one character, such as ',' or \"\\t\".")
    frames: list[Any] = []
    semicolons = False
    for file in files:
        continues = header == "from_first_file" and bool(frames)
        text = read_text(file, str(options.get("encoding") or "utf8"))
        sheet = delimited.parse(file, text, declared, has_header=header != "no_header" and not continues)
        semicolons |= sheet.delimiter == ";"
        frame = pd.DataFrame(sheet.columns, dtype=object)
        if continues:
            frame = _named_like(frames[0], frame, file)
        elif "header" not in options:
            _refuse_numbers_as_header(file, list(frame.columns))
        frames.append(frame)
    return Rows(
        _joined(files, frames, same_columns=header not in ("all_files_different_headers", "no_header")), semicolons
    )


def _refuse_numbers_as_header(file: str, names: Sequence[str]) -> None:
    fractions = [name for name in names if name.lstrip("-").replace(",", ".").replace(".", "", 1).isdigit()]
    if 2 * len(fractions) > len(names) and not all(map(str.isdigit, fractions)):
        raise TableError(
            f"{file} starts with numbers such as `{fractions[0]}` instead of a header. Add a header, or set `header` in"
            " an MLTable: no_header, or all_files_same_headers if these are names."
        )


def _named_like(first: Any, frame: Any, file: str) -> Any:
    names = list(first.columns)
    if len(frame.columns) > len(names):
        raise TableError(
            f"{file} has {len(frame.columns)} columns, but the first file names {len(names)}. Make them agree."
        )
    frame.columns = names[: len(frame.columns)]
    repeats_header = list(frame.iloc[0]) == names
    return frame.iloc[1:] if repeats_header else frame


def _parquet(file: str) -> Any:
    start = read_bytes(file, 64)
    if not start.startswith(b"PAR1"):
        refuse_other_formats(file, start)
        raise TableError(f"{file} is {'not parquet' if start else 'empty'}. Leave it out, or read it as what it is.")
    try:
        # Given a path, some versions of pyarrow add columns for the folders above it.
        with open(file, "rb") as stream:
            frame = pd.read_parquet(stream)
    except ImportError:
        raise TableError(f"Reading {file} needs pyarrow. Add `pyarrow` to the job's environment.") from None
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
    if not records:
        raise TableError(f"{file} is empty. Put rows in it, or leave it out of the data.")
    return pd.DataFrame(records)


def _joined(files: Sequence[str], frames: Sequence[Any], same_columns: bool) -> Any:
    for file, frame in zip(files, frames):
        different = sorted(map(str, set(frame.columns) ^ set(frames[0].columns)))
        if same_columns and different:
            raise TableError(
                f"{files[0]} and {file} do not have the same columns: only one has `{different[0]}`. Make them agree,"
                " or name the right files in an MLTable, where `header: all_files_different_headers` allows this."
            )
        frame.index = pd.Index([file] * len(frame), dtype=object)
    # A frame without rows would have a say in the types.
    filled = [frame for frame in frames if len(frame)] or frames[:1]
    return filled[0] if len(filled) == 1 else pd.concat(filled, sort=False)
