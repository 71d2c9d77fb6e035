"""What the scheduler has. Each field of the command line's JSON is an attribute."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from ._errors import ValidationError


class Record:
    name: str

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.__dict__.update(fields)

    @property
    def creation_context(self) -> SimpleNamespace:
        fields = vars(self)
        at = fields.get("created_at")
        created_at = at and datetime.fromisoformat(at.replace("Z", "+00:00"))
        return SimpleNamespace(created_at=created_at, created_by=fields.get("owner"))

    def as_dict(self) -> dict[str, Any]:
        return copy.deepcopy({key: value for key, value in vars(self).items() if not key.startswith("_")})

    def __repr__(self) -> str:
        shown = [key for key in ("name", "version", "type", "status") if key in vars(self)]
        return f"{type(self).__name__}({', '.join(f'{key}={getattr(self, key)!r}' for key in shown)})"


class _Editable(Record):
    """Change its attributes, and give it to `begin_create_or_update`."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._as_read = self.as_dict()

    def changes(self) -> dict[str, Any]:
        return _difference(self._as_read, self.as_dict())


class Compute(_Editable):
    type: str
    size: str | None
    min_instances: int | None
    max_instances: int | None
    idle_time_before_scale_down: int | None
    tier: str | None
    description: str | None
    tags: dict[str, str]
    provisioning_state: str
    node_count: int
    node_counts: dict[str, int]
    resizing: bool
    queued_runs: int
    provider_error: str | None


class Deployment(_Editable):
    endpoint_name: str
    provisioning_state: str
    reason: str | None
    instance_count: int
    replicas: list[dict[str, Any]] | None


class Endpoint(Record):
    """Change its attributes, and give it to `begin_create_or_update`."""

    scoring_uri: str | None
    auth_mode: str
    traffic: dict[str, int]
    mirror_traffic: dict[str, int]
    # Of a batch endpoint. It has `deployment_name`.
    defaults: Any

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._as_read = copy.deepcopy(fields)
        if "defaults" in fields:
            self.defaults = SimpleNamespace(**fields["defaults"])

    def as_file(self) -> dict[str, Any]:
        kept = ("name", "description", "tags", "auth_mode", "compute", "traffic", "mirror_traffic", "defaults")
        file = {key: value for key, value in self.as_dict().items() if key in kept}
        for key in file.keys() & {"traffic", "mirror_traffic"}:
            # In a file, no shares at all would leave them as they are.
            file[key] = {**dict.fromkeys(self._as_read[key], 0), **(file[key] or {})}
        if isinstance(file.get("defaults"), SimpleNamespace):
            file["defaults"] = vars(file["defaults"])
        return file


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    changed = [(key, old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)]
    if removed := [key for key in old if key not in new]:
        raise ValidationError(f"`{removed[0]}` cannot be removed this way", "give the whole as a dictionary")
    return {key: _difference(a, b) if isinstance(a, dict) and isinstance(b, dict) else b for key, a, b in changed}


class Datastore(Record):
    type: str
    location: str | None


class Asset(Record):
    version: str
    id: str
    description: str | None
    tags: dict[str, str]
    labels: list[str]
    archived: bool
    type: str
    # Of data and models. What was uploaded has its id here, which works wherever a path does.
    path: str

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        # Lists give the latest version of each name, and Azure's SDK calls it this there.
        self.latest_version = self.version
        if "content_hash" in fields:
            self.path = self.id if fields["content_hash"] else fields["path"]


class RegisteredEnvironment(Asset, str):
    """It is also the text `azureml:NAME:VERSION`, which is how Azure's builders can take it as `environment`."""

    image: str | None
    conda_file: dict[str, Any] | None

    def __new__(cls, fields: Mapping[str, Any]) -> RegisteredEnvironment:
        return str.__new__(cls, fields["id"])

    def __getnewargs__(self) -> tuple[Any]:
        return (self.as_dict(),)


class Component(Asset):
    """Call it inside `@pipeline` to make a step."""

    def __call__(self, **inputs: Any) -> Any:
        from ._azure import component_stub

        return component_stub(self.as_dict())(**inputs)
