"""`MLClient`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _azure
from ._endpoints import BatchDeployments, BatchEndpoints, OnlineDeployments, OnlineEndpoints
from ._errors import ValidationError
from ._operations import Assets, AssetsWithFiles, Computes, Datastores, Jobs, Workspaces
from ._poller import Poller, finished
from ._program import Program
from ._records import Asset, Component, Compute, Deployment, Endpoint, RegisteredEnvironment
from ._sources import Given, source_of

# By the classes of azure-ai-ml.
_KINDS = {
    **{name: name.lower() for name in ("Job", "Compute", "Environment", "Data", "Model", "Component", "Datastore")},
    "OnlineEndpoint": "online_endpoint",
    "BatchEndpoint": "batch_endpoint",
    "OnlineDeployment": "online_deployment",
    "Deployment": "batch_deployment",
}


class MLClient:
    """It talks to the scheduler that the command line does. What only Azure needs is accepted and ignored."""

    def __init__(
        self,
        credential: object = None,
        subscription_id: str | None = None,
        resource_group_name: str | None = None,
        workspace_name: str | None = None,
        registry_name: str | None = None,
        **ignored: object,
    ) -> None:
        if registry_name:
            raise ValidationError("Azure's registries cannot be reached", "register the assets in a workspace")
        self.subscription_id, self.resource_group_name = subscription_id, resource_group_name
        self._program = program = Program(workspace_name)
        self.jobs = Jobs(program)
        self.compute = Computes(program)
        self.environments = Assets(program, "environment", RegisteredEnvironment)
        self.data = AssetsWithFiles(program, "data", Asset)
        self.models = AssetsWithFiles(program, "model", Asset)
        self.components = Assets(program, "component", Component)
        self.datastores = Datastores(program)
        self.workspaces = Workspaces(program)
        self.online_endpoints = OnlineEndpoints(program)
        self.online_deployments = OnlineDeployments(program)
        self.batch_endpoints = BatchEndpoints(program)
        self.batch_deployments = BatchDeployments(program)

    @classmethod
    def from_config(
        cls,
        credential: object = None,
        *,
        path: str | os.PathLike[str] | None = None,
        file_name: str | None = None,
        **ignored: object,
    ) -> MLClient:
        """For the workspace that Azure's `config.json` names, or with no such file the command line's."""
        return cls(workspace_name=configured_workspace(path, file_name))

    @property
    def workspace_name(self) -> str:
        return self._program.workspace or self.workspaces.get().name

    def create_or_update(self, entity: Given | Compute | Endpoint | Deployment, **options: Any) -> Any:
        """Submits a job, or creates anything else."""
        return self.begin_create_or_update(entity, **options).result()

    def begin_create_or_update(self, entity: Given | Compute | Endpoint | Deployment, **options: Any) -> Poller[Any]:
        starters: dict[str, Callable[..., Poller[Any]]] = {
            "compute": self.compute.begin_create_or_update,
            "online_endpoint": self.online_endpoints.begin_create_or_update,
            "online_deployment": self.online_deployments.begin_create_or_update,
            "batch_endpoint": self.batch_endpoints.begin_create_or_update,
            "batch_deployment": self.batch_deployments.begin_create_or_update,
        }
        creators: dict[str, Callable[..., Any]] = {
            "job": self.jobs.create_or_update,
            "environment": self.environments.create_or_update,
            "data": self.data.create_or_update,
            "model": self.models.create_or_update,
            "component": self.components.create_or_update,
            "datastore": self.datastores.create_or_update,
        }
        if (kind := self._kind_of(entity)) in starters:
            return starters[kind](entity, **options)
        if kind not in creators:
            raise ValidationError(f"this client cannot create a {kind}", "see `runyard --help`")
        return finished(creators[kind](entity, **options))

    def _kind_of(self, entity: Given | Compute | Endpoint | Deployment) -> str:
        if isinstance(entity, Compute):
            return "compute"
        if isinstance(entity, Endpoint):
            return "online_endpoint" if entity.scoring_uri else "batch_endpoint"
        if isinstance(entity, Deployment):
            return "batch_deployment" if entity.replicas is None else "online_deployment"
        if _azure.is_entity(entity):
            classes = [kind.__name__ for kind in type(entity).__mro__]
            return next((_KINDS[name] for name in classes if name in _KINDS), classes[0])
        return str(self._program.call("validate", source_of(entity), no_paths=True)["kind"])

    def __repr__(self) -> str:
        return f"MLClient(workspace_name={self._program.workspace!r})"


def configured_workspace(path: str | os.PathLike[str] | None, file_name: str | None = None) -> str | None:
    """Looks where Azure's SDKs do: in the folder and those above it. Other programs' config.json is passed over."""
    start = Path(path or ".").absolute()
    folders = [folder / inner for folder in (start, *start.parents) for inner in (".azureml", "aml_config", ".")]
    for file in [start] if start.is_file() else (folder / (file_name or "config.json") for folder in folders):
        try:
            return str(json.loads(file.read_bytes())["workspace_name"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            # A broken one must not send work to another workspace in silence.
            if file == start or (file.is_file() and b"workspace_name" in _readable_part(file)):
                hint = 'write it as {"workspace_name": "NAME"}'
                raise ValidationError(f"cannot read the workspace from {file}: {error!r}", hint) from None
    if path or file_name:
        raise ValidationError(f"there is no {file_name or 'config.json'} in or above {start}", "leave `path` out")
    return None


def _readable_part(file: Path) -> bytes:
    return file.read_bytes() if os.access(file, os.R_OK) else b""
