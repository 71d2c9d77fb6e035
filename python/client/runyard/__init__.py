"""Runyard from Python. `MLClient` stands in for the client of azure-ai-ml, and `runyard.v1` for the older SDK."""

from __future__ import annotations

import importlib
from typing import Any

from ._client import MLClient
from ._errors import JobFailedError, ResourceExistsError, ResourceNotFoundError, RunyardError, ValidationError
from ._poller import Poller
from ._records import Asset, Component, Compute, Datastore, Deployment, Endpoint, Record, RegisteredEnvironment
from ._run import Run
from ._spark import ServerlessSpark

__all__ = [
    "Asset",
    "Component",
    "Compute",
    "Datastore",
    "Deployment",
    "Endpoint",
    "JobFailedError",
    "MLClient",
    "Poller",
    "Record",
    "RegisteredEnvironment",
    "ResourceExistsError",
    "ResourceNotFoundError",
    "Run",
    "RunyardError",
    "ServerlessSpark",
    "ValidationError",
]

_OF_THE_SDK = ("command", "automl", "dsl", "Input", "Output")
# unittest and IPython look for these in any module.
_HOOKS = ("load_tests", "load_ipython_extension")


def __getattr__(name: str) -> Any:
    """Lets `from azure.ai.ml import MLClient, command, Input` change by one word."""
    is_loader = name.startswith("load_") and name not in _HOOKS
    if name not in _OF_THE_SDK and not is_loader and not name.endswith("Distribution"):
        raise AttributeError(f"module 'runyard' has no attribute {name!r}")
    try:
        sdk = importlib.import_module("azure.ai.ml")
    except ImportError as error:
        raise ImportError(f"`{name}` is azure-ai-ml's: install that, or give a YAML file or a dictionary") from error
    return getattr(sdk, name, None) or importlib.import_module(f"azure.ai.ml.{name}")
