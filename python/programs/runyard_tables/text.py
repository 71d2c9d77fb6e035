"""Turns a file into text, or says what it is instead."""

from __future__ import annotations

from pathlib import Path

from .errors import TableError

_NOT_TEXT = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` and submit again",
    b"PK\x03\x04": "is an Excel workbook (xlsx) or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook (xls). Save the sheet as CSV",
    b"\x1f\x8b": "is compressed with gzip. Unpack it",
    b"PAR1\x15": "is a parquet file. Read it with `read_parquet`",
    b"<!doctype html": "is a web page. Download the raw data instead",
    b"<!DOCTYPE html": "is a web page. Download the raw data instead",
}
# An MLTable's names for encodings, where Python has another. The mltable package reads `ascii` as UTF-8 too.
_CODECS = {"utf8 bom": "utf8", "ascii": "utf8", "iso88591": "latin-1", "windows1252": "cp1252"}
_ENCODING_REMEDY = "Save it as UTF-8, or give its `encoding` in an MLTable, such as windows1252 or utf16."


def first_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(64)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def refuse_other_formats(path: str) -> None:
    start = first_bytes(path)
    for signature, what in _NOT_TEXT.items():
        if start.startswith(signature):
            raise TableError(f"{path} {what}.")


def read_text(path: str, encoding: str = "utf8") -> str:
    """Without byte order marks, and with every line ending as a line feed."""
    refuse_other_formats(path)
    try:
        text = Path(path).read_text(_CODECS.get(encoding.lower(), encoding)).lstrip("\ufeff")
    except LookupError:
        raise TableError(f"The encoding `{encoding}` given for {path} is unknown. Use utf8 or windows1252.") from None
    except UnicodeError as error:
        raise TableError(f"{path} is not in the encoding {encoding} ({error}). {_ENCODING_REMEDY}") from None
    if "\0" in text:
        raise TableError(f"{path} holds NUL bytes, so it is not {encoding} text. {_ENCODING_REMEDY}")
    # The byte order mark of UTF-8, as Latin-1 and Windows-1252 decode it.
    if text.startswith("ï»¿"):
        raise TableError(f"{path} starts with UTF-8's byte order mark, so it is not {encoding}. Set `encoding: utf8`.")
    # Files that were joined with `cat` each keep their own.
    return text.replace("\n\ufeff", "\n")
