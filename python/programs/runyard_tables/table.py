"""Finds a table's files and applies its transformations."""

from __future__ import annotations

import os
from typing import Any, Sequence

import pandas as pd

from . import formats
from .columns import Types
from .definition import Definition, Step, files_under, is_hidden
from .errors import TableError, Unsupported
from .partitions import PartitionFormat, named_in_folders


def read(path: str) -> Any:
    definition = Definition.find(path)
    if definition is None:
        return _read_plain(os.path.abspath(path))
    try:
        definition.check_steps()
        files, steps = definition.files(), definition.steps
        if not definition.reads_rows:
            steps = [Step(_common_reader(files), {}), *steps]
        return _read_defined(definition.folder, files, steps)
    except Unsupported as refusal:
        try:
            import mltable
        except ImportError:
            raise refusal from None
    try:
        return mltable.load(definition.folder).to_pandas_dataframe()
    except Exception as error:
        raise TableError(f"The mltable package could not read {definition.path}: {error}") from error


def _read_plain(path: str) -> Any:
    if not os.path.isdir(path):
        return _Table(os.path.dirname(path), [path], Step(formats.reader_for(path), {})).finish()
    if os.path.isdir(os.path.join(path, "_delta_log")):
        raise TableError(f"{path} is a Delta table. Add an MLTable with read_delta_lake, and the `mltable` package.")
    present = [file for file in files_under(path) if not is_hidden(file, path)]
    files = [file for file in present if os.path.splitext(file)[1].lower() in formats.READERS_BY_SUFFIX]
    if not files and len(present) != 1:
        held = ", ".join(os.path.relpath(file, path) for file in present[:5]) or "nothing"
        raise TableError(f"{path} has no MLTable and no csv, tsv, parquet or jsonl file. Add one. It holds: {held}.")
    files = files or present
    table = _Table(path, files, Step(_common_reader(files), {}))
    table.add_folder_keys()
    return table.finish()


def _common_reader(files: Sequence[str]) -> str:
    examples = {formats.reader_for(file): file for file in files}
    if len(examples) > 1:
        raise TableError(f"{' and '.join(examples.values())} have different formats. Name one kind in an MLTable.")
    return next(iter(examples))


def _read_defined(folder: str, files: list[str], steps: Sequence[Step]) -> Any:
    readers = [index for index, step in enumerate(steps) if step.name.startswith("read_")]
    if readers != [0]:
        raise Unsupported(f"The MLTable in {folder} has {steps[readers[-1]].name} after another step", "Put it first")
    table = _Table(folder, files, steps[0])
    for step in steps[1:]:
        table.apply(step)
    return table.finish()


class _Table:
    """Text stays text until the end, so that a declared type sees 007 as written and a dropped column harms nothing."""

    def __init__(self, folder: str, files: Sequence[str], reader: Step) -> None:
        self._folder = folder
        self._options = options = reader.argument
        self._frame, semicolons = formats.read(reader.name, files, options)
        self._untyped = set(self._frame.columns) if reader.name == "read_delimited" else set()
        self._types = Types([self._frame[name] for name in self._untyped], semicolons)
        if options.get("include_path_column"):
            self._add({file: {options.get("path_column") or "Path": file} for file in files})
        if options.get("partition_format"):
            self._extract(options)

    def apply(self, step: Step) -> None:
        name, argument = step
        if name == "take":
            self._frame = self._frame.iloc[:argument].copy()
        elif name == "skip":
            self._frame = self._frame.iloc[argument:].copy()
        elif name == "keep_columns":
            kept = self._columns(name, argument)
            self._frame = self._frame.drop(columns=[column for column in self._frame.columns if column not in kept])
        elif name == "drop_columns":
            self._frame = self._frame.drop(columns=self._columns(name, argument))
        elif name == "convert_column_types":
            self._convert(argument)
        else:
            self._extract(argument)

    def add_folder_keys(self) -> None:
        present = set(self._frame.columns)
        keys = {file: named_in_folders(file, self._folder) for file in self._frame.index.unique()}
        self._add(
            {file: {key: value for key, value in row.items() if key not in present} for file, row in keys.items()}
        )
        self._untyped |= set(self._frame.columns) - present

    def finish(self) -> Any:
        frame = self._frame.reset_index(drop=True)
        columns = {name: self._typed(frame[name]) if name in self._untyped else frame[name] for name in frame.columns}
        for name, column in columns.items():
            if isinstance(column.dtype, pd.StringDtype):
                columns[name] = column.astype(object)
        return pd.DataFrame(columns)

    def _typed(self, column: Any) -> Any:
        typed = self._types.infer(column) if self._options.get("infer_column_types", True) else None
        return self._text(column) if typed is None else typed

    def _text(self, column: Any) -> Any:
        return column if self._options.get("empty_as_string") else column.where(column != "")

    def _columns(self, step: str, argument: Any) -> list[str]:
        if isinstance(argument, dict):
            raise Unsupported(f"{step} selects columns by {argument!r}", "List their names")
        names = [str(name).strip() for name in (argument if isinstance(argument, list) else [argument])]
        actual = {str(name).strip(): name for name in self._frame.columns}
        for name in names:
            if name not in actual:
                raise TableError(
                    f"{step} in the MLTable in {self._folder} names the column `{name}`, which the table does not have."
                    f" Use one of: {', '.join(actual)}."
                )
        return [actual[name] for name in names]

    def _convert(self, entries: Any) -> None:
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, dict) or set(entry) != {"columns", "column_type"}:
                raise TableError(
                    f"convert_column_types has the entry {entry!r}. Give each `columns` and `column_type`."
                )
            for name in self._columns("convert_column_types", entry["columns"]):
                column = self._text(self._frame[name]) if name in self._untyped else self._frame[name]
                self._set(name, self._types.convert(column.reset_index(drop=True), entry["column_type"]))

    def _extract(self, options: dict[str, Any]) -> None:
        form = PartitionFormat(options)
        self._add({file: form.values(file, self._folder) for file in self._frame.index.unique()}, form.names)

    def _add(self, by_file: dict[str, dict[str, Any]], names: Sequence[str] = ()) -> None:
        for name in dict.fromkeys([*names, *(name for row in by_file.values() for name in row)]):
            column = pd.Series([by_file[file].get(name) for file in self._frame.index], dtype=object)
            self._set(name, column.infer_objects())

    def _set(self, name: str, column: Any) -> None:
        column.index = self._frame.index
        self._frame[name] = column
        self._untyped.discard(name)
