"""The job's own workspace, as `run.experiment.workspace` gives it."""

from __future__ import annotations

import os

from .._runyard.rest import setting
from .._runyard.unserved import PartlyServed, placeholders, refuse

__getattr__ = placeholders(__name__)


class Workspace(PartlyServed):
    name: str

    def __init__(self, *args: object, **kwargs: object) -> None:
        refuse("Workspace(...)")

    @classmethod
    def _of_job(cls) -> Workspace:
        workspace = cls.__new__(cls)
        workspace.name = os.environ.get("AZUREML_ARM_WORKSPACE_NAME", "")
        return workspace

    def get_mlflow_tracking_uri(self) -> str:
        return setting("MLFLOW_TRACKING_URI")
