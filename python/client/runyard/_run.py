"""A run, and what can be done with one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ._errors import JobFailedError
from ._live_view import finish_views, show
from ._program import Program
from ._records import Record


class Run(Record):
    """Its attributes are as they were when it was last read. In a notebook it shows itself as a live view."""

    display_name: str
    type: str
    status: str
    reason: str
    exit_code: int | None
    compute: str
    experiment_name: str | None
    workspace: str
    parent_job_name: str | None
    best_child: str | None
    parameters: dict[str, str]
    tags: dict[str, str]
    warnings: list[str]
    attempts: list[dict[str, Any]]
    ended_at: str | None

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._program = Program(self.workspace)

    @property
    def studio_url(self) -> str:
        """Its page. The link signs nobody in, so it is safe in a notebook that is shared."""
        return f"{self._program.call('workspace show')['studio_url']}/runs/{self.name}"

    @property
    def services(self) -> dict[str, SimpleNamespace]:
        return {"Studio": SimpleNamespace(endpoint=self.studio_url)}

    @property
    def properties(self) -> dict[str, str]:
        return {**vars(self)["properties"], **({"best_child_run_id": self.best_child} if self.best_child else {})}

    @property
    def outputs(self) -> dict[str, Record]:
        """An output's `path` can be another job's input."""
        own = f"azureml://jobs/{self.name}/outputs"
        declared = (vars(self)["outputs"] or {}).items()
        return {name: Record({**it, "name": name, "path": it["path"] or f"{own}/{name}"}) for name, it in declared}

    def refresh(self) -> Run:
        self.__dict__.update(self._program.call("job show", name=self.name))
        return self

    def wait(self, timeout: float | None = None, *, show_output: bool = False, raise_on_error: bool = True) -> Run:
        """Returns once it has ended, through any restart of the scheduler. Interrupting this leaves it running."""
        command, take = ("job stream", sys.stdout.write) if show_output else ("job wait", len)
        self._program.stream(command, take, seconds=timeout, name=self.name)
        self.refresh()
        finish_views(self)
        if self.status != "Completed" and raise_on_error:
            hint = f"its log is in `runyard job logs -n {self.name}`"
            raise JobFailedError(f"{self.name} is {self.status}: {self.reason}", hint)
        return self

    def cancel(self) -> None:
        self.__dict__.update(self._program.call("job cancel", name=self.name))

    def get_metrics(self, name: str | None = None) -> dict[str, float | list[float]]:
        """A metric that was logged once is a number, and any other a list in the order of its steps."""
        found: dict[str, float | list[float]] = {}
        for key, points in self._program.call("job metrics", name=self.name).items():
            if name in (None, key):
                values = [float(point["value"]) for point in sorted(points, key=lambda point: point["step"])]
                found[key] = values[0] if len(values) == 1 else values
        return found

    def get_file_names(self) -> list[str]:
        return [file["path"] for file in self._program.call("job files", name=self.name)]

    def get_log(self) -> str:
        return self._program.text("job logs", name=self.name)

    def download(
        self,
        download_path: str | os.PathLike[str] = ".",
        *,
        output_name: str | None = None,
        all: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Writes the folders `artifacts`, `named-outputs` and `workdir`. `overwrite` replaces other files there."""
        self._program.call(
            "job download",
            name=self.name,
            download_path=download_path,
            output_name=output_name,
            all=all,
            overwrite=overwrite,
        )

    def _ipython_display_(self) -> None:
        show(self)
