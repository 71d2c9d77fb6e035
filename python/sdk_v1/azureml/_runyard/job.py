"""The job that this process belongs to."""

from __future__ import annotations

import functools
from typing import Any

from .artifacts import Artifacts
from .metrics import Metrics
from .rest import Server, setting


class Job:
    def __init__(self) -> None:
        # Not MLFLOW_RUN_ID, which the mlflow client removes from the environment.
        self.run_id = setting("AZUREML_RUN_ID")
        self.server = Server()
        run = self.fetch()
        self.display_name: str = run["info"].get("run_name", self.run_id)
        self.metrics = Metrics(self.server, self.run_id, run.get("data", {}).get("metrics", []))
        self.artifacts = Artifacts(self.server, run["info"]["artifact_uri"])

    def fetch(self) -> Any:
        return self.server.get("runs/get", run_id=self.run_id)["run"]


@functools.lru_cache(maxsize=None)
def current_job() -> Job:
    return Job()
