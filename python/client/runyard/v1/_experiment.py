"""Experiments and their runs."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._records import Asset
from .._run import Run as _Run
from ._configuration import ScriptRunConfig
from ._workspace import Workspace


class Experiment:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace, self.name = workspace, name

    def submit(self, config: ScriptRunConfig, tags: Mapping[str, str] | None = None) -> Run:
        job = {**config._as_job(), "experiment_name": self.name, "tags": tags}
        return Run(self, self.workspace._program.call("job create", job)["name"])

    def get_runs(self) -> Iterator[Run]:
        """Newest first."""
        return (Run(self, run.name) for run in self.workspace.client.jobs.list() if run.experiment_name == self.name)

    def __repr__(self) -> str:
        return f"Experiment(name={self.name!r})"


class Run(_Run):
    def __init__(self, experiment: Experiment, run_id: str) -> None:
        super().__init__(experiment.workspace._program.call("job show", name=run_id))
        self._experiment = experiment

    @property
    def experiment(self) -> Experiment:
        return self._experiment

    @property
    def id(self) -> str:
        return self.name

    def get_status(self) -> str:
        return self.refresh().status

    def get_portal_url(self) -> str:
        return self.studio_url

    def get_tags(self) -> dict[str, str]:
        return self.refresh().tags

    def get_properties(self) -> dict[str, str]:
        return self.refresh().properties

    def get_details(self) -> dict[str, Any]:
        return {**self.refresh().as_dict(), "runId": self.name, "target": self.compute}

    def wait_for_completion(
        self, show_output: bool = False, wait_post_processing: bool = False, raise_on_error: bool = True
    ) -> dict[str, Any]:
        self.wait(show_output=show_output, raise_on_error=raise_on_error)
        return self.get_details()

    def download_file(self, name: str, output_file_path: str | Path | None = None) -> None:
        target = Path(output_file_path or ".")
        target = target / os.path.basename(name) if target.is_dir() else target
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            self._program.call("job download", name=self.name, download_path=folder, only=name)
            shutil.move(next(file for file in Path(folder).rglob("*") if file.is_file()), target)

    def register_model(
        self,
        model_name: str,
        model_path: str | None = None,
        tags: Mapping[str, object] | None = None,
        properties: Mapping[str, object] | None = None,
        model_framework: str | None = None,
        model_framework_version: str | None = None,
        description: str | None = None,
    ) -> Asset:
        framework = {"model_framework": model_framework, "model_framework_version": model_framework_version}
        properties = {**{key: value for key, value in framework.items() if value}, **(properties or {})}
        path = f"runs:/{self.name}/{model_path or model_name}"
        file = {"name": model_name, "path": path, "tags": tags, "properties": properties, "description": description}
        return self._experiment.workspace.client.models.create_or_update(file)


class RunDetails:
    def __init__(self, run_instance: _Run) -> None:
        self._run = run_instance

    def show(self) -> None:
        self._run._ipython_display_()

    _ipython_display_ = show
