"""Datastores and data sets."""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import ValidationError
from .._records import Asset

if TYPE_CHECKING:
    from ._workspace import Workspace

# A last part such as `*` or `**/*`, and one such as `*.csv` or `**/*.csv`.
_WHOLE_FOLDER = re.compile(r"(^|/)(\*\*/)?\*{1,2}$")
_OF_ONE_TYPE = re.compile(r"(^|/)(\*\*/)?\*\.\w+$")
_BUILT_IN = "workspaceblobstore"


@dataclass(frozen=True)
class Datastore:
    workspace: Workspace
    name: str = _BUILT_IN

    @staticmethod
    def get(workspace: Workspace, datastore_name: str) -> Datastore:
        return Datastore(workspace, workspace.client.datastores.get(datastore_name).name)

    def path(self, path: str | None = None) -> Dataset:
        return Dataset.File.from_files((self, path or ""))

    def as_mount(self) -> Dataset:
        return self.path()

    as_download = as_mount

    def upload(
        self, src_dir: str | Path, target_path: str | None = None, overwrite: bool = False, show_progress: bool = True
    ) -> Dataset:
        self.workspace._program.call(
            "datastore upload", name=self.name, path=src_dir, target_path=target_path, overwrite=overwrite
        )
        return replace(self.path(target_path), type="uri_folder")

    def upload_files(
        self,
        files: Iterable[str | Path],
        relative_root: str | Path | None = None,
        target_path: str | None = None,
        overwrite: bool = False,
        show_progress: bool = True,
    ) -> Dataset:
        folders = {file: os.path.dirname(os.path.abspath(file)) for file in files}
        root = relative_root or os.path.commonpath(list(folders.values()))
        for file, folder in folders.items():
            target = posixpath.normpath(posixpath.join(target_path or "", os.path.relpath(folder, root)))
            self.upload(file, None if target == "." else target, overwrite)
        return replace(self.path(target_path), type="uri_folder")


def _read_delimited(file: Path, delimiter: str) -> Any:
    """Codes such as 007 stay text."""
    import pandas

    texts = pandas.read_csv(file, sep=delimiter, dtype=str)
    codes = {name: str for name, values in texts.items() if values.str.match(r"0\d", na=False).any()}
    return pandas.read_csv(file, sep=delimiter, dtype=codes)


class _Factory:
    @staticmethod
    def from_files(path: Any, validate: bool = True) -> Dataset:
        """`path` is `(datastore, "folder/*.csv")`, a URL, or a local path."""
        [place, *others] = path if isinstance(path, list) else [path]
        datastore, written = place if isinstance(place, tuple) else (None, os.fspath(place))
        folder = _WHOLE_FOLDER.sub("", written)
        is_chosen_by_scheduler = datastore and datastore.name == _BUILT_IN
        if others or "*" in (_OF_ONE_TYPE.sub("", folder) if is_chosen_by_scheduler else folder):
            raise ValidationError(
                f"{path} is more than one file or folder", "put the files into one folder, and name it"
            )
        if datastore or "://" in folder:
            is_file = "*" not in written and bool(posixpath.splitext(folder.partition("?")[0])[1])
            uri = f"azureml://datastores/{datastore.name}/paths/{folder.lstrip('/')}" if datastore else folder
        else:
            is_file, uri = os.path.isfile(folder), os.path.abspath(folder)
        return Dataset(type="uri_file" if is_file else "uri_folder", path=uri)

    from_delimited_files = from_parquet_files = from_json_lines_files = from_files


@dataclass(frozen=True)
class Dataset:
    """A job gets it as a path. In the script, `run.input_datasets[NAME]` is that path, and reads tables."""

    type: str
    path: str
    name: str | None = None
    version: str | None = None
    workspace: Workspace | None = None
    input_name: str | None = None

    File = Tabular = _Factory

    @staticmethod
    def get_by_name(workspace: Workspace, name: str, version: str | int = "latest") -> Dataset:
        return Dataset._of(workspace, workspace.client.data.get(name, None if version == "latest" else str(version)))

    @staticmethod
    def get_all(workspace: Workspace) -> dict[str, Dataset]:
        return {asset.name: Dataset._of(workspace, asset) for asset in workspace.client.data.list()}

    @staticmethod
    def _of(workspace: Workspace, asset: Asset) -> Dataset:
        return Dataset(asset.type, asset.id, asset.name, asset.version, workspace)

    def register(
        self,
        workspace: Workspace,
        name: str,
        description: str | None = None,
        tags: Mapping[str, str] | None = None,
        create_new_version: bool = False,
    ) -> Dataset:
        """Other content under a name that exists needs `create_new_version`."""
        present = None if create_new_version else Dataset.get_all(workspace).get(name)
        file = {"name": name, "type": self.type, "path": self.path, "description": description, "tags": tags}
        asset = workspace.client.data.create_or_update(file, present.version if present else None)
        return Dataset._of(workspace, asset)

    def as_named_input(self, name: str) -> Dataset:
        return replace(self, input_name=name)

    def as_mount(self) -> Dataset:
        return self

    as_download = as_mount

    def download(self, target_path: str | Path = ".", overwrite: bool = False) -> list[str]:
        """Into a folder with its name. Returns the files' paths."""
        if not (self.workspace and self.name):
            raise ValidationError("only a registered data set can be read here", "call `register` first")
        if not overwrite and Path(target_path, self.name).exists():
            raise ValidationError(f"{Path(target_path, self.name)} exists", "give `overwrite=True`")
        self.workspace.client.data.download(self.name, self.version, target_path, overwrite=overwrite)
        return sorted(str(file) for file in Path(target_path, self.name).absolute().rglob("*") if file.is_file())

    def to_pandas_dataframe(self) -> Any:
        import pandas

        readers = {
            ".csv": lambda file: _read_delimited(file, ","),
            ".tsv": lambda file: _read_delimited(file, "\t"),
            ".jsonl": lambda file: pandas.read_json(file, lines=True, dtype=False),
            ".parquet": pandas.read_parquet,
        }
        with tempfile.TemporaryDirectory() as folder:
            files, root = map(Path, self.download(folder)), Path(folder, str(self.name))
            # As in a job, without what Spark and notebooks put beside data.
            own = [file for file in files if not any(part[0] in "._" for part in file.relative_to(root).parts)]
            tables = [readers[file.suffix.lower()](file) for file in own if file.suffix.lower() in readers]
        if not tables or self.type == "mltable":
            raise ValidationError(f"{self.name} holds no plain {', '.join(readers)} table", "use `download`")
        return pandas.concat(tables, ignore_index=True)
