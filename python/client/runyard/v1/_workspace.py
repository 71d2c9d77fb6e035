"""`Workspace`."""

from __future__ import annotations

import os

from .._client import MLClient, configured_workspace
from .._program import Program
from ._compute import ComputeTarget
from ._data import Dataset, Datastore
from ._environment import Environment


class Workspace:
    """What only Azure needs is accepted and ignored."""

    def __init__(
        self,
        subscription_id: str | None = None,
        resource_group: str | None = None,
        workspace_name: str | None = None,
        **ignored: object,
    ) -> None:
        self.subscription_id, self.resource_group, self.location = subscription_id, resource_group, None
        self._details = Program(workspace_name).call("workspace show")
        self.name: str = self._details["name"]
        self.client = MLClient(workspace_name=self.name)
        self._program = Program(self.name)

    @staticmethod
    def from_config(path: str | os.PathLike[str] | None = None, **ignored: object) -> Workspace:
        return Workspace(workspace_name=configured_workspace(path))

    @staticmethod
    def get(name: str, **ignored: object) -> Workspace:
        return Workspace(workspace_name=name)

    @property
    def compute_targets(self) -> dict[str, ComputeTarget]:
        return {target.name: target for target in ComputeTarget.list(self)}

    @property
    def environments(self) -> dict[str, Environment]:
        return Environment.list(self)

    @property
    def datasets(self) -> dict[str, Dataset]:
        return Dataset.get_all(self)

    @property
    def datastores(self) -> dict[str, Datastore]:
        return {datastore.name: Datastore(self, datastore.name) for datastore in self.client.datastores.list()}

    def get_default_datastore(self) -> Datastore:
        return Datastore(self)

    def get_mlflow_tracking_uri(self) -> str:
        return str(self._details["mlflow_tracking_uri"])

    def __repr__(self) -> str:
        return f"Workspace(name={self.name!r})"
