"""What can go wrong. Where Azure's SDK is installed, its `except` clauses catch these too."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    _AzureNotFound = Exception
    _AzureExists = Exception
else:
    try:
        from azure.core.exceptions import ResourceExistsError as _AzureExists
        from azure.core.exceptions import ResourceNotFoundError as _AzureNotFound
    except ImportError:
        _AzureNotFound = _AzureExists = Exception


class RunyardError(Exception):
    """`message` says what failed and why, and `hint` what to do."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class ValidationError(RunyardError, ValueError):
    """A bad job, file or argument."""


class ResourceNotFoundError(RunyardError, _AzureNotFound):
    pass


class ResourceExistsError(RunyardError, _AzureExists):
    pass


class JobFailedError(RunyardError):
    """A run that was waited for has failed, or was cancelled."""
