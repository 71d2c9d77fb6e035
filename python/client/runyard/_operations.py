"""The operations of `MLClient`, with the names and the arguments that azure-ai-ml gives them."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from . import _azure
from ._errors import ResourceNotFoundError, ValidationError
from ._poller import Poller, finished
from ._program import Program
from ._records import Asset, Compute, Datastore, Record
from ._run import Run
from ._sources import Given, source_of

A = TypeVar("A", bound=Asset)


def _view_flags(list_view_type: object) -> dict[str, bool]:
    view = getattr(list_view_type, "value", list_view_type)
    return {"include_archived": view == "All", "archived_only": view == "ArchivedOnly"}


def assignments(changes: Mapping[str, object], within: str = "") -> list[str]:
    """For `--set`, which takes single values."""
    found = []
    for key, value in changes.items():
        if "." in key or isinstance(value, list):
            raise ValidationError(f"`{within}{key}` cannot be set this way", "put it in a file or a dictionary")
        text = "null" if value is None else value
        found += assignments(value, f"{within}{key}.") if isinstance(value, Mapping) else [f"{within}{key}={text}"]
    return found


class Operations:
    def __init__(self, program: Program) -> None:
        self._program = program


class Jobs(Operations):
    def create_or_update(
        self,
        job: Given,
        *,
        description: str | None = None,
        compute: str | None = None,
        tags: Mapping[str, str] | None = None,
        experiment_name: str | None = None,
        skip_validation: bool = False,
    ) -> Run:
        """Submits it. It is checked whatever `skip_validation` says."""
        given = {"description": description, "compute": compute, "tags": tags, "experiment_name": experiment_name}
        source, changes = source_of(job), {key: value for key, value in given.items() if value is not None}
        if isinstance(source, Mapping):
            return Run(self._program.call("job create", {**source, **changes}))
        return Run(self._program.call("job create", source, set=assignments(changes)))

    def validate(self, job: Given, *, raise_on_failure: bool = False) -> Record:
        """The result has `passed` and `error_messages`."""
        try:
            self._program.call("job validate", source_of(job))
        except (ValidationError, ResourceNotFoundError) as error:
            if raise_on_failure:
                raise
            return Record({"passed": False, "error_messages": {"*": str(error)}})
        return Record({"passed": True, "error_messages": {}})

    def get(self, name: str) -> Run:
        return Run(self._program.call("job show", name=name))

    def list(
        self, *, parent_job_name: str | None = None, list_view_type: object = None, max_results: int | None = None
    ) -> builtins.list[Run]:
        """Newest first."""
        flags = {"max_results": max_results, "all_results": max_results is None, **_view_flags(list_view_type)}
        return [Run(run) for run in self._program.call("job list", None, parent_job_name=parent_job_name, **flags)]

    def stream(self, name: str) -> None:
        """Prints its log until it ends, and raises `JobFailedError` unless it has completed."""
        self.get(name).wait(show_output=True)

    def download(
        self,
        name: str,
        *,
        download_path: str | os.PathLike[str] = ".",
        output_name: str | None = None,
        all: bool = False,
        overwrite: bool = False,
    ) -> None:
        self.get(name).download(download_path, output_name=output_name, all=all, overwrite=overwrite)

    def begin_cancel(self, name: str) -> Poller[Run]:
        run = Run(self._program.call("job cancel", name=name))
        return Poller(lambda timeout: run.wait(timeout, raise_on_error=False), lambda: bool(run.refresh().ended_at))

    def begin_delete(self, name: str) -> Poller[None]:
        return finished(self._program.call("job delete", name=name))

    def archive(self, name: str) -> None:
        self._program.call("job archive", name=name)

    def restore(self, name: str) -> None:
        self._program.call("job restore", name=name)


class Computes(Operations):
    def begin_create_or_update(self, compute: Given | Compute) -> Poller[Compute]:
        if isinstance(compute, Compute):
            changes = assignments(compute.changes())
            return finished(Compute(self._program.call("compute update", name=compute.name, set=changes)))
        return finished(Compute(self._program.call("compute create", source_of(compute))))

    begin_update = begin_create_or_update

    def begin_attach(self, compute: Given) -> Poller[Compute]:
        return finished(Compute(self._program.call("compute attach", source_of(compute))))

    def begin_delete(self, name: str, *, action: str = "Delete") -> Poller[None]:
        if action == "Detach":
            return finished(self._program.call("compute detach", name=name))
        return finished(self._program.call("compute delete", name=name, yes=True))

    def begin_start(self, name: str) -> Poller[Compute]:
        return finished(Compute(self._program.call("compute start", name=name)))

    def begin_stop(self, name: str) -> Poller[Compute]:
        return finished(Compute(self._program.call("compute stop", name=name)))

    def begin_restart(self, name: str) -> Poller[Compute]:
        return finished(Compute(self._program.call("compute restart", name=name)))

    def get(self, name: str) -> Compute:
        return Compute(self._program.call("compute show", name=name))

    def list(self, *, compute_type: str | None = None) -> builtins.list[Compute]:
        return [Compute(compute) for compute in self._program.call("compute list", type=compute_type)]

    def list_nodes(self, name: str) -> builtins.list[Record]:
        return [Record(node) for node in self._program.call("compute list-nodes", name=name)]

    def list_sizes(self, *, location: str | None = None, compute_type: str | None = None) -> builtins.list[Record]:
        return [Record(size) for size in self._program.call("compute list-sizes")]


class Assets(Operations, Generic[A]):
    def __init__(self, program: Program, noun: str, kind: type[A]) -> None:
        super().__init__(program)
        self._noun, self._kind = noun, kind

    def create_or_update(self, asset: Given | None = None, version: str | None = None, **named: Any) -> A:
        """Registers a version. Azure calls the first argument `environment`, `data`, `model` or `component`."""
        given = named[self._noun] if asset is None else asset
        source = source_of(_azure.as_component(given) if self._noun == "component" else given)
        return self._kind(self._program.call(f"{self._noun} create", source, version=version))

    def get(self, name: str, version: str | None = None, label: str | None = None) -> A:
        """With neither, the latest."""
        return self._kind(self._program.call(f"{self._noun} show", name=name, version=version, label=label))

    def list(self, name: str | None = None, *, list_view_type: object = None) -> builtins.list[A]:
        """The latest version of each, or every version of one."""
        listed = self._program.call(f"{self._noun} list", None, name=name, **_view_flags(list_view_type))
        return [self._kind(asset) for asset in listed]

    def archive(self, name: str, version: str | None = None, label: str | None = None) -> None:
        self._program.call(f"{self._noun} archive", name=name, version=version, label=label)

    def restore(self, name: str, version: str | None = None, label: str | None = None) -> None:
        self._program.call(f"{self._noun} restore", name=name, version=version, label=label)


class AssetsWithFiles(Assets[Asset]):
    def download(
        self,
        name: str,
        version: str | None = None,
        download_path: str | os.PathLike[str] = ".",
        *,
        overwrite: bool = False,
    ) -> None:
        """Into a folder with its name. `overwrite` replaces other files there."""
        command = f"{self._noun} download"
        self._program.call(command, name=name, version=version, download_path=download_path, overwrite=overwrite)


class Datastores(Operations):
    def create_or_update(self, datastore: Given) -> Datastore:
        return Datastore(self._program.call("datastore create", source_of(datastore)))

    def get(self, name: str) -> Datastore:
        return Datastore(self._program.call("datastore show", name=name))

    def get_default(self) -> Datastore:
        return self.get("workspaceblobstore")

    def list(self) -> builtins.list[Datastore]:
        return [Datastore(datastore) for datastore in self._program.call("datastore list")]

    def delete(self, name: str) -> None:
        self._program.call("datastore delete", name=name)


class Workspaces(Operations):
    def get(self, name: str | None = None) -> Record:
        """It has `mlflow_tracking_uri` and `studio_url`."""
        return Record({"location": None, "resource_group": None, **self._program.call("workspace show", name=name)})

    def list(self) -> builtins.list[Record]:
        return [Record(workspace) for workspace in self._program.call("workspace list")]
