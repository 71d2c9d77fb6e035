"""Model versions, as MLflow's JSON."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path
from typing import Any, Mapping

from .artifacts import LocalPath, files_under, location_of
from .job import Job
from .rest import Server, TrackingError, pairs


def create(job: Job, name: str, artifact: str, tags: Mapping[str, object], description: str | None) -> Any:
    try:
        job.server.post("registered-models/create", name=name)
    except TrackingError as error:
        if error.code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"runs:/{job.run_id}/{artifact}"
    fields = {"source": source, "run_id": job.run_id, "tags": pairs(tags), "description": description or ""}
    return job.server.post("model-versions/create", name=name, **fields)["model_version"]


def find(server: Server, name: str, version: int | str | None) -> Any:
    if version is not None:
        return server.get("model-versions/get", name=name, version=version)["model_version"]
    latest = server.post("registered-models/get-latest-versions", name=name).get("model_versions")
    if not latest:
        raise TrackingError(f"the model {name!r} has no versions", "RESOURCE_DOES_NOT_EXIST")
    return max(latest, key=lambda found: int(found["version"]))


def download(server: Server, name: str, version: int | str, folder: LocalPath, overwrite: bool) -> str:
    """Returns the path of the model's file or folder, which keeps its own name."""
    location = _location(server, server.get("model-versions/get-download-uri", name=name, version=version))
    target = Path(folder, posixpath.basename(location))
    files = {f"{location}/{file}": target / file for file in files_under(server, location)} or {location: target}
    for path in files.values():
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists already; pass exist_ok=True to replace it")
    for source, path in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes of the job may be reading or fetching the same model.
        partial = f"{path}.{os.getpid()}.partial"
        server.download(source, partial)
        os.replace(partial, path)
    return str(target)


def _location(server: Server, reply: Any) -> str:
    uri = reply["artifact_uri"]
    if uri.startswith("runs:/"):
        run_id, _, path = uri[len("runs:/") :].partition("/")
        uri = f"{server.get('runs/get', run_id=run_id)['run']['info']['artifact_uri']}/{path}"
    return location_of(uri)
