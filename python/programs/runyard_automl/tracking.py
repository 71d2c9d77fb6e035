"""Records a run's results with MLflow."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag


def record(name: str, metrics: Mapping[str, float], parameters: Mapping[str, object]) -> None:
    """In one call, so that a run has all of its results or none."""
    now = int(time.time() * 1000)
    MlflowClient().log_batch(
        os.environ["MLFLOW_RUN_ID"],
        [Metric(key, value, now, 0) for key, value in metrics.items()],
        [Param(key, str(value)) for key, value in parameters.items()],
        [RunTag("mlflow.runName", name)],
        synchronous=True,
    )
