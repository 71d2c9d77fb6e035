"""Values that are written in the paths of files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import datetime
from urllib.parse import unquote

from .errors import TableError

_DATE_PARTS = {"yyyy": "%Y", "MM": "%m", "dd": "%d", "HH": "%H", "mm": "%M", "ss": "%S"}
_DATE_PART = re.compile("|".join(_DATE_PARTS))


class PartitionFormat:
    """Such as `{store}/{day:yyyy/MM/dd}/*.csv`, which describes the end of a path."""

    def __init__(self, options: Mapping[str, object]) -> None:
        """`options` are those of an MLTable's `extract_columns_from_partition_format`."""
        self._text = text = options.get("partition_format")
        self._ignores_errors = bool(options.get("ignore_error"))
        self._date_formats: list[str] = []
        self.names: list[str] = []
        pattern = "(?:^|/)"
        for index, part in enumerate(re.split(r"\{([^{}]+)\}", re.sub(r"^\.?/", "", str(text)))):
            if index % 2 == 0:
                pattern += re.escape(part).replace(r"\*\*/", "(?:.*/)?").replace(r"\*", "[^/]*")
                continue
            name, _, date = part.partition(":")
            self.names.append(name)
            self._date_formats.append(_DATE_PART.sub(lambda found: _DATE_PARTS[found.group()], date))
            digits = _DATE_PART.sub(lambda found: rf"\d{{{len(found.group())}}}", re.escape(date))
            pattern += f"({digits or '[^/]+'})"
        if not isinstance(text, str) or not self.names:
            raise TableError(
                f"The partition_format {text!r} names no column. Write it in quotes, as '{{store}}/*.csv'."
            )
        self._pattern = re.compile(pattern + "$")

    def values(self, file: str, folder: str) -> dict[str, object]:
        path = os.path.relpath(file, folder)
        match = self._pattern.search(path)
        try:
            if match:
                return {
                    name: datetime.strptime(value, form) if form else value
                    for name, form, value in zip(self.names, self._date_formats, match.groups())
                }
        except ValueError:
            pass
        if self._ignores_errors:
            return dict.fromkeys(self.names)
        raise TableError(
            f"{path} does not fit the partition_format `{self._text}`. Describe the path from the first key to the end"
            " of the file's name, or leave the file out of `paths`."
        )


def named_in_folders(file: str, folder: str) -> dict[str, object]:
    """The `key=value` folders in which Spark and pyarrow keep the columns that they partition by."""
    parts = (part.partition("=") for part in os.path.relpath(file, folder).split(os.sep)[:-1])
    return {
        key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, sign, value in parts
        if sign and key
    }
