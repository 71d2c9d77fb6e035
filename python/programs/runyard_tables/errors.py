"""How the reader tells the user about a table."""

from __future__ import annotations

import importlib
from typing import Any


class TableError(Exception):
    """The message names the cause and the remedy."""


class Unsupported(TableError):
    """A valid MLTable that only the `mltable` package can read."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(
            f"{cause}, which Runyard's reader does not support. {remedy}, or add `mltable` to the job's environment."
        )
        self.cause = cause
        self.remedy = remedy


def require(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TableError(f"{purpose} needs {package} ({error}). Add `{package}` to the job's environment.") from None
