"""The job's own experiment, as `run.experiment` gives it."""

from __future__ import annotations

import os

from .._runyard.unserved import PartlyServed, placeholders, refuse
from .workspace import Workspace

__getattr__ = placeholders(__name__)


class Experiment(PartlyServed):
    id: str
    name: str
    workspace: Workspace

    def __init__(self, *args: object, **kwargs: object) -> None:
        refuse("Experiment(...)")

    @classmethod
    def _of_job(cls) -> Experiment:
        experiment = cls.__new__(cls)
        experiment.id = os.environ.get("MLFLOW_EXPERIMENT_ID", "")
        experiment.name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "")
        experiment.workspace = Workspace._of_job()
        return experiment
