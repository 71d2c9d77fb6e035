"""Turns a file into text, or says what it is instead."""

from __future__ import annotations

import codecs
import re

from .errors import TableError, warn

_NOT_TEXT = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` and submit again",
    b"PK\x03\x04": "is an Excel workbook (xlsx) or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook (xls). Save the sheet as CSV",
    b"\x1f\x8b": "is compressed with gzip. Unpack it",
    b"PAR1\x15": "is a parquet file. Read it with `read_parquet`",
    b"<!doctype html": "is a web page. Download the raw data instead",
    b"<!DOCTYPE html": "is a web page. Download the raw data instead",
}
# The mark of UTF-32 starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_AZURE_NAMES = {"utf8bom": "utf-8", "iso88591": "latin-1", "windows1252": "cp1252"}


def read_bytes(path: str, count: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def refuse_other_formats(path: str, data: bytes) -> None:
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise TableError(f"{path} {what}.")


def read_text(path: str, declared: str = "utf8") -> str:
    data = read_bytes(path)
    refuse_other_formats(path, data)
    try:
        encoding = codecs.lookup(_AZURE_NAMES.get(declared.lower(), declared)).name
    except LookupError:
        raise TableError(f"The encoding `{declared}` given for {path} is unknown. Use utf8 or windows1252.") from None
    try:
        text = _decode(path, data, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"Line {line} of {path} is not valid {error.encoding}. Save the file as UTF-8, or give its `encoding` in an"
            " MLTable."
        ) from None
    if "\0" in text:
        raise TableError(f"{path} holds NUL bytes, so it is binary or damaged. Save it again as UTF-8 text.")
    # DOS ended files with Ctrl-Z, and `copy a+b` still does.
    return text.rstrip("\x1a")


def _decode(path: str, data: bytes, declared: str) -> str:
    """The bytes outrank the declaration, because `encoding: ascii` is copied from examples without thought."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2] and declared != "utf-32":
        return data.decode("utf-16-le" if data[0] else "utf-16-be")
    if declared in ("utf-16", "utf-32") and b"\0" in data:
        return data.decode(declared)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        if declared not in ("ascii", "utf-8", "utf-16", "utf-32"):
            return data.decode(declared)
        # Whole words outside ASCII belong to another script, and UTF-8 sequences to a file of mixed encodings.
        if re.search(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}", data):
            raise
    text = data.decode("cp1252")
    warn(f"{path} is not UTF-8 and was read as Windows-1252. If that is wrong, save it as UTF-8.")
    return text
