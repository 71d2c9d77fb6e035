"""Reads MLTables and data files. Importing this needs neither pandas nor PyYAML."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping

from .errors import TableError, require

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["TableError", "read_table"]


def read_table(path: str, types: Mapping[str, str] | None = None) -> DataFrame:
    """Reads an MLTable folder, a folder of data files, or one csv, tsv, parquet or jsonl file.

    A column of delimited text gets the type that the MLTable declares, or else the one in `types`, such as `string`
    or `float`, or else the one that all its values have. Text has the dtype `object` in every version of pandas.
    Rows are numbered from 0.
    """
    require("pandas", "pandas", f"Reading the table {path}")
    from .table import load

    return load(str(path)).typed(types or {})
