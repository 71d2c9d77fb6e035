"""Finds a table's files and applies its transformations."""

from __future__ import annotations

import os
import re
from typing import Any, Mapping, Sequence

import pandas as pd

from . import formats
from .columns import Notation
from .definition import Definition, Step, files_under, is_hidden
from .errors import TableError, Unsupported
from .parsing import Ambiguous, ParseError
from .partitions import PartitionFormat, named_in_folders

# Files that may hold more of a folder's rows, in a form that their name does not tell or that cannot be read.
_OTHER_DATA = re.compile(r"(?i)(?!readme|licen[cs]e).*\.(txt|dat|tab|json|xlsx?|gz|bz2|xz|zst|zip)")


def load(path: str) -> Table:
    definition = Definition.find(path)
    if definition is None:
        return _load_plain(os.path.abspath(path))
    try:
        definition.check_steps()
        return _load_defined(definition, definition.files())
    except Unsupported as refusal:
        try:
            import mltable
        except ImportError:
            raise refusal from None
    try:
        return Table(definition.folder, formats.Rows(mltable.load(definition.folder).to_pandas_dataframe()))
    except Exception as error:
        raise TableError(f"The mltable package could not read {definition.path}: {error}") from error


def load_part(definition: Definition, file: str) -> Table:
    """The rows that one of an MLTable's files gives it."""
    definition.check_steps()
    needs_others = any(
        name in ("take", "skip") or (name == "read_delimited" and argument.get("header") == "from_first_file")
        for name, argument in definition.steps
    )
    table = _load_defined(definition, definition.files() if needs_others else [file])
    table.keep_rows_of(file)
    return table


def _load_plain(path: str) -> Table:
    if not os.path.isdir(path):
        return Table(os.path.dirname(path), formats.read(formats.reader_for(path), [path], None))
    if os.path.isdir(os.path.join(path, "_delta_log")):
        raise TableError(f"{path} is a Delta table. Add an MLTable with read_delta_lake, and the `mltable` package.")
    files = _data_files(path)
    table = Table(path, formats.read(_common_reader(files), files, None))
    table.add_folder_keys()
    return table


def _data_files(folder: str) -> list[str]:
    present = [file for file in files_under(folder) if not is_hidden(file, folder)]
    if len(present) == 1:
        return present
    files = [file for file in present if os.path.splitext(file)[1].lower() in formats.READERS_BY_SUFFIX]
    if not files:
        held = ", ".join(os.path.relpath(file, folder) for file in present[:5]) or "nothing"
        raise TableError(f"{folder} has no MLTable and no csv, tsv, parquet or jsonl file. Add one. It holds: {held}.")
    for file in present:
        if _OTHER_DATA.fullmatch(os.path.basename(file)):
            raise TableError(
                f"{file} may be a part of the table, like {files[0]}, or something else. Save it in the same format,"
                " take it out of the folder, or name the table's files in an MLTable."
            )
    return files


def _common_reader(files: Sequence[str]) -> str:
    examples = {formats.reader_for(file): file for file in files}
    if len(examples) > 1:
        raise TableError(f"{' and '.join(examples.values())} have different formats. Name one kind in an MLTable.")
    return next(iter(examples))


def _load_defined(definition: Definition, files: list[str]) -> Table:
    steps = list(definition.steps)
    for step in steps[1:]:
        if step.name.startswith("read_"):
            raise Unsupported(f"{definition.path} has {step.name} after another step", "Put it first")
    reader, options = steps.pop(0) if definition.reads_rows else (_common_reader(files), None)
    try:
        table = Table(definition.folder, formats.read(reader, files, options), options)
        for step in steps:
            table.apply(step)
    except ParseError as error:
        raise TableError(f"{definition.path}: {error}") from None
    return table


class Table:
    """Text stays text until the end, so that a declared type sees 007 as written and a dropped column harms nothing."""

    def __init__(self, folder: str, rows: formats.Rows, options: dict[str, Any] | None = None) -> None:
        """`options` are those of the MLTable's step that read the rows, if there is one."""
        self._folder = folder
        self._frame = rows.frame
        self._is_declared = options is not None
        self._options = options = options or {}
        self._untyped = set(self._frame.columns) if rows.is_text else set()
        self.notation = Notation((self._frame[name] for name in self._untyped), rows.semicolons)
        if isinstance(options.get("infer_column_types"), dict):
            self._convert(options["infer_column_types"].get("column_type_overrides") or [])
        if options.get("include_path_column"):
            self._add({file: {options.get("path_column") or "Path": file} for file in self._frame.index.unique()})
        if options.get("partition_format"):
            self._extract(options)

    def typed(self, types: Mapping[str, str], strict: bool = False) -> Any:
        """The frame. An MLTable's column that can be read in two ways stays text, unless `strict`."""
        frame = self._frame.reset_index(drop=True)
        columns = {}
        for name in frame.columns:
            column = frame[name]
            try:
                if name in self._untyped:
                    column = self._typed(self._text(column), types.get(name), strict or not self._is_declared)
            except ParseError as error:
                raise TableError(str(error)) from error
            columns[name] = column.astype(object) if isinstance(column.dtype, pd.StringDtype) else column
        return pd.DataFrame(columns)

    def _typed(self, text: Any, kind: str | None, strict: bool) -> Any:
        if kind:
            return self.notation.convert(text, kind)
        if self._options.get("infer_column_types") is False:
            return text
        try:
            return self.notation.infer(text)
        except Ambiguous:
            if strict:
                raise
            return text

    def _text(self, column: Any) -> Any:
        return column if self._options.get("empty_as_string") else column.where(column.to_numpy() != "")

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

    def keep_rows_of(self, file: str) -> None:
        self._frame = self._frame[self._frame.index == file]

    def add_folder_keys(self) -> None:
        present = set(self._frame.columns)
        keys = {file: named_in_folders(file, self._folder) for file in self._frame.index.unique()}
        self._add(
            {file: {key: value for key, value in row.items() if key not in present} for file, row in keys.items()}
        )
        self._untyped |= set(self._frame.columns) - present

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
                self._set(name, self.notation.convert(column.reset_index(drop=True), entry["column_type"]))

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
