"""Reads MLTables and data files. Importing this needs neither pandas nor PyYAML."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import TableError, require

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["TableError", "read_table"]


def read_table(path: str) -> DataFrame:
    """Reads an MLTable folder, a folder of data files, or one csv, tsv, parquet or jsonl file.

    A column of a text file becomes numbers, booleans or timestamps if all its values are such, and otherwise has the
    dtype `object` in every version of pandas. Rows are numbered from 0.
    """
    require("pandas", "pandas", f"Reading the table {path}")
    from .table import read

    return read(str(path))
