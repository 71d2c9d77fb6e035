"""The MLTable file: which files it names and which steps it lists."""

from __future__ import annotations

import glob
import os
import re
from typing import Any, NamedTuple

from .errors import TableError, Unsupported, require
from .text import read_text

_READ_OPTIONS = {"include_path_column", "path_column", "partition_format", "partition_size"}
_OPTIONS = {
    "read_delimited": _READ_OPTIONS
    | {"delimiter", "encoding", "header", "empty_as_string", "infer_column_types", "support_multi_line"},
    "read_parquet": _READ_OPTIONS,
    "read_json_lines": _READ_OPTIONS | {"encoding", "invalid_lines"},
    "extract_columns_from_partition_format": {"partition_format", "path_column", "ignore_error"},
}
_FLAGS = ("support_multi_line", "empty_as_string", "include_path_column", "ignore_error")
_OTHER_STEPS = {"keep_columns", "drop_columns", "convert_column_types", "take", "skip"}


class Step(NamedTuple):
    name: str
    argument: Any


class Definition:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.folder = os.path.dirname(self.path)
        yaml = require("yaml", "pyyaml", f"Reading {path}")
        try:
            document = yaml.safe_load(read_text(path))
        except yaml.YAMLError as error:
            raise TableError(f"{path} is not valid YAML. Correct this: {' '.join(str(error).split())}") from None
        if not isinstance(document, dict) or not isinstance(document.get("paths"), list) or not document["paths"]:
            raise TableError(f"{path} lists no `paths`. Add a list with entries such as `- file: ./data.csv`.")
        for key in document:
            if key not in ("$schema", "type", "paths", "transformations", "metadata", "name", "description"):
                raise TableError(f"{path} has the unknown key `{key}`. Use `paths` and `transformations`.")
        steps = document.get("transformations") or []
        if not isinstance(steps, list):
            raise TableError(f"`transformations` in {path} is not a list. Start each entry with `- `.")
        self._paths = document["paths"]
        self.steps = [self._step(entry) for entry in steps]

    @classmethod
    def find(cls, path: str) -> Definition | None:
        if not os.path.isdir(path):
            return cls(path) if os.path.basename(path) == "MLTable" else None
        names = sorted(os.listdir(path))
        if "MLTable" in names:
            return cls(os.path.join(path, "MLTable"))
        for name in names:
            # Passing over it would read the data without its transformations.
            if re.fullmatch(r"(?i)mltable(\.ya?ml|\.txt)?", name) and os.path.isfile(os.path.join(path, name)):
                raise TableError(f"{path} has a file named {name}. Rename it to exactly `MLTable`.")
        return None

    @property
    def reads_rows(self) -> bool:
        return any(step.name.startswith("read_") for step in self.steps)

    def check_steps(self) -> None:
        for name, argument in self.steps:
            if name in _OPTIONS:
                for option in sorted(set(map(str, argument)) - _OPTIONS[name]):
                    raise Unsupported(f"{self.path} gives {name} the option `{option}`", "Remove it")
                for flag in _FLAGS:
                    if not isinstance(argument.get(flag, False), bool):
                        raise TableError(f"`{flag}` in {self.path} is {argument[flag]!r}. Write true or false.")
            elif name not in _OTHER_STEPS:
                raise Unsupported(f"{self.path} uses the transformation `{name}`", "Remove it")
            elif name in ("take", "skip") and (type(argument) is not int or argument < 0):
                raise TableError(
                    f"`{name}` in {self.path} is {argument!r}. Give it a whole number, as in `{name}: 10`."
                )

    def files(self) -> list[str]:
        """In the order of `paths`, and sorted within each entry."""
        return [file for entry in self._paths for file in self._files_of(entry)]

    def _files_of(self, entry: Any) -> list[str]:
        if not isinstance(entry, dict) or len(entry) != 1 or not set(entry) <= {"file", "folder", "pattern"}:
            raise TableError(f"{self.path} has the path {entry!r}. Start each with `file:`, `folder:` or `pattern:`.")
        ((kind, written),) = entry.items()
        place = re.sub("^file://", "", str(written)).replace("\\", "/")
        if re.match(r"\w+://", place):
            # The query of a URL may hold a signature.
            url = place.split("?")[0]
            raise Unsupported(f"{self.path} names the remote path {url}", "Put the data beside the MLTable file")
        matches = [os.path.join(self.folder, place)]
        if kind == "pattern" or not os.path.exists(matches[0]):
            matches = glob.glob(os.path.join(glob.escape(self.folder), place), recursive=True)
        found: set[str] = set()
        for match in map(os.path.normpath, matches):
            if not os.path.isdir(match):
                found.add(match)
            elif kind != "pattern":
                found.update(file for file in files_under(match) if not is_hidden(file, match))
        found.discard(self.path)
        if not found:
            beside = ", ".join(sorted(os.listdir(self.folder))[:10])
            raise TableError(
                f"`{kind}: {written}` in {self.path} matches no file. Give a path within the MLTable's folder, which"
                f" holds: {beside}."
            )
        return sorted(found)

    def _step(self, entry: Any) -> Step:
        if isinstance(entry, str):
            entry = {entry: None}
        if not isinstance(entry, dict) or len(entry) != 1:
            raise TableError(
                f"{self.path} has the transformation {entry!r}. Give each entry one name, and indent its options"
                " further than that name."
            )
        ((name, argument),) = entry.items()
        if name in _OPTIONS and not isinstance(argument or {}, dict):
            raise TableError(f"`{name}` in {self.path} is {argument!r}. Write its options as `name: value` lines.")
        return Step(str(name), (argument or {}) if name in _OPTIONS else argument)


def files_under(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise TableError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")

    walk = os.walk(folder, onerror=fail, followlinks=True)
    return sorted(os.path.join(parent, name) for parent, _, names in walk for name in names)


def is_hidden(file: str, folder: str) -> bool:
    """What file managers, Office and Spark leave beside the data."""
    return any(
        part.startswith((".", "~$", "_committed_", "_started_"))
        or part in ("__MACOSX", "_SUCCESS", "_metadata", "_common_metadata", "_temporary", "Thumbs.db", "desktop.ini")
        for part in os.path.relpath(file, folder).split(os.sep)
    )
