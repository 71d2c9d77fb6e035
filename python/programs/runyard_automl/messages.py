"""What the user is told about their data and settings."""

from __future__ import annotations

from collections.abc import Iterable


class InputError(Exception):
    """The job cannot go on with this data or these settings. The message gives the cause and the remedy."""


class Notices:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, text: str) -> None:
        line = one_line(text)
        if line not in self.lines:
            self.lines.append(line)
            print(f"Notice: {line}", flush=True)


def one_line(text: str) -> str:
    return " ".join(text.splitlines())


def listed(names: Iterable[object], most: int = 10) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def require_column(columns: Iterable[str], name: str, key: str, source: str) -> None:
    names = list(columns)
    if name not in names:
        raise InputError(f"`{key}` names `{name}`, which `{source}` lacks. Its columns are {listed(names, 200)}.")
