"""The job's own run. Every call is sent before it returns. Descriptions are dropped: MLflow has no place for them."""

from __future__ import annotations

import _thread
import functools
import io
import os
import posixpath
import signal
import sys
import threading
from pathlib import Path
from typing import IO, Any, Mapping, NoReturn, Sequence

from .._runyard.artifacts import LocalPath, is_contained, local_files
from .._runyard.datasets import Datasets
from .._runyard.job import current_job
from .._runyard.rest import from_pairs
from .._runyard.unserved import PartlyServed, placeholders, refuse
from .experiment import Experiment
from .model import Model

__getattr__ = placeholders(__name__)


class Run(PartlyServed):
    def __init__(self, experiment: Experiment, run_id: str, outputs: object = None, **kwargs: object) -> None:
        self._job = current_job()
        if run_id != self._job.run_id:
            refuse("Any Run but the job's own")
        self._uploaded: set[str] = set()
        self.id = run_id
        self.experiment = experiment
        self.input_datasets = Datasets("input")
        self.output_datasets = Datasets("output")

    @classmethod
    def get_context(cls, allow_offline: bool = True, used_for_context_manager: bool = False, **kwargs: object) -> Run:
        """Never an offline run, which would lose the results without a word."""
        return _own_run()

    @property
    def display_name(self) -> str:
        return self._job.display_name

    def log(self, name: str, value: object, description: str = "", step: int | None = None) -> None:
        self._job.metrics.log(name, value, step)

    def log_list(self, name: str, value: object, description: str = "") -> None:
        self._job.metrics.log_list(name, value)

    def log_row(self, name: str, description: str | None = None, **kwargs: object) -> None:
        self._job.metrics.log_table(name, {column: [cell] for column, cell in kwargs.items()})

    def log_table(self, name: str, value: Mapping[str, object], description: str = "") -> None:
        self._job.metrics.log_table(name, value)

    def log_image(self, name: str, path: LocalPath | None = None, plot: Any = None, description: str = "") -> None:
        if (path is None) == (plot is None):
            raise ValueError("log_image needs either `path` or `plot`")
        artifacts = self._job.artifacts
        if path is not None:
            artifacts.upload_file(artifacts.fresh_image_name(name, Path(path).suffix), path)
        else:
            image = io.BytesIO()
            plot.savefig(image, format="png")
            image.seek(0)
            artifacts.upload_stream(artifacts.fresh_image_name(name, ".png"), image)

    def get_metrics(
        self, name: str | None = None, recursive: bool = False, run_type: object = None, populate: bool = False
    ) -> dict[str, float | list[float]]:
        if recursive:
            refuse("Run.get_metrics(recursive=True)")
        return self._job.metrics.history(name)

    def tag(self, key: str, value: object = None) -> None:
        self.set_tags({key: value})

    def set_tags(self, tags: Mapping[str, object]) -> None:
        self._job.metrics.set_tags(tags)

    def get_tags(self) -> dict[str, str]:
        return from_pairs(self._job.fetch().get("data", {}).get("tags", []))

    tags = property(get_tags)

    def add_properties(self, properties: Mapping[str, object]) -> None:
        self.set_tags(properties)

    def upload_file(self, name: str, path_or_stream: LocalPath | IO[Any], datastore_name: object = None) -> None:
        if isinstance(path_or_stream, (str, os.PathLike)):
            self._job.artifacts.upload_file(name, path_or_stream)
        else:
            self._job.artifacts.upload_stream(name, path_or_stream)
        self._uploaded.add(posixpath.normpath(name))

    def upload_files(
        self,
        names: Sequence[str],
        paths: Sequence[LocalPath],
        return_artifacts: bool = False,
        timeout_seconds: object = None,
        datastore_name: object = None,
    ) -> None:
        if return_artifacts:
            refuse("Run.upload_files(return_artifacts=True)")
        if len(names) != len(paths):
            raise ValueError(f"upload_files got {len(names)} names for {len(paths)} paths")
        for name, path in zip(names, paths):
            self.upload_file(name, path)

    def upload_folder(self, name: str, path: LocalPath, datastore_name: object = None) -> None:
        self._uploaded.update(self._job.artifacts.upload(name, path))

    def get_file_names(self) -> list[str]:
        return self._job.artifacts.names()

    def register_model(
        self,
        model_name: str,
        model_path: LocalPath | None = None,
        tags: Mapping[str, object] | None = None,
        properties: Mapping[str, object] | None = None,
        model_framework: str | None = None,
        model_framework_version: str | None = None,
        description: str | None = None,
        *unused: object,
        **also_unused: object,
    ) -> Model:
        """`model_path` names files of the run, or local ones: ./outputs is not uploaded until the job ends."""
        path = posixpath.normpath(model_name if model_path is None else model_path)
        framework = (model_framework, model_framework_version)
        if not is_contained(path) or self._has_stale_files(path):
            return Model.register(None, path, model_name, tags, properties, description, None, *framework)
        if not self._was_uploaded(path):
            uploaded = os.path.exists(path) and self._job.artifacts.upload(path, path)
            if not uploaded and not self._job.artifacts.exists(path):
                raise FileNotFoundError(f"the model_path {path!r} names no files, on disk or among those of the run")
        return Model._create(model_name, path, tags, properties, description, *framework)

    def _was_uploaded(self, path: str) -> bool:
        """What the script uploaded under a name wins over a local file that happens to have it."""
        if path.split("/")[0] == "outputs" and os.path.exists(path):
            return False
        return any(f"{name}/".startswith(f"{path}/") for name in self._uploaded)

    def _has_stale_files(self, path: str) -> bool:
        """Whether the run holds files under a local folder's name that the folder no longer has."""
        if not os.path.isdir(path) or self._was_uploaded(path):
            return False
        current = {str(file) for file in local_files(Path(path))}
        return bool(current) and not (current | self._uploaded).issuperset(self._job.artifacts.names_under(path))

    def flush(self, timeout_seconds: float = 300) -> None:
        """Nothing is buffered."""

    def complete(self) -> None:
        """The exit code alone sets the job's status."""

    def fail(self, error_details: object = None, error_code: object = None) -> NoReturn:
        """Ends the script, since only its exit code can fail the job."""
        print(f"Run.fail: {error_details or error_code or 'no reason given'}", file=sys.stderr)
        if threading.current_thread() is not threading.main_thread():
            # A script that a shell has put in the background ignores SIGINT.
            if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(1)
            _thread.interrupt_main()
        sys.exit(1)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *error: object) -> None:
        self.complete()


@functools.lru_cache(maxsize=None)
def _own_run() -> Run:
    return Run(Experiment._of_job(), current_job().run_id)
